"""Estimates what share of a forward pass's work was fused."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

_MULTIPLY_ADDS_PER_VALUE = 100  # about what a processor does in the time that it takes to write one value


def multiply_adds(name: str, shapes: Sequence[Sequence[int]]) -> int:
    """For each value of the result of the function of this name, on tensors of these shapes."""
    first, second = (*shapes, *shapes)[:2] if shapes else ((), ())  # one tensor may be both arguments
    if name in ("matmul", "__matmul__", "bmm", "mm"):
        return first[-1]
    if name == "scaled_dot_product_attention":
        return 2 * second[-2]
    if name == "multi_head_attention_forward":  # four projections, and two products with the sequence
        return 4 * first[-1] + 2 * second[0]
    return math.prod(second[1:]) if name.startswith(("conv", "linear", "deform_conv")) else 0


def work_of(results: Iterable[Sequence[int]], multiply_adds: int) -> float:
    """The values that an operator writes, plus a hundredth of its multiply-adds."""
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
    amount = work_of([result.shape], multiply_adds(name, [x.shape for x in tensors if not x.is_nested]))
    return [Work(amount, reason or f"{name.strip('_')} {cause} no fused form")]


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
