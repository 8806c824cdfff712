"""The back end of our own CPU kernels: direct, Winograd and depthwise convolutions.

In training they write out neither an activation nor the gradient at a BatchNorm's input.
"""

import itertools
import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.allocation import empty_like
from ..kernels.convolver import (
    POINTWISE,
    ConvProblem,
    Geometry,
    InputGradRequest,
    Operand,
    OutputGrad,
    OutputGroup,
    Result,
    new_map,
)
from ..kernels.interfaces import CpuConvKernels
from ..kernels.precision import left_to_onednn, uses_amx
from . import operands as maps
from .arenas import WeightArena
from .packed_weights import cached_values, pack_values

_MAP_DTYPES = torch.float32, torch.bfloat16
DIRECT = 0  # the algorithm that takes any kernel size and stride

_WINOGRAD_BACKWARD = Geometry((3, 3), (1, 1), (1, 1)), Geometry((3, 3), (2, 2), (1, 1))
_STEM = Geometry((6, 6), (2, 2), (2, 2))
_MOST_STEM_INPUTS, _MOST_IMAGE_INPUTS = 8, 4  # for wgrad alone: with that geometry, and with any other
_MOST_CACHED_PIXELS = 8192  # with more, packing is under 5% of the work, and not worth a cache's memory


class Packed(NamedTuple):
    """A weight in the order that one algorithm of one instruction set reads it."""

    values: Tensor
    algorithm: int


class InputGrad(NamedTuple):
    """What the backward kernel fills for an operand: an `InputGradRequest`, with the map for its gradient."""

    gradient: Tensor | None = None
    addend: Tensor | None = None
    grad_weight: Tensor | None = None
    grad_bias: Tensor | None = None


def takes_dtype(kernels: CpuConvKernels | None, dtype: torch.dtype) -> bool:
    """Whether the usual convolutions of this dtype run on these kernels, and not on oneDNN."""
    return kernels is not None and dtype in _MAP_DTYPES and not uses_amx(kernels, dtype)


def pack(
    kernels: CpuConvKernels,
    weight: Tensor,
    widths: Sequence[int],
    algorithm: int,
    arena: WeightArena | None = None,
) -> Packed:
    return Packed(pack_values(kernels, weight, widths, algorithm, arena), algorithm)


def _input_grad(operand: Operand, request: InputGradRequest | None) -> InputGrad:
    if request is None:
        return InputGrad()
    return InputGrad(new_map(operand.x, operand.x.shape), request.addend, *(request.sums or ()))


class CpuConv:
    name = "C++"
    packs_weights = True
    packs_once = False
    precision: torch.dtype | None = None
    """That of the products. By default it is the maps' dtype."""

    def __init__(self, kernels: CpuConvKernels) -> None:
        self.kernels = kernels

    def supports(self, problem: ConvProblem) -> bool:
        geometry = problem.geometry
        if (
            problem.dtype not in _MAP_DTYPES
            or geometry.dilation != (1, 1)
            or left_to_onednn(self.kernels, problem)
        ):
            return False
        if geometry.groups > 1:
            return problem.inputs == geometry.groups and problem.outputs == (geometry.groups,)
        if not problem.is_backward or geometry == POINTWISE:
            return True
        most_inputs = _MOST_STEM_INPUTS if geometry == _STEM else _MOST_IMAGE_INPUTS
        is_stem = problem.inputs <= most_inputs and not problem.needs_dgrad
        return geometry in _WINOGRAD_BACKWARD or is_stem

    def packed(
        self,
        weight: Tensor,
        geometry: Geometry,
        widths: Sequence[int],
        size: Sequence[int],
        dtype: torch.dtype = torch.float32,
    ) -> Packed:
        """The weight for an output of `dtype`, and of `size`: images, height and width."""
        algorithm = self.kernels.choose_algorithm(
            weight, geometry, size, self.packs_once, self.precision or dtype
        )
        return self._packed_for(algorithm, weight, widths, math.prod(size))

    def _packed_for(self, algorithm: int, weight: Tensor, widths: Sequence[int], pixels: int) -> Packed:
        if pixels > _MOST_CACHED_PIXELS:
            return pack(self.kernels, weight, widths, algorithm)
        return Packed(cached_values(self.kernels, weight, widths, algorithm), algorithm)

    def convolve(
        self, operands: Sequence[Operand], weight: Tensor, geometry: Geometry, results: Sequence[Result]
    ) -> None:
        images, _, height, width = results[0].out.shape
        widths = [result.out.shape[1] for result in results]
        values, algorithm = self.packed(
            weight, geometry, widths, (images, height, width), results[0].out.dtype
        )
        self.kernels.convolve(operands, values, geometry, algorithm, results)

    def convolve_with_stats(
        self, operands: Sequence[Operand], weight: Tensor, geometry: Geometry, groups: Sequence[OutputGroup]
    ) -> tuple[Tensor, None]:
        x, _, scale = operands[0]
        size = geometry.output_size(scale * x.shape[2], scale * x.shape[3])
        convolved = new_map(x, (x.shape[0], weight.shape[0], *size))
        self.kernels.convolve_with_stats(operands, weight, geometry, convolved, groups)
        return convolved, None

    def convolve_backward(
        self,
        operands: Sequence[Operand],
        joined: Tensor | None,
        weight: Tensor,
        geometry: Geometry,
        groups: Sequence[OutputGrad],
        requests: Sequence[InputGradRequest | None],
        needs_weight: bool,
    ) -> tuple[list[Tensor | None], Tensor | None]:
        if geometry != POINTWISE and any(operand.scale > 1 for operand in operands):
            # The kernel cannot add up an upsampled pixel's gradients across tiles.
            whole, request = (
                Operand(maps.joined(self.kernels, operands)),
                InputGradRequest() if any(requests) else None,
            )
            (gradient,), grad_weight = self.convolve_backward(
                [whole], None, weight, geometry, groups, [request], needs_weight
            )
            return maps.operand_gradients(self.kernels, gradient, operands, requests), grad_weight
        grad_weight = empty_like(weight, torch.float32) if needs_weight else None
        input_grads = [*map(_input_grad, operands, requests)]
        channels, start = sum(operand.x.shape[1] for operand in operands), 0
        # An upsampled operand's products are taken at its own size, so each scale gets a call of its own.
        pairs = zip(operands, input_grads, strict=True)
        for _, run in itertools.groupby(pairs, lambda pair: pair[0].scale):
            own_operands, own_grads = zip(*run, strict=True)
            width = sum(operand.x.shape[1] for operand in own_operands)
            part, grad_part = (
                x if x is None or width == channels else x.narrow(1, start, width)
                for x in (weight, grad_weight)
            )
            self.kernels.convolution_gradients(own_operands, part, geometry, groups, own_grads, grad_part)
            start += width
        return [own.gradient for own in input_grads], grad_weight


class PrepackedCpuConv(CpuConv):
    """For weights that outlive it and never change. Each is packed once for each algorithm that it needs.

    With a `precision` of bfloat16, it multiplies in 16 bits where that is faster, whatever the maps' dtype.
    """

    packs_once = True

    def __init__(self, kernels: CpuConvKernels, precision: torch.dtype = torch.float32) -> None:
        super().__init__(kernels)
        self.precision = precision
        self._packed: dict[tuple[int, int], Packed] = {}
        self._arena, self._lock = WeightArena(), threading.Lock()

    def supports(self, problem: ConvProblem) -> bool:
        return problem.dtype in (torch.float32, self.precision) and super().supports(problem)

    def _packed_for(self, algorithm: int, weight: Tensor, widths: Sequence[int], pixels: int) -> Packed:
        key = weight.data_ptr(), algorithm
        with self._lock:
            if key not in self._packed:
                self._packed[key] = pack(self.kernels, weight, widths, algorithm, self._arena)
            return self._packed[key]
