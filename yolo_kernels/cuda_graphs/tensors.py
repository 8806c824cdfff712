"""Moves many tensors in and out of graphs in a few launches."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..kernels import allocation
from ..runtime import torch_compat as compat

_ALIGNMENT = 16  # elements, so that optimisers can use vector loads


def borrowed(tensor: Tensor) -> Tensor:
    """The same memory, without keeping it alive, and with no history, hooks or version in common."""
    storage = tensor.untyped_storage()
    unowned = compat.storage_at(storage.data_ptr(), tensor.device, storage.nbytes())
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return alias.set_(unowned, tensor.storage_offset(), tensor.shape, tensor.stride())


def copied(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Dense copies with no history."""
    copies = [allocation.empty_like(tensor) for tensor in tensors]
    with torch.no_grad():
        copy_all(copies, tensors)
    return copies


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Torch's multi-tensor copy launches a kernel for each tensor if it is given mixed dtypes or layouts."""
    groups: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        if target.stride() == source.stride() or (target.is_contiguous() and source.is_contiguous()):
            into, out_of = groups.setdefault(target.dtype, ([], []))
            into.append(target)
            out_of.append(source)
        else:
            target.copy_(source)
    for into, out_of in groups.values():
        if len(into) == 1:
            into[0].copy_(out_of[0])
        else:
            compat.foreach_copy_(into, out_of)


def is_buffer(tensor: Tensor | None) -> bool:
    """Whether a function may update this tensor of its state in place. An expanded one cannot be written."""
    if tensor is None or tensor.requires_grad or isinstance(tensor, nn.Parameter):
        return False
    return 0 not in tensor.stride()


class Packing:
    """A layout of tensors like `likes`, strides included, in one flat tensor for each dtype."""

    def __init__(self, likes: Sequence[Tensor]) -> None:
        self._lengths: dict[torch.dtype, int] = {}
        self._places: list[tuple[torch.dtype, torch.Size, tuple[int, ...], int]] = []
        for like in likes:
            start = self._lengths.get(like.dtype, 0)
            self._places.append(
                (like.dtype, like.shape, torch.empty_like(like, device="meta").stride(), start)
            )
            self._lengths[like.dtype] = start + math.ceil(like.numel() / _ALIGNMENT) * _ALIGNMENT

    def pack(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        flats = [allocation.empty(tensors[0], (length,), dtype) for dtype, length in self._lengths.items()]
        copy_all(self.unpack(flats), tensors)
        return flats

    def unpack(self, flats: Sequence[Tensor]) -> list[Tensor]:
        """Views of `flats`."""
        by_dtype = dict(zip(self._lengths, flats, strict=True))
        return [
            by_dtype[dtype].as_strided(shape, strides, start) for dtype, shape, strides, start in self._places
        ]
