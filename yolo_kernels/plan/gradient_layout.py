"""Gives the gradient of an input or a weight that tensor's own layout, so that `gradient.view(-1)` works."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.allocation import empty_strided
from ..runtime.layout import memory_format, suggests_channels_last


class GradientLayout(NamedTuple):
    dtype: torch.dtype
    strides: tuple[int, ...]


def gradient_strides(x: Tensor) -> tuple[int, ...]:
    """Those of `x` if it is dense, since DDP compares even the strides of axes of length 1."""
    layout = memory_format(x.dim() == 4 and not x.is_contiguous() and suggests_channels_last(x))
    if x.is_contiguous(memory_format=layout):
        return x.stride()
    return torch.empty(x.shape, device="meta", memory_format=layout).stride()


def laid_out(gradient: Tensor, dtype: torch.dtype, strides: tuple[int, ...]) -> Tensor:
    """Autograd would make the same copy for `.grad`, so this costs a training step nothing."""
    axes = zip(gradient.shape, gradient.stride(), strides, strict=True)
    if gradient.dtype != dtype or any(size > 1 and own != wanted for size, own, wanted in axes):
        return empty_strided(gradient, gradient.shape, strides, dtype).copy_(gradient)
    return gradient if gradient.stride() == strides else gradient.as_strided(gradient.shape, strides)
