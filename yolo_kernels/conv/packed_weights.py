"""Weights in the order that the CPU kernels read them, and a cache of those for inference.

Packing takes a quarter of the time of YOLOv5s on one image. Nothing but its values shows that a weight has
changed: an update through `.data`, for example, moves no version counter. So the cache keeps a copy of each
weight and compares every bit on every call, which is about eight times as fast as packing.
"""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.allocation import empty
from ..kernels.interfaces import CpuConvKernels
from ..kernels.recording import atomic
from .arenas import WeightArena


class _Entry(NamedTuple):
    bits: Tensor | None
    """A copy of the weight. None until its second use, so that a temporary weight is never copied."""
    packed: dict[tuple[Any, ...], Tensor]


# An entry lasts as long as the weight's memory does. Its key within that is the weight's offset and shape.
_entries: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, _Entry]] = (
    weakref.WeakKeyDictionary()
)


def pack_values(
    kernels: CpuConvKernels, weight: Tensor, widths: Sequence[int], algorithm: int, arena: WeightArena | None
) -> Tensor:
    """`widths` gives the channels of each output group."""
    size = kernels.packed_weight_size(weight, widths, algorithm)
    values = arena.take(size) if arena else empty(weight, (size,), torch.float32)
    kernels.pack_weight(weight, widths, algorithm, values)
    return values


def _bits(weight: Tensor) -> Tensor | None:
    """A dense weight's memory as 64-bit words, which compare twice as fast as floats and even as NaNs."""
    is_dense = weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last)
    if not is_dense or weight.numel() % 4 or weight.storage_offset() % 4:
        return None
    return weight.detach().as_strided((weight.numel(),), (1,)).view(torch.int64)


@atomic
def cached_values(kernels: CpuConvKernels, weight: Tensor, widths: Sequence[int], algorithm: int) -> Tensor:
    """As `pack_values`. The result is shared, and must not be changed."""
    own, key = (
        _entries.setdefault(weight.untyped_storage(), {}),
        (weight.storage_offset(), weight.shape, weight.stride()),
    )
    entry, bits = own.get(key), _bits(weight)
    if entry is None or bits is None:
        own[key] = _Entry(None, {})
        return pack_values(kernels, weight, widths, algorithm, None)
    if entry.bits is None or not torch.equal(entry.bits, bits):
        entry = own[key] = _Entry(empty(bits, bits.shape).copy_(bits), {})
    form = kernels, tuple(widths), algorithm
    if form not in entry.packed:
        entry.packed[form] = pack_values(kernels, weight, widths, algorithm, None)
    return entry.packed[form]
