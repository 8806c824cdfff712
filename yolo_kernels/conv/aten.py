"""The convolver that takes any convolution: cuDNN's or oneDNN's, between our BatchNorm kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.convolver import Geometry, InputGradRequest, Operand, OutputGrad, OutputGroup, Result, new_map
from ..runtime.layout import conform
from . import operands as maps


class AtenConv:
    def __init__(self, kernels: Any) -> None:
        self.kernels = kernels

    def convolution(self, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        return conform(torch.conv2d(x, weight, None, *geometry[1:]), True)

    def convolution_backward(
        self, grad_out: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, needs: tuple[bool, bool]
    ) -> tuple[Tensor | None, Tensor | None]:
        """The gradients of `x` and of `weight`, as far as they are needed."""
        grad_x, grad_weight, _ = torch.ops.aten.convolution_backward.default(
            grad_out, x, weight, None, *geometry[1:4], False, (0, 0), geometry.groups, (*needs, False)
        )
        return conform(grad_x, True) if needs[0] else None, grad_weight if needs[1] else None

    def convolve(
        self, operands: Sequence[Operand], weight: Tensor, geometry: Geometry, results: Sequence[Result]
    ) -> None:
        convolved = self.convolution(maps.joined(self.kernels, operands), weight, geometry)
        parts = maps.split(convolved, [result.out.shape[1] for result in results])
        for part, (out, norm, residual) in zip(parts, results, strict=True):
            self.kernels.batch_norm_forward(part, residual, out, True, norm, None)

    def convolve_with_stats(
        self, operands: Sequence[Operand], weight: Tensor, geometry: Geometry, shares: Sequence[OutputGroup]
    ) -> tuple[Tensor, Tensor | None]:
        joined = maps.joined(self.kernels, operands)
        convolved = self.convolution(joined, weight, geometry)
        parts = maps.split(convolved, [share.channels for share in shares])
        for part, (_, norm, running) in zip(parts, shares, strict=True):
            if running:
                self.kernels.batch_norm_forward(part, None, None, True, norm, running)
        return convolved, joined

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
        first, widths = shares[0].x, [share.x.shape[1] for share in shares]
        grad_convolved = new_map(first, (first.shape[0], sum(widths), *first.shape[2:]))
        for part, (x, grad_out, norm, *sums) in zip(maps.split(grad_convolved, widths), shares, strict=True):
            self.kernels.batch_norm_backward(x, grad_out, part, True, norm, False, *sums)
        if joined is None:
            joined = maps.joined(self.kernels, operands)
        needs = any(requests), needs_weight
        grad_joined, grad_weight = self.convolution_backward(grad_convolved, joined, weight, geometry, needs)
        if grad_joined is None:
            return [None] * len(operands), grad_weight
        parts = maps.split(grad_joined, [operand.x.shape[1] for operand in operands])
        return [*map(self._operand_gradient, operands, parts, requests)], grad_weight

    def _operand_gradient(
        self, operand: Operand, part: Tensor, request: InputGradRequest | None
    ) -> Tensor | None:
        if request is None:
            return None
        gradient = maps.shrunk(part, operand.scale)
        if request.addend is not None:
            gradient += request.addend
        if request.sums:
            self.kernels.batch_norm_backward(
                operand.x, gradient, None, True, operand.norm, True, *request.sums, 0
            )
        return gradient
