"""SyncBatchNorm on the BatchNorm kernels: one collective between their two stages, in each direction."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..kernels.arguments import Normalization, RunningStatistics
from ..reference.synchronization import pool_statistics, update_running

_MEASURE_ONLY = RunningStatistics(None, None, None, 0.0)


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
        count = x.shape[0] * x.shape[2] * x.shape[3]
        if count:
            self.kernels.batch_norm_forward(x, None, None, channels_last, norm, _MEASURE_ONLY)
        else:
            norm.mean.zero_()
            norm.variance.zero_()
        self.count, mean, variance = pooled = pool_statistics(count, norm.mean, norm.variance, self.group)
        norm.mean.copy_(mean)
        norm.variance.copy_(variance)
        update_running(running.mean, running.variance, pooled, running.momentum)
        if running.batches is not None:
            running.batches.add_(1)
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
            sums = torch.stack([grad_weight, grad_bias])
            dist.all_reduce(sums, group=self.group)
            means = sums.div_(self.count)
            if count:
                self.kernels.batch_norm_backward(x, grad_out, grad_x, channels_last, norm, False, *means, 1)
