"""The CPU's convolver in training. It writes out no activation, nor the gradient at a BatchNorm's input."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.convolver import (
    POINTWISE,
    Geometry,
    InputGradRequest,
    Operand,
    OutputGrad,
    OutputGroup,
    new_map,
)
from .cpu import CpuConv, takes

_TILED = Geometry((3, 3), (1, 1), (1, 1)), Geometry((3, 3), (2, 2), (1, 1))
_STEM = Geometry((6, 6), (2, 2), (2, 2))


def _takes_backward(
    operands: Sequence[Operand], weight: Tensor, geometry: Geometry, propagates: bool
) -> bool:
    if weight.dtype != torch.float32 or geometry == POINTWISE:
        return weight.dtype == torch.float32
    is_stem = geometry == _STEM and weight.shape[1] <= 8 and not propagates
    return (geometry in _TILED or is_stem) and all(operand.scale == 1 for operand in operands)


class CpuTrainingConv(CpuConv):
    def convolve_with_stats(
        self, operands: Sequence[Operand], weight: Tensor, geometry: Geometry, shares: Sequence[OutputGroup]
    ) -> tuple[Tensor, Tensor | None]:
        if not takes(weight, geometry):
            return super().convolve_with_stats(operands, weight, geometry, shares)
        x, _, scale = operands[0]
        size = geometry.output_size(scale * x.shape[2], scale * x.shape[3])
        convolved = new_map(x, (x.shape[0], weight.shape[0], *size))
        self.kernels.convolve_with_statistics(operands, weight, geometry[:3], convolved, shares)
        return convolved, None

    def convolve_backward(
        self,
        operands: Sequence[Operand],
        joined: Tensor | None,
        weight: Tensor,
        geometry: Geometry,
        shares: Sequence[OutputGrad],
        requests: Sequence[InputGradRequest | None],
        needs_weight: bool,
    ) -> tuple[list[Tensor | None], Tensor | None]:
        if not _takes_backward(operands, weight, geometry, any(requests)):
            return super().convolve_backward(
                operands, joined, weight, geometry, shares, requests, needs_weight
            )
        grad_weight = torch.empty_like(weight) if needs_weight else None
        gradients: list[Tensor | None] = []
        first = 0
        # An enlarged operand's products are taken at its own size, in a call of their own.
        for _, pairs in itertools.groupby(zip(operands, requests, strict=True), lambda pair: pair[0].scale):
            group, outgoing = [], []
            for operand, request in pairs:
                gradients.append(request and new_map(operand.x, operand.x.shape))
                addend, sums = request or InputGradRequest()
                group.append(operand)
                outgoing.append((gradients[-1], addend, *(sums or (None, None))))
            width = sum(operand.x.shape[1] for operand in group)
            own, grad_own = (
                x if x is None or width == x.shape[1] else x.narrow(1, first, width)
                for x in (weight, grad_weight)
            )
            self.kernels.convolution_gradients(group, own, geometry[:3], shares, outgoing, grad_own)
            first += width
        return gradients, grad_weight
