"""The convolver of the CPU, on our own float32 kernels."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.convolver import Geometry, Operand, Result
from .arenas import WeightArena
from .aten import AtenConv

DIRECT = 0  # the one algorithm that takes any kernel size and stride


class Packed(NamedTuple):
    """A weight as one algorithm of one instruction set reads it."""

    values: Tensor
    algorithm: int


def takes(weight: Tensor, geometry: Geometry) -> bool:
    return weight.dtype == torch.float32 and geometry.groups == 1 and geometry.dilation == (1, 1)


def pack(
    kernels: Any, weight: Tensor, shares: Sequence[int], algorithm: int, slabs: WeightArena | None = None
) -> Packed:
    size = kernels.packed_weight_size(weight, shares, algorithm)
    values = slabs.take(size) if slabs else weight.new_empty(size)
    kernels.pack_weight(weight, shares, algorithm, values)
    return Packed(values, algorithm)


class CpuConv(AtenConv):
    """It leaves groups, dilation and half precision to the library."""

    def packed(
        self, weight: Tensor, geometry: Geometry, shares: Sequence[int], size: Sequence[int]
    ) -> Packed:
        """For an output of `size`: images, height and width."""
        algorithm = self.kernels.choose_algorithm(weight, geometry[:3], size, False)
        return pack(self.kernels, weight, shares, algorithm)

    def convolve(
        self, operands: Sequence[Operand], weight: Tensor, geometry: Geometry, results: Sequence[Result]
    ) -> None:
        if not takes(weight, geometry):
            return super().convolve(operands, weight, geometry, results)
        images, _, height, width = results[0].out.shape
        shares = [result.out.shape[1] for result in results]
        values, algorithm = self.packed(weight, geometry, shares, (images, height, width))
        self.kernels.convolve(operands, values, geometry[:3], algorithm, results)


class PrepackedCpuConv(CpuConv):
    """For weights that outlive it unchanged. Each is packed once per algorithm that a size calls for."""

    def __init__(self, kernels: Any) -> None:
        super().__init__(kernels)
        self._packed: dict[tuple[int, int], Packed] = {}
        self._slabs, self._lock = WeightArena(), threading.Lock()

    def packed(
        self, weight: Tensor, geometry: Geometry, shares: Sequence[int], size: Sequence[int]
    ) -> Packed:
        key = id(weight), self.kernels.choose_algorithm(weight, geometry[:3], size, True)
        with self._lock:
            if key not in self._packed:
                self._packed[key] = pack(self.kernels, weight, shares, key[1], self._slabs)
            return self._packed[key]
