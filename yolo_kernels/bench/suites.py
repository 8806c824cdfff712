"""The two short lists of cases: what `bench` runs by default, and what the README's chart shows."""

import fnmatch
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .case import Case, Setup
from .cases import FAMILIES


class Pick(NamedTuple):
    """The first case of a family whose label matches a pattern."""

    op: str
    label: str = "*"
    title: str = ""
    """What the job is, in plain words. With a title, only the case's first variant is kept."""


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

# Whole jobs come first. Each is set against its best peer at that peer's own defaults, whoever wins.
SUMMARY = (
    Pick("step", title="Training step, float32"),
    Pick("autocast", title="Training step, mixed precision"),
    Pick("frozen", "*to boxes*", "Image to boxes, float32"),
    Pick("frozen", "*to boxes in bfloat16", "Image to boxes, bfloat16"),
    Pick("autoshape", title="torch.hub model, photo to boxes"),
    Pick("loader", "*default, from JPEG", "Loading training batches from files"),
    Pick("busy", "*one image, beside*", "Inference beside a busy process"),
    Pick("loss", title="The loss alone"),
)


def select(setup: Setup, picks: Iterable[Pick]) -> Iterator[tuple[Case, str]]:
    """Each pick's case and title. A family that does not apply, say for want of a package, is left out."""
    for op, label, title in picks:
        matches = (case for case in FAMILIES[op](setup) if fnmatch.fnmatchcase(case.label, label))
        if (case := next(matches, None)) is not None:
            yield case, title
