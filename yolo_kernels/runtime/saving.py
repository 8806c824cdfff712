"""Saves tensors for a backward kernel, which trusts their sizes.

Autograd notices a write to a saved tensor, but not an assignment to its `data`, as pruning and `half()` make.
`saved` therefore checks each shape, dtype and device. A saved-tensor hook such as `save_on_cpu` may also
change strides: `saved` makes vectors contiguous, and its caller must restore the layout of the others.
"""

from typing import Any

import torch
from torch import Tensor


def _forms(tensors: tuple[Any, ...]) -> list[Any]:
    return [None if tensor is None else (tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]


def save(ctx: Any, *tensors: Tensor | None) -> None:
    ctx.save_for_backward(*tensors)
    ctx.forms = _forms(tensors)


def saved(ctx: Any) -> list[Any]:
    tensors = ctx.saved_tensors
    if (forms := _forms(tensors)) != ctx.forms:
        before, after = next(pair for pair in zip(ctx.forms, forms, strict=True) if pair[0] != pair[1])
        raise RuntimeError(
            f"a tensor was replaced between forward and backward: it was {before}, and is {after}"
        )
    return [x if x is None or x.is_contiguous() or x.dim() != 1 else _contiguous(x) for x in tensors]


@torch.enable_grad()
def _contiguous(vector: Tensor) -> Tensor:
    """The copy keeps its history, for a backward pass that differentiates the reference."""
    return vector.contiguous()
