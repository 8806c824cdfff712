"""The two layouts that kernels read in place. Either may be a slice of a wider map's channels.

Planar (NCHW): each image is contiguous. Channels-last (NHWC): each pixel is contiguous, and all pixels are
equally far apart. Anything else is copied once.
"""

import torch
from torch import Tensor

from ..kernels.allocation import empty


def memory_format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def prefers_channels_last(x: Tensor) -> bool:
    return x.stride(1) == 1 and x.shape[1] > 1


def suggests_channels_last(x: Tensor) -> bool:
    """Whether PyTorch would lay out a result made from `x` channels-last. A transposed map is not."""
    (_, channels, height, width), (per_image, per_channel, per_row, per_pixel) = x.shape, x.stride()
    if channels == 1 or per_channel == 0:
        return False
    return (
        per_pixel >= channels * per_channel and per_row >= width * per_pixel and per_image >= height * per_row
    )


def _is_channel_slice(x: Tensor, channels_last: bool) -> bool:
    shape, strides = x.shape, x.stride()
    order, gap_after = ((1, 3, 2, 0), 1) if channels_last else ((3, 2, 1, 0), 3)
    span, may_have_gap = 1, False
    for position, axis in enumerate(order):
        may_have_gap = may_have_gap or position == gap_after
        if shape[axis] > 1:
            if strides[axis] < span or (strides[axis] > span and not may_have_gap):
                return False
            span, may_have_gap = strides[axis] * shape[axis], False
    return True


def conform(x: Tensor, channels_last: bool) -> Tensor:
    wanted = memory_format(channels_last)
    if x.is_contiguous(memory_format=wanted) or _is_channel_slice(x, channels_last):
        return x
    return empty(x, x.shape, channels_last=channels_last).copy_(x)


def empty_map(like: Tensor, channels: int, channels_last: bool) -> Tensor:
    images, _, height, width = like.shape
    return empty(like, (images, channels, height, width), channels_last=channels_last)
