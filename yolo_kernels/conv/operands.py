"""Writes operands out as feature maps, for the kernels that cannot read them as they are."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.convolver import InputGradRequest, Operand, new_map, split_channels
from ..kernels.interfaces import LayerKernels


def dense(x: Tensor) -> Tensor:
    return x if x.is_contiguous(memory_format=torch.channels_last) else copied(x)


def copied(x: Tensor) -> Tensor:
    return new_map(x, x.shape).copy_(x)


def _cells(x: Tensor, scale: int) -> Tensor:
    """A map as (image, row, row in cell, column, column in cell, channel)."""
    images, channels, height, width = x.shape
    return x.permute(0, 2, 3, 1).view(images, height // scale, scale, width // scale, scale, channels)


def joined(kernels: LayerKernels, operands: Sequence[Operand]) -> Tensor:
    """The operands concatenated. Each is activated straight into its slice. A finished map is not copied."""
    x, norm, scale = operands[0]
    if len(operands) == scale == 1 and norm is None:
        return x
    widths = [operand.x.shape[1] for operand in operands]
    out = new_map(x, (x.shape[0], sum(widths), scale * x.shape[2], scale * x.shape[3]))
    for (x, norm, scale), part in zip(operands, split_channels(out, widths), strict=True):
        if scale > 1:
            _cells(part, scale).copy_(_cells(joined(kernels, [Operand(x, norm)]), 1))
        elif norm is None:
            part.copy_(x)
        else:
            kernels.batch_norm_forward(x, None, part, True, norm, None)
    return out


def concatenated(parts: Sequence[Tensor]) -> Tensor:
    first = parts[0]
    if len(parts) == 1:
        return first
    channels = sum(part.shape[1] for part in parts)
    return torch.cat(list(parts), 1, out=new_map(first, (first.shape[0], channels, *first.shape[2:])))


def summed(kernels: LayerKernels, first: Operand, second: Operand) -> Tensor:
    """The sum of two operands. The second is activated in the same pass."""
    residual, out = joined(kernels, [first]), new_map(second.x, second.x.shape)
    if second.norm is None:
        return torch.add(residual, second.x, out=out)
    kernels.batch_norm_forward(second.x, residual, out, True, second.norm, None)
    return out


def upsampling_gradient(gradient: Tensor, scale: int) -> Tensor:
    """The gradient of a map, given that of its upsampling by `scale`."""
    if scale == 1:
        return gradient
    images, channels, height, width = gradient.shape
    out = new_map(gradient, (images, channels, height // scale, width // scale))
    if gradient.is_cpu:  # where `torch.sum` takes 25 times as long
        return torch.ops.aten.avg_pool2d.out(gradient, (scale, scale), divisor_override=1, out=out)
    torch.sum(_cells(gradient, scale), (2, 4), out=out.permute(0, 2, 3, 1))
    return out


def operand_gradients(
    kernels: LayerKernels,
    gradient: Tensor | None,
    operands: Sequence[Operand],
    requests: Sequence[InputGradRequest | None],
) -> list[Tensor | None]:
    """Answers each operand's request, given the gradient of `joined(operands)`, which it may overwrite."""
    if gradient is None:
        return [None] * len(operands)
    parts = split_channels(gradient, [operand.x.shape[1] for operand in operands])
    return [
        request and _operand_gradient(kernels, part, operand, request)
        for part, operand, request in zip(parts, operands, requests, strict=True)
    ]


def _operand_gradient(
    kernels: LayerKernels, part: Tensor, operand: Operand, request: InputGradRequest
) -> Tensor:
    gradient = upsampling_gradient(part, operand.scale)
    if request.addend is not None:
        gradient.add_(request.addend)
    if request.sums and operand.norm:
        kernels.batch_norm_backward(operand.x, gradient, None, True, operand.norm, True, *request.sums, 0)
    return gradient
