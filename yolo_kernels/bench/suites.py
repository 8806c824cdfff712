"""The two short lists of cases: what `bench` runs by default, and what the README's chart shows."""

import fnmatch
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from ..kernels.precision import has_fast_bfloat16
from .case import Case, Contest, Setup
from .cases import FAMILIES


class Pick(NamedTuple):
    """The first case of a family whose label matches a pattern."""

    op: str
    label: str = "*"
    title: str = ""
    """What the job is, in plain words."""
    variant: str | None = None
    """The one of our entrants to time, if the case has several. With a title, there must be one row."""


QUICK = (
    Pick("sppf"),
    Pick("bn_silu"),
    Pick("targets"),
    Pick("loss"),
    Pick("nms"),
    Pick("step"),
    Pick("inference"),
    Pick("frozen"),
)


def summary() -> tuple[Pick, ...]:
    """Whole jobs. Each is set against its best peer at that peer's own defaults, whoever wins."""
    dtype, frozen = ("bfloat16", "frozen, bfloat16") if has_fast_bfloat16() else ("float32", "frozen")
    return (
        Pick("step", title="Training step, float32"),
        Pick("autocast", title="Training step, mixed precision"),
        Pick("frozen", "*to boxes", "Image to boxes, float32"),
        Pick("frozen", "*to boxes in bfloat16", "Image to boxes, bfloat16"),
        Pick("busy", "*one image, quiet*", "Inference without freezing, float32", "patched"),
        Pick("autoshape", title="torch.hub model, photo to boxes, float32"),
        Pick("loader", "*default, from JPEG", "Loading training batches from files"),
        Pick("busy", "*one image, beside*", f"Inference beside a busy process, {dtype}", frozen),
    )


def _narrowed(case: Case, variant: str) -> Case:
    def prepare() -> Contest:
        contest = case.prepare()
        return replace(contest, ours={variant: contest.ours[variant]})

    return case._replace(prepare=prepare, variants=(variant,))


def select(setup: Setup, picks: Iterable[Pick]) -> Iterator[tuple[Case, str]]:
    """Each pick's case and title. A family that does not apply, say for want of a package, is left out."""
    for op, label, title, variant in picks:
        matches = (case for case in FAMILIES[op](setup) if fnmatch.fnmatchcase(case.label, label))
        if (case := next(matches, None)) is not None:
            yield (case if variant is None else _narrowed(case, variant)), title
