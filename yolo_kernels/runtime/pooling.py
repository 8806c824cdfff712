"""The calls of the pooling kernels, for the op and for a plan."""

from typing import Any

import torch
from torch import Tensor

from ..kernels.arguments import POOL_CHANNEL_BLOCK
from .layout import conform, empty_map


def empty_positions(x: Tensor, pools: int) -> Tensor:
    images, channels, height, width = x.shape
    padded = channels + -channels % POOL_CHANNEL_BLOCK
    return x.new_empty(pools * images * padded * height * width, dtype=torch.uint8)


def pooled(
    x: Tensor,
    positions: Tensor | None,
    kernels: Any,
    channels_last: bool,
    sizes: tuple[int, ...],
    chained: bool,
) -> Tensor:
    out = empty_map(x, x.shape[1] * (1 + len(sizes)), channels_last)
    kernels.pool_forward(conform(x, channels_last), out, positions, channels_last, sizes, chained)
    return out
