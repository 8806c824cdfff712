"""The arguments of a normalisation and its activation: their checks, and their form for the kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.arguments import Normalization, RunningStatistics
from ..reference.batch_norm_act import ACTIVATIONS
from .checks import check_floating, index_of
from .dispatch import KERNEL_DTYPES


class NormActArgs(NamedTuple):
    """The arguments that follow `x`, in the reference's order."""

    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    training: bool
    momentum: float
    eps: float
    act: str
    negative_slope: float
    residual: Tensor | None = None
    num_batches_tracked: Tensor | None = None
    process_group: Any = None


def check_block(block: NormActArgs, shape: Sequence[int], device: torch.device) -> bool:
    """Raise on arguments that do not suit a map. Return whether the kernels can read all the good ones."""
    index_of("act", block.act, ACTIVATIONS)
    per_channel, readable = shape[1:2], True
    for name, tensor in zip(NormActArgs._fields, block[:4], strict=False):
        if tensor is not None:
            if not (isinstance(tensor, Tensor) and tensor.dtype in KERNEL_DTYPES and tensor.device == device):
                check_floating(name, tensor, device)
                readable = False
            if tensor.shape != per_channel:
                raise ValueError(f"{name} must have the shape ({shape[1]},), not {tuple(tensor.shape)}")
            readable = readable and tensor.is_contiguous()
    if (block.running_mean is None) != (block.running_var is None):
        raise ValueError("running_mean and running_var must be given together")
    if block.residual is not None:
        check_floating("residual", block.residual, device)
        if block.residual.shape != shape:
            raise ValueError(
                f"residual must have the shape {tuple(shape)}, not {tuple(block.residual.shape)}"
            )
    counter = block.num_batches_tracked
    if counter is not None and (
        counter.dtype != torch.int64 or counter.numel() != 1 or counter.device != device
    ):
        raise ValueError(f"num_batches_tracked must be one int64 on {device}")
    if block.training and block.process_group is None and shape[0] * shape[2] * shape[3] == 1:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {shape}")
    if not block.eps >= 0:
        raise ValueError(f"eps must not be negative, but is {block.eps}")
    return readable


def for_kernels(
    block: NormActArgs, channels: int, device: torch.device, for_backward: bool = False
) -> tuple[Normalization, RunningStatistics | None]:
    """In training, the normalisation's mean and variance are new, for a kernel to fill."""
    mean, variance, weight, bias, training, momentum, eps, act, negative_slope, _, counter, _ = block
    running = None
    if training:
        running = RunningStatistics(mean, variance, counter, momentum)
        # Autograd cannot see a kernel's writes.
        torch._C._increment_version([tensor for tensor in running[:3] if tensor is not None])
        mean = torch.empty(channels, dtype=torch.float32, device=device)
        variance = torch.empty_like(mean)
    elif for_backward and mean is not None and variance is not None:
        mean, variance = mean.clone(), variance.clone()  # a training call may move them before backward
    return Normalization(weight, bias, mean, variance, eps, ACTIVATIONS.index(act), negative_slope), running


def empty_sums(x: Tensor) -> tuple[Tensor, Tensor]:
    """For the gradients of the weight and bias that normalise `x`."""
    grad_weight = x.new_empty(x.shape[1], dtype=torch.float32)
    return grad_weight, torch.empty_like(grad_weight)


def values_per_channel(x: Tensor) -> int:
    images, _, height, width = x.shape
    return images * height * width
