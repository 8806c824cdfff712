"""Faster forms of the means and maxima that attention blocks take over a map's pixels or channels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.layout import prefers_channels_last
from .operators import Call, Operator, Slot
from .spec import Spec

_REDUCTIONS: dict[Any, Callable[..., Any]] = {
    getattr(owner, name): getattr(torch, name)
    for owner in (torch, Tensor)
    for name in ("mean", "sum", "amax", "amin", "max")
}
_TO_NHWC, _TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


def _in_memory_order(reduce: Callable[..., Any], dims: Sequence[int]) -> Callable[[Tensor], Any]:
    """PyTorch makes a reduction's gradient contiguous. That is channels-last if it reduced the NHWC view."""

    @functools.wraps(reduce)
    def run(x: Tensor) -> Any:
        is_permuted = x.requires_grad and prefers_channels_last(x)
        own = [_TO_NHWC.index(dim) if is_permuted else dim for dim in dims]
        out = reduce(x.permute(_TO_NHWC) if is_permuted else x, own[0] if len(own) == 1 else own, True)
        parts = [out] if isinstance(out, Tensor) else out
        return [part.permute(_TO_NCHW) if is_permuted else part for part in parts]

    return run


def faster_reduction(operator: Operator, x: Spec, is_read: Sequence[bool]) -> Operator:
    """The operator itself, unless it reduces whole axes of the map `x` and keeps them, with a size of 1."""
    call, out = operator.call, operator.specs[0]
    if not x.is_map or len(out.shape) != 4 or out.dtype != x.dtype or "dtype" in dict(call.kwargs):
        return operator
    dims = [dim for dim in range(4) if out.shape[dim] != x.shape[dim]]
    if not dims or any(out.shape[dim] != 1 for dim in dims):
        return operator
    reduce = torch.mean if call.function is F.adaptive_avg_pool2d else _REDUCTIONS.get(call.function)
    # `amax` finds no indices, and is up to ten times faster. But it shares the gradient among ties.
    is_maximum = reduce is torch.max or call.function is F.adaptive_max_pool2d
    if is_maximum and not (out.requires_grad or any(is_read[1:])):
        reduce, operator = torch.amax, operator._replace(results=operator.results[:1])
    if reduce is None:
        return operator
    return operator._replace(call=Call(_in_memory_order(reduce, dims), (Slot(operator.sources[0]),), ()))
