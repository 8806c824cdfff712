"""Folds batch normalisation into the convolution before it."""

import copy

import torch
from torch import nn

from .blocks import Conv


@torch.no_grad()
def fold(block: Conv) -> None:
    """Give `block` one frozen, biased convolution that does what its two stages do in evaluation."""
    norm, weight = block.bn, block.conv.weight
    assert norm.running_mean is not None and norm.running_var is not None
    precise = torch.promote_types(weight.dtype, torch.float32)
    scale = norm.weight.to(precise) / (norm.running_var.to(precise) + norm.eps).sqrt()
    shift = norm.bias - norm.running_mean * scale

    conv = copy.deepcopy(block.conv)
    conv.weight = nn.Parameter((weight * scale[:, None, None, None]).to(weight.dtype), requires_grad=False)
    conv.bias = nn.Parameter(shift.to(weight.dtype), requires_grad=False)
    block.conv = conv
    del block.bn
    block.forward = block.forward_fuse  # type: ignore[method-assign]
