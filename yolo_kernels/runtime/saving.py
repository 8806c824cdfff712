"""Tensors kept for a backward kernel, which trusts their sizes.

Autograd notices writes to a saved tensor, but not an assignment to its `data`, as in pruning or `half()`. And
a saved-tensor hook may hand back other strides, as `save_on_cpu` does: `saved` makes vectors contiguous,
and its caller lays out the rest again.
"""

from typing import Any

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
    return [tensor.contiguous() if tensor is not None and tensor.dim() == 1 else tensor for tensor in tensors]
