"""Weights in the order that the CPU kernels read them, and a cache of those for inference."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.allocation import empty
from ..kernels.interfaces import CpuConvKernels
from ..kernels.recording import atomic
from .arenas import WeightArena
from .weight_cache import cached


def pack_values(
    kernels: CpuConvKernels, weight: Tensor, widths: Sequence[int], algorithm: int, arena: WeightArena | None
) -> Tensor:
    """`widths` gives the channels of each output group."""
    size = kernels.packed_weight_size(weight, widths, algorithm)
    values = arena.take(size) if arena else empty(weight, (size,), torch.float32)
    kernels.pack_weight(weight, widths, algorithm, values)
    return values


@atomic
def cached_values(kernels: CpuConvKernels, weight: Tensor, widths: Sequence[int], algorithm: int) -> Tensor:
    """As `pack_values`. The result is shared, and must not be changed."""
    pack = functools.partial(pack_values, kernels, weight, widths, algorithm, None)
    values = cached(kernels, [weight], (tuple(widths), algorithm), pack)
    return pack() if values is None else values
