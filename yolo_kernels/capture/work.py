"""Estimates what share of a forward pass's work was fused."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

_MULTIPLY_ADDS_PER_VALUE = 100  # about what a processor does in the time that it takes to write one value


def work_of(results: Iterable[Sequence[int]], weight: Sequence[int] = ()) -> float:
    """The values that an operator writes, plus a hundredth of its multiply-adds if it has a `weight`."""
    multiply_adds = math.prod(weight[1:]) if weight else 0
    return sum(map(math.prod, results)) * (1 + multiply_adds / _MULTIPLY_ADDS_PER_VALUE)


class Work(NamedTuple):
    amount: float
    reason: str | None
    """Why it ran on PyTorch's operators, or None if it was fused."""


def stock_work(
    function: Any, tensors: Sequence[Tensor], result: Tensor, reason: str | None, has_fused_form: bool
) -> list[Work]:
    """That of a call which ran as written, unless it only read an attribute."""
    name = getattr(function, "__name__", type(function).__name__)
    if name == "__get__":
        return []
    cause = "is called with a dtype, shape or setting that has" if has_fused_form else "has"
    weight = tensors[1].shape if name.startswith(("conv", "linear")) and len(tensors) > 1 else ()
    return [Work(work_of([result.shape], weight), reason or f"{name.strip('_')} {cause} no fused form")]


class Summary(NamedTuple):
    share: float
    reason: str | None
    """The reason that accounts for most of the work that was not fused."""

    def __str__(self) -> str:
        percent = min(round(100 * self.share), 99 if self.reason else 100)
        rest = f"; most of the rest runs as written because {self.reason}" if self.reason else ""
        return (
            f"{percent}% of the work is fused{rest}"
            if percent
            else f"nothing is fused, because {self.reason}"
        )


def summarize(works: Iterable[Work]) -> Summary:
    totals: Counter[str | None] = Counter()
    for amount, reason in works:
        totals[reason] += amount  # type: ignore[assignment]
    whole, fused = sum(totals.values()), totals.pop(None, 0)
    if not whole:
        return Summary(0.0, "it computes nothing")
    return Summary(fused / whole, next((reason for reason, amount in totals.most_common(1) if amount), None))
