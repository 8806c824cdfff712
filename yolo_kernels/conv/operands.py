"""Writes operands out as maps, for the steps that cannot read them as they are, and takes gradients back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.convolver import Operand, new_map


def dense(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def split(x: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
    return x.split_with_sizes(widths, 1) if len(widths) > 1 else (x,)


def _cells(x: Tensor, scale: int) -> Tensor:
    """A map as (image, row, row in cell, column, column in cell, channel)."""
    images, channels, height, width = x.shape
    return x.permute(0, 2, 3, 1).view(images, height // scale, scale, width // scale, scale, channels)


def joined(kernels: Any, operands: Sequence[Operand]) -> Tensor:
    """The operands side by side. Each is activated straight into its slice. A finished map is not copied."""
    x, norm, scale = operands[0]
    if len(operands) == scale == 1 and norm is None:
        return x
    widths = [operand.x.shape[1] for operand in operands]
    out = new_map(x, (x.shape[0], sum(widths), scale * x.shape[2], scale * x.shape[3]))
    for (x, norm, scale), part in zip(operands, split(out, widths), strict=True):
        if scale > 1:
            _cells(part, scale).copy_(_cells(joined(kernels, [Operand(x, norm)]), 1))
        elif norm is None:
            part.copy_(x)
        else:
            kernels.batch_norm_forward(x, None, part, True, norm, None)
    return out


def summed(kernels: Any, first: Operand, second: Operand) -> Tensor:
    residual, out = joined(kernels, [first]), new_map(second.x, second.x.shape)
    if second.norm is None:
        return torch.add(residual, second.x, out=out)
    kernels.batch_norm_forward(second.x, residual, out, True, second.norm, None)
    return out


def shrunk(gradient: Tensor, scale: int) -> Tensor:
    """The gradient of what was enlarged by `scale`."""
    if scale == 1:
        return gradient
    images, channels, height, width = gradient.shape
    out = new_map(gradient, (images, channels, height // scale, width // scale))
    torch.sum(_cells(gradient, scale), (2, 4), out=out.permute(0, 2, 3, 1))
    return out
