"""Batch normalisation, activation and residual in one op, alone or behind its convolution (CBS)."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import loading
from ..kernels.arguments import Normalization, RunningStatistics
from ..reference import batch_norm_act as reference
from ..reference.synchronization import update_running
from .checks import check_feature_map, check_first_order, check_floating, index_of
from .dispatch import KERNEL_DTYPES, Op, sample_values, takes_registered_op, with_gradients
from .layout import conform, prefers_channels_last
from .synchronization import Synchronized

Size = int | tuple[int, ...]


class Block(NamedTuple):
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
    residual: Tensor | None
    num_batches_tracked: Tensor | None
    process_group: Any


def batch_norm_act(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    act: str = "silu",
    *,
    negative_slope: float = 0.1,
    residual: Tensor | None = None,
    num_batches_tracked: Tensor | None = None,
    process_group: Any = None,
) -> Tensor:
    """`act(F.batch_norm(x, ...)) + residual`, keeping only `x` for the backward pass.

    `act` is "silu", "leaky_relu", "relu", "hardswish" or "none". In training, the running statistics and
    `num_batches_tracked` are updated in place, and with a `process_group` the batch statistics are those of
    all its ranks, as in SyncBatchNorm.
    """
    if not training and running_mean is None:
        raise ValueError("running_mean and running_var are needed when training is False")
    settings = training, momentum, eps, act, negative_slope, residual, num_batches_tracked, process_group
    return _run(x, Block(running_mean, running_var, weight, bias, *settings), owns_x=False)


def conv_bn_act(
    x: Tensor,
    conv_weight: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    act: str = "silu",
    *,
    stride: Size = 1,
    padding: Size | str | None = None,
    dilation: Size = 1,
    groups: int = 1,
    negative_slope: float = 0.1,
    residual: Tensor | None = None,
    num_batches_tracked: Tensor | None = None,
    process_group: Any = None,
) -> Tensor:
    """A convolution without bias, then `batch_norm_act`. `padding` defaults to half the dilated kernel.

    With neither `training` nor running statistics the block is folded: nothing is normalised, and `bias` is
    the convolution's.
    """
    if padding is None:
        check_feature_map("conv_weight", conv_weight)
        steps = (dilation, dilation) if isinstance(dilation, int) else dilation
        padding = tuple((d * (k - 1) + 1) // 2 for k, d in zip(conv_weight.shape[2:], steps, strict=True))
    convolved = F.conv2d(x, conv_weight, None, stride, padding, dilation, groups)
    settings = training, momentum, eps, act, negative_slope, residual, num_batches_tracked, process_group
    return _run(convolved, Block(running_mean, running_var, weight, bias, *settings), owns_x=True)


def _check(x: Tensor, block: Block) -> bool:
    """Raise on bad arguments. Return whether the kernels can read all the good ones."""
    check_feature_map("x", x)
    shape, device, readable = x.shape, x.device, True
    per_channel = shape[1:2]
    for name, tensor in zip(Block._fields, block[:4], strict=False):
        if tensor is not None:
            check_floating(name, tensor, device)
            if tensor.shape != per_channel:
                raise ValueError(f"{name} must have the shape ({shape[1]},), not {tuple(tensor.shape)}")
            readable = readable and tensor.dtype in KERNEL_DTYPES and tensor.is_contiguous()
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


def _run(x: Tensor, block: Block, owns_x: bool) -> Tensor:
    activation = index_of("act", block.act, reference.ACTIVATIONS)
    is_synchronized = block.training and block.process_group is not None
    has_kernel = _check(x, block) and (x.numel() > 0 or is_synchronized)
    weight, bias, residual = block.weight, block.bias, block.residual
    if residual is not None and residual.dtype != x.dtype:
        return _run(x, block._replace(residual=None), owns_x) + residual
    if has_kernel and not is_synchronized and takes_registered_op("batch_norm_act", x):
        return _run_registered(x, block, activation)
    kernels = OP.kernels(x) if has_kernel else None
    if kernels is None:
        return reference.batch_norm_act(x, *block)
    if is_synchronized:
        kernels = Synchronized(kernels, block.process_group)

    if torch.is_grad_enabled() and (
        x.requires_grad
        or any(tensor is not None and tensor.requires_grad for tensor in (weight, bias, residual))
    ):
        return BatchNormAct.apply(x, weight, bias, residual, (kernels, block, activation))
    channels_last = prefers_channels_last(x)
    x = conform(x, channels_last)
    out = x if owns_x else torch.empty_like(x)
    _forward(x, out, channels_last, kernels, block, activation)
    return out


def _run_registered(x: Tensor, block: Block, activation: int) -> Tensor:
    """The running statistics are updated here, in operators that the compiler fuses."""
    running_mean, running_var, weight, bias, training, momentum, eps, _, slope, residual, counter, _ = block
    given = (None, None) if training else (running_mean, running_var)
    out, mean, variance = torch.ops.yolo_kernels.batch_norm_act(
        x, residual, weight, bias, *given, eps, activation, slope, training
    )
    if training:
        count = torch.full_like(mean, x.numel() // x.shape[1])
        update_running(running_mean, running_var, (count, mean, variance), momentum)
        if counter is not None:
            counter.add_(1)
    return out


def _forward(
    x: Tensor, out: Tensor, channels_last: bool, kernels: Any, block: Block, activation: int
) -> Normalization:
    mean, variance, weight, bias, training, momentum, eps, _, negative_slope, residual, counter, _ = block
    running = None
    if training:
        running = RunningStatistics(mean, variance, counter, momentum)
        # Autograd cannot see a kernel's writes.
        torch._C._increment_version([tensor for tensor in running[:3] if tensor is not None])
        mean = x.new_empty(x.shape[1], dtype=torch.float32)
        variance = torch.empty_like(mean)
    norm = Normalization(weight, bias, mean, variance, eps, activation, negative_slope)
    if residual is not None:
        residual = conform(residual, channels_last)
    kernels.batch_norm_forward(x, residual, out, channels_last, norm, running)
    return norm


class BatchNormAct(torch.autograd.Function):
    """Keeps `x` and two numbers per channel. The backward pass recomputes the activation's input."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        call: tuple[Any, Block, int],
    ) -> Tensor:
        kernels, block, _ = call
        channels_last = prefers_channels_last(x)
        x = conform(x, channels_last)
        out = torch.empty_like(x)
        norm = _forward(x, out, channels_last, *call)
        mean, variance = norm.mean, norm.variance
        if not block.training and mean is not None and variance is not None:
            mean, variance = mean.clone(), variance.clone()  # a training call may move them before backward
        ctx.save_for_backward(x, weight, bias, mean, variance)
        ctx.settings = kernels, channels_last, block.training, norm[4:]
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        check_first_order("batch_norm_act")
        x, *per_channel = ctx.saved_tensors
        kernels, channels_last, training, scalars = ctx.settings
        needs_x, needs_weight, needs_bias, needs_residual, _ = ctx.needs_input_grad
        images, channels, height, width = x.shape
        grad_x = torch.empty_like(x) if needs_x else None
        grad_weight = grad_bias = None
        reduce = needs_weight or needs_bias or (training and needs_x)
        if reduce:
            grad_weight = x.new_empty(channels, dtype=torch.float32)
            grad_bias = torch.empty_like(grad_weight)
        if reduce or needs_x:
            norm, count = Normalization(*per_channel, *scalars), images * height * width if training else 0
            kernels.batch_norm_backward(
                x,
                conform(grad_out, channels_last),
                grad_x,
                channels_last,
                norm,
                reduce,
                grad_weight,
                grad_bias,
                count,
            )
        return (
            grad_x,
            grad_weight if needs_weight else None,
            grad_bias if needs_bias else None,
            grad_out if needs_residual else None,
            None,
        )


def _sample(device: torch.device) -> list[Tensor]:
    x = sample_values(device, 2, 9, 17, 24).permute(0, 3, 1, 2).requires_grad_()
    mean, variance, weight, bias = (row.clone() for row in sample_values(device, 4, 24))
    out = batch_norm_act(x, mean, variance, weight.requires_grad_(), bias.requires_grad_(), training=True)
    return [*with_gradients(out, x, weight, bias), mean, variance]


OP = Op("batch_norm_act", loading.triton, _sample)
