"""Batch statistics over all the ranks of a process group, as in SyncBatchNorm, on any device."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(gradient, ctx.group), None


def all_reduce_moments(
    count: int, mean: Tensor, variance: Tensor, group: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and biased variance over all ranks. Raw moments are summed, so it takes float64."""
    mean = mean.double()
    moments = count * torch.stack([torch.ones_like(mean), mean, variance + mean * mean])
    total, first, second = _SumOverRanks.apply(moments, group)
    mean = first / total
    return total, mean, (second / total - mean * mean).clamp(min=0)


@torch.no_grad()
def update_running(
    running_mean: Tensor | None,
    running_var: Tensor | None,
    moments: tuple[Tensor, Tensor, Tensor],
    momentum: float,
) -> None:
    if running_mean is not None and running_var is not None:
        count, mean, variance = moments
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        running_var.lerp_((variance * count / (count - 1).clamp(min=1)).to(running_var.dtype), momentum)
