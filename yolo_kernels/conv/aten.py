"""The back end that takes any convolution: PyTorch's own (cuDNN or oneDNN), between our BatchNorm kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.convolver import (
    ConvProblem,
    Geometry,
    InputGradRequest,
    Operand,
    OutputGrad,
    OutputGroup,
    Result,
    convolved_gradient,
    split_channels,
)
from ..kernels.interfaces import LayerKernels
from ..kernels.recording import atomic
from ..runtime.layout import conform
from . import operands as maps


# The layout of PyTorch's results depends on settings such as `cudnn.enabled`, which may change at any time.
@atomic
def _convolution(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    _, stride, padding, dilation, groups = geometry
    return conform(torch.conv2d(x, weight, None, stride, padding, dilation, groups), True)


@atomic
def _convolution_backward(
    gradient: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, needs_x: bool, needs_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    _, stride, padding, dilation, groups = geometry
    grad_x, grad_weight, _ = torch.ops.aten.convolution_backward.default(
        gradient,
        x,
        weight,
        None,
        stride,
        padding,
        dilation,
        False,
        (0, 0),
        groups,
        (needs_x, needs_weight, False),
    )
    return conform(grad_x, True) if needs_x else None, grad_weight if needs_weight else None


class AtenConv:
    name = "PyTorch's"
    packs_weights = False

    def __init__(self, kernels: LayerKernels) -> None:
        self.kernels = kernels

    def supports(self, problem: ConvProblem) -> bool:
        return True

    def convolve(
        self, operands: Sequence[Operand], weight: Tensor, geometry: Geometry, results: Sequence[Result]
    ) -> Tensor | None:
        joined = maps.joined(self.kernels, operands)
        parts = split_channels(_convolution(joined, weight, geometry), [own.out.shape[1] for own in results])
        for part, (out, norm, residual) in zip(parts, results, strict=True):
            self.kernels.batch_norm_forward(part, residual, out, True, norm, None)
        return joined

    def convolve_with_stats(
        self, operands: Sequence[Operand], weight: Tensor, geometry: Geometry, groups: Sequence[OutputGroup]
    ) -> tuple[Tensor, Tensor | None]:
        joined = maps.joined(self.kernels, operands)
        convolved = _convolution(joined, weight, geometry)
        parts = split_channels(convolved, [group.channels for group in groups])
        for part, (_, norm, running) in zip(parts, groups, strict=True):
            if running:
                self.kernels.batch_norm_forward(part, None, None, True, norm, running)
        return convolved, joined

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
        gradient = convolved_gradient(self.kernels.batch_norm_backward, groups)
        if joined is None:
            joined = maps.joined(self.kernels, operands)
        grad_x, grad_weight = _convolution_backward(
            gradient, joined, weight, geometry, any(requests), needs_weight
        )
        return maps.operand_gradients(self.kernels, grad_x, operands, requests), grad_weight
