"""Folds batch normalisation into the convolution before it."""

import copy

import torch
from torch import nn

from .blocks import Conv


def is_foldable(block: Conv) -> bool:
    """Whether `fold` would keep all that the block computes in evaluation."""
    conv, norm = block.conv, getattr(block, "bn", None)
    if type(conv) is not nn.Conv2d or not isinstance(norm, nn.BatchNorm2d | nn.SyncBatchNorm):
        return False
    return (
        getattr(block.forward, "__qualname__", None) == "Conv.forward"
        and norm.running_mean is not None
        and not any(part._forward_hooks or part._forward_pre_hooks for part in (conv, norm))
    )


@torch.no_grad()
def fold(block: Conv) -> None:
    """Give `block` one frozen, biased convolution that does what its two stages do in evaluation."""
    norm, weight = block.bn, block.conv.weight
    assert norm.running_mean is not None and norm.running_var is not None
    precise = torch.promote_types(weight.dtype, torch.float32)
    gain = 1 if norm.weight is None else norm.weight.to(precise)
    scale = gain / (norm.running_var.to(precise) + norm.eps).sqrt()
    mean = norm.running_mean if block.conv.bias is None else norm.running_mean - block.conv.bias
    shift = (0 if norm.bias is None else norm.bias) - mean * scale

    conv = copy.deepcopy(block.conv)
    conv.weight = nn.Parameter((weight * scale[:, None, None, None]).to(weight.dtype), requires_grad=False)
    conv.bias = nn.Parameter(shift.to(weight.dtype), requires_grad=False)
    block.conv = conv
    del block.bn
    block.forward = block.forward_fuse  # type: ignore[method-assign]
