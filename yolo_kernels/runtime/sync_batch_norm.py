"""What SyncBatchNorm adds to BatchNorm, for the op and for plans alike.

The kernels work in two stages in each direction: a reduction over the map, and a sweep that writes the
result. SyncBatchNorm is one all-reduce between them:

    forward:   reduce with `running_for_kernels`, then `finish_statistics`, then sweep
    backward:  reduce, then `finish_sums`, then sweep

Without a process group, these functions pass their arguments through. Ranks may have batches of different
sizes. The total count stays on the device, so the host waits for nothing. As in PyTorch, the gradients of the
weight and bias are this rank's own, for DDP to average.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..kernels.arguments import RunningStatistics
from ..kernels.recording import atomic
from ..reference.synchronization import all_reduce_moments, update_running
from .normalization import NormActArgs

STATISTICS_ONLY = RunningStatistics(None, None, None, 0.0)
"""Makes a kernel take the batch's statistics and update no running ones."""


def running_for_kernels(args: NormActArgs) -> RunningStatistics | None:
    """What the forward reduction is to update, or None if there is no reduction."""
    if args.is_synchronized:
        return STATISTICS_ONLY
    running = RunningStatistics(args.running_mean, args.running_var, args.num_batches_tracked, args.momentum)
    return running if args.training else None


def finish_statistics(args: NormActArgs, mean: Tensor, variance: Tensor, count: int) -> Tensor | None:
    """Turn this rank's statistics of `count` values into all ranks', in place. Returns the total count."""
    return _all_reduce_statistics(args, mean, variance, count) if args.is_synchronized else None


@atomic
def _all_reduce_statistics(args: NormActArgs, mean: Tensor, variance: Tensor, count: int) -> Tensor:
    total, whole_mean, whole_variance = moments = all_reduce_moments(
        count, mean, variance, args.process_group
    )
    mean.copy_(whole_mean)
    variance.copy_(whole_variance)
    update_running(args.running_mean, args.running_var, moments, args.momentum)
    if args.num_batches_tracked is not None:
        args.num_batches_tracked.add_(1)
    return total


def finish_sums(
    args: NormActArgs, grad_weight: Tensor, grad_bias: Tensor, count: int, total: Tensor | None
) -> tuple[Tensor, Tensor, int]:
    """The two sums for the backward sweep, and the count that divides them: 0 for constant statistics."""
    if total is None:
        return grad_weight, grad_bias, count if args.training else 0
    first, second = _all_reduce_means(grad_weight, grad_bias, total, args.process_group).unbind()
    return first, second, 1


@atomic
def _all_reduce_means(grad_weight: Tensor, grad_bias: Tensor, total: Tensor, group: Any) -> Tensor:
    sums = torch.stack([grad_weight, grad_bias])
    dist.all_reduce(sums, group=group)
    return sums.div_(total)
