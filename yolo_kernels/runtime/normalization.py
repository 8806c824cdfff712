"""The arguments of a BatchNorm and its activation: their checks, and their form for the kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.allocation import empty
from ..kernels.arguments import Normalization
from ..reference.batch_norm_act import ACTIVATIONS
from .checks import ArgumentError, check_floating, index_of
from .dispatch import KERNEL_DTYPES


class NormActArgs(NamedTuple):
    """The arguments that follow `x` in the reference's `batch_norm_act`. The defaults change nothing."""

    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.0
    eps: float = 0.0
    act: str = "none"
    negative_slope: float = 0.0
    residual: Tensor | None = None
    num_batches_tracked: Tensor | None = None
    process_group: Any = None

    @property
    def normalizes(self) -> bool:
        return self.training or self.running_mean is not None

    @property
    def is_linear(self) -> bool:
        """Whether it at most adds a bias. Its backward pass then does not need its input."""
        return self.act == "none" and self.weight is None and not self.normalizes

    @property
    def is_synchronized(self) -> bool:
        return self.training and self.process_group is not None

    def for_kernels(
        self, weight: Tensor | None, bias: Tensor | None, mean: Tensor | None, variance: Tensor | None
    ) -> Normalization:
        """These settings, with the vectors that a kernel is to use."""
        activation = ACTIVATIONS.index(self.act)
        return Normalization(weight, bias, mean, variance, self.eps, activation, self.negative_slope)


def check_vector(name: str, vector: Any, channels: int, device: torch.device) -> bool:
    """Raise unless it is None or has one float per channel. Return whether the kernels can read it."""
    if vector is None:
        return True
    is_readable = isinstance(vector, Tensor) and vector.dtype in KERNEL_DTYPES and vector.device == device
    if not is_readable:
        check_floating(name, vector, device)
    if vector.shape != (channels,):
        raise ArgumentError(f"{name} must have the shape ({channels},), not {tuple(vector.shape)}")
    return is_readable and vector.is_contiguous()


def check_norm_act(args: NormActArgs, shape: Sequence[int], device: torch.device) -> bool:
    """Raise on arguments that do not suit an input of `shape`. Return whether the kernels can read them."""
    index_of("act", args.act, ACTIVATIONS)
    images, channels, height, width = shape
    readable = (
        check_vector("running_mean", args.running_mean, channels, device),
        check_vector("running_var", args.running_var, channels, device),
        check_vector("weight", args.weight, channels, device),
        check_vector("bias", args.bias, channels, device),
    )
    if (args.running_mean is None) != (args.running_var is None):
        raise ArgumentError("running_mean and running_var must be given together")
    if args.residual is not None:
        check_floating("residual", args.residual, device)
        if args.residual.shape != shape:
            raise ArgumentError(
                f"residual must have the shape {tuple(shape)}, not {tuple(args.residual.shape)}"
            )
    counter = args.num_batches_tracked
    if counter is not None and (
        counter.dtype != torch.int64 or counter.numel() != 1 or counter.device != device
    ):
        raise ArgumentError(f"num_batches_tracked must be one int64 on {device}")
    if args.training and args.process_group is None and images * height * width == 1:
        raise ArgumentError(f"Expected more than 1 value per channel when training, got input size {shape}")
    if not args.eps >= 0:
        raise ArgumentError(f"eps must not be negative, but is {args.eps}")
    return all(readable)


def empty_sums(x: Tensor) -> tuple[Tensor, Tensor]:
    """Two float32 vectors, for the gradients of the weight and bias that normalise `x`."""
    shape = (x.shape[1],)
    return empty(x, shape, torch.float32), empty(x, shape, torch.float32)


def values_per_channel(x: Tensor) -> int:
    images, _, height, width = x.shape
    return images * height * width
