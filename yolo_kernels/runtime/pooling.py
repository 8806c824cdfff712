"""The buffer that the pooling kernels share between their passes, for the op and for plans alike."""

import torch
from torch import Tensor

from ..kernels.allocation import empty
from ..kernels.arguments import POOL_CHANNEL_BLOCK


def empty_positions(x: Tensor, pools: int) -> Tensor:
    """One byte per pooled value, which says where in its window the maximum was."""
    images, channels, height, width = x.shape
    padded = channels + -channels % POOL_CHANNEL_BLOCK
    return empty(x, (pools * images * padded * height * width,), torch.uint8)
