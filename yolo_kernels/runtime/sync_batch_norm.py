"""SyncBatchNorm on the BatchNorm kernels: one collective between their two stages, in each direction."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..kernels.arguments import Normalization, RunningStatistics
from ..reference.synchronization import pool_statistics, update_running
from .normalization import values_per_channel

MEASURE_ONLY = RunningStatistics(None, None, None, 0.0)


def all_reduce_statistics(
    x: Tensor, norm: Normalization, running: RunningStatistics | None, group: Any
) -> Tensor:
    """Turn `norm`'s statistics of `x` into those of all the ranks. Returns their values per channel."""
    assert norm.mean is not None and norm.variance is not None and running is not None
    total, mean, variance = pooled = pool_statistics(values_per_channel(x), norm.mean, norm.variance, group)
    norm.mean.copy_(mean)
    norm.variance.copy_(variance)
    update_running(running.mean, running.variance, pooled, running.momentum)
    if running.batches is not None:
        running.batches.add_(1)
    return total


def all_reduce_sums(
    grad_weight: Tensor, grad_bias: Tensor, total: Tensor, group: Any
) -> tuple[Tensor, Tensor]:
    """The two sums of the backward pass as means over all the ranks, which go with a count of one."""
    sums = torch.stack([grad_weight, grad_bias])
    dist.all_reduce(sums, group=group)
    first, second = sums.div_(total)
    return first, second


class Synchronized:
    """Stands in for a back end through one training call and its backward pass.

    Ranks may have batches of different sizes, or empty ones. The total stays on the device, so the host
    waits for nothing. As in PyTorch, the parameters' gradients are this rank's own, for DDP to average.
    """

    def __init__(self, kernels: Any, group: Any) -> None:
        self.kernels, self.group = kernels, group

    def batch_norm_forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        out: Tensor,
        channels_last: bool,
        norm: Normalization,
        running: RunningStatistics,
    ) -> None:
        assert norm.mean is not None and norm.variance is not None
        count = values_per_channel(x)
        if count:
            self.kernels.batch_norm_forward(x, None, None, channels_last, norm, MEASURE_ONLY)
        else:
            norm.mean.zero_()
            norm.variance.zero_()
        self.total = all_reduce_statistics(x, norm, running, self.group)
        if count:
            self.kernels.batch_norm_forward(x, residual, out, channels_last, norm, None)

    def batch_norm_backward(
        self,
        x: Tensor,
        grad_out: Tensor,
        grad_x: Tensor | None,
        channels_last: bool,
        norm: Normalization,
        _: bool,
        grad_weight: Tensor,
        grad_bias: Tensor,
        count: int,
    ) -> None:
        if count:
            self.kernels.batch_norm_backward(
                x, grad_out, None, channels_last, norm, True, grad_weight, grad_bias, count
            )
        else:
            grad_weight.zero_()
            grad_bias.zero_()
        if grad_x is not None:
            means = all_reduce_sums(grad_weight, grad_bias, self.total, self.group)
            if count:
                self.kernels.batch_norm_backward(x, grad_out, grad_x, channels_last, norm, False, *means, 1)
