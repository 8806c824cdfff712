"""Batch normalisation, activation and residual in one op."""

from typing import Any

import torch
from torch import Tensor

from ..kernels import loading
from ..kernels.arguments import Normalization
from ..reference import batch_norm_act as reference
from ..reference.synchronization import update_running
from ..runtime.checks import check_feature_map, check_first_order
from ..runtime.dispatch import Op, sample_values, takes_registered_op, with_gradients
from ..runtime.layout import conform, prefers_channels_last
from ..runtime.normalization import NormActArgs, check_block, empty_sums, for_kernels, values_per_channel
from ..runtime.saving import save, saved
from ..runtime.sync_batch_norm import Synchronized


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
    return run_block(x, NormActArgs(running_mean, running_var, weight, bias, *settings), owns_x=False)


def run_block(x: Tensor, block: NormActArgs, owns_x: bool) -> Tensor:
    """With `owns_x`, the result may overwrite `x`."""
    check_feature_map("x", x)
    is_synchronized = block.training and block.process_group is not None
    has_kernel = check_block(block, x.shape, x.device) and (x.numel() > 0 or is_synchronized)
    weight, bias, residual = block.weight, block.bias, block.residual
    if residual is not None and residual.dtype != x.dtype:
        return run_block(x, block._replace(residual=None), owns_x) + residual
    if has_kernel and not is_synchronized and takes_registered_op("batch_norm_act", x):
        return _run_registered(x, block)
    kernels = OP.kernels(x) if has_kernel else None
    if kernels is None:
        return reference.batch_norm_act(x, *block)
    if is_synchronized:
        kernels = Synchronized(kernels, block.process_group)

    if torch.is_grad_enabled() and (
        x.requires_grad
        or any(tensor is not None and tensor.requires_grad for tensor in (weight, bias, residual))
    ):
        return BatchNormAct.apply(x, weight, bias, residual, (kernels, block))
    channels_last = prefers_channels_last(x)
    x = conform(x, channels_last)
    out = x if owns_x else torch.empty_like(x)
    _forward(x, out, channels_last, kernels, block)
    return out


def _run_registered(x: Tensor, block: NormActArgs) -> Tensor:
    """The running statistics are updated here, in operators that the compiler fuses."""
    running_mean, running_var, weight, bias, training, momentum, eps, act, slope, residual, counter, _ = block
    given = (None, None) if training else (running_mean, running_var)
    out, mean, variance = torch.ops.yolo_kernels.batch_norm_act(
        x, residual, weight, bias, *given, eps, reference.ACTIVATIONS.index(act), slope, training
    )
    if training:
        count = torch.full_like(mean, x.numel() // x.shape[1])
        update_running(running_mean, running_var, (count, mean, variance), momentum)
        if counter is not None:
            counter.add_(1)
    return out


def _forward(
    x: Tensor, out: Tensor, channels_last: bool, kernels: Any, block: NormActArgs, for_backward: bool = False
) -> Normalization:
    norm, running = for_kernels(block, x.shape[1], x.device, for_backward)
    residual = None if block.residual is None else conform(block.residual, channels_last)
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
        call: tuple[Any, NormActArgs],
    ) -> Tensor:
        kernels, block = call
        channels_last = prefers_channels_last(x)
        x = conform(x, channels_last)
        out = torch.empty_like(x)
        norm = _forward(x, out, channels_last, kernels, block, for_backward=True)
        save(ctx, x, *norm[:4])
        ctx.settings = kernels, channels_last, block.training, norm[4:]
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        check_first_order("batch_norm_act")
        x, *per_channel = saved(ctx)
        kernels, channels_last, training, scalars = ctx.settings
        needs_x, needs_weight, needs_bias, needs_residual, _ = ctx.needs_input_grad
        x = conform(x, channels_last)  # a saved-tensor hook may hand it back in another layout
        grad_x = torch.empty_like(x) if needs_x else None
        reduce = needs_weight or needs_bias or (training and needs_x)
        grad_weight, grad_bias = empty_sums(x) if reduce else (None, None)
        if reduce or needs_x:
            norm, count = Normalization(*per_channel, *scalars), values_per_channel(x) if training else 0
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
