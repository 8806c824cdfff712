"""Batch normalisation, activation and residual in one op."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import loading
from ..kernels.allocation import empty, empty_like
from ..kernels.interfaces import LayerKernels
from ..reference import batch_norm_act as reference
from ..reference.synchronization import update_running
from ..runtime.checks import ArgumentError, check_feature_map
from ..runtime.dispatch import (
    Op,
    is_recorded,
    needs_gradient,
    override,
    sample_values,
    takes_registered_op,
    with_gradients,
)
from ..runtime.higher_order import needs_reference, reference_gradients
from ..runtime.layout import conform, suggests_channels_last
from ..runtime.normalization import NormActArgs, check_norm_act, empty_sums, values_per_channel
from ..runtime.saving import save, saved
from ..runtime.sync_batch_norm import finish_statistics, finish_sums, running_for_kernels
from ..runtime.torch_compat import foreach_zero_, increment_versions

_LEAST_CPU_ELEMENTS = 2**15
_REGISTER_LANES = 16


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

    `act` is "silu", "leaky_relu", "relu", "relu6", "hardswish", "mish", "gelu", "gelu_tanh" or "none". In
    training, the running statistics and `num_batches_tracked` are updated in place, and with a
    `process_group` the batch statistics are those of all its ranks, as in SyncBatchNorm.
    """
    if not training and running_mean is None:
        raise ArgumentError("running_mean and running_var are needed when training is False")
    settings = training, momentum, eps, act, negative_slope, residual, num_batches_tracked, process_group
    return run_norm_act(x, NormActArgs(running_mean, running_var, weight, bias, *settings))


def run_norm_act(x: Tensor, args: NormActArgs, owns_x: bool = False) -> Tensor:
    """The op itself. It also takes `args` with no statistics. With `owns_x`, the result may overwrite `x`."""
    check_feature_map("x", x)
    # A rank with an empty batch must still take part in the same collectives as the others.
    has_kernel = check_norm_act(args, x.shape, x.device) and (x.numel() > 0 or args.is_synchronized)
    if args.residual is not None and args.residual.dtype != x.dtype:
        return run_norm_act(x, args._replace(residual=None), owns_x) + args.residual
    if has_kernel and not args.is_synchronized and takes_registered_op("batch_norm_act", x):
        return _run_registered(x, args)
    kernels = OP.kernels(x) if has_kernel and not _is_too_small(x, args) else None
    if kernels is None:
        return reference.batch_norm_act(x, *args)
    if args.training:  # autograd cannot see a kernel's writes
        updated = args.running_mean, args.running_var, args.num_batches_tracked
        increment_versions([own for own in updated if own is not None])
    if needs_gradient(x, args.weight, args.bias, args.residual):
        return BatchNormAct.apply(x, args.residual, args.weight, args.bias, (kernels, args))
    return run_forward(kernels, x, args, owns_x).out


def _is_too_small(x: Tensor, args: NormActArgs) -> bool:
    """Whether PyTorch's own operators would be done before the host had even set the kernels going."""
    if not x.is_cpu or is_recorded(x) or x.numel() >= _LEAST_CPU_ELEMENTS or override() is not None:
        return False
    for tensor in (x, args.running_mean, args.running_var, args.weight, args.bias):
        if tensor is not None and tensor.dtype != torch.float32:
            return False  # they would round twice, or refuse the mixture
    if x.shape[1] % _REGISTER_LANES and suggests_channels_last(x):
        return False  # they are slow on such pixels
    return args.eps > 0 and not args.is_synchronized


def _run_registered(x: Tensor, args: NormActArgs) -> Tensor:
    """The running statistics are updated here, in operators that the compiler fuses."""
    given = (None, None) if args.training else (args.running_mean, args.running_var)
    norm = args.for_kernels(args.weight, args.bias, *given)
    out, mean, variance = torch.ops.yolo_kernels.batch_norm_act(x, args.residual, *norm, args.training)
    if args.training:
        count = torch.full_like(mean, values_per_channel(x))
        update_running(args.running_mean, args.running_var, (count, mean, variance), args.momentum)
        if args.num_batches_tracked is not None:
            args.num_batches_tracked.add_(1)
    return out


class Normalized(NamedTuple):
    out: Tensor
    mean: Tensor | None
    variance: Tensor | None
    """The statistics that were used: in training, the batch's."""
    total: Tensor | None = None
    """In SyncBatchNorm, the number of values per channel on all ranks."""


def _runs_channels_last(x: Tensor, is_suggested: bool) -> bool:
    """A map of one pixel is in both layouts, and this one is the faster."""
    return bool(is_suggested or x.shape[2] * x.shape[3] == 1)


def run_forward(
    kernels: LayerKernels | None, x: Tensor, args: NormActArgs, owns_x: bool = False
) -> Normalized:
    is_suggested, count = suggests_channels_last(x), values_per_channel(x)
    channels_last = _runs_channels_last(x, is_suggested)
    conformed = conform(x, channels_last)
    out = conformed if owns_x else empty(x, x.shape, channels_last=is_suggested)
    mean, variance = statistics = empty_sums(x) if args.training else (args.running_mean, args.running_var)
    if kernels is None:
        return Normalized(out, mean, variance)
    norm, running, total = (
        args.for_kernels(args.weight, args.bias, *statistics),
        running_for_kernels(args),
        None,
    )
    if args.is_synchronized and mean is not None and variance is not None:
        if count:
            kernels.batch_norm_forward(conformed, None, None, channels_last, norm, running)
        else:
            foreach_zero_([mean, variance])
        total, running = finish_statistics(args, mean, variance, count), None
    if count:
        residual = None if args.residual is None else conform(args.residual, channels_last)
        kernels.batch_norm_forward(conformed, residual, out, channels_last, norm, running)
    return Normalized(out, mean, variance, total)


def run_backward(
    kernels: LayerKernels | None,
    x: Tensor,
    grad_out: Tensor,
    args: NormActArgs,
    total: Tensor | None = None,
    needs_x: bool = True,
    needs_sums: bool = True,
) -> tuple[Tensor | None, ...]:
    """The gradients of `x`, the weight and the bias. `args` holds the statistics that were used."""
    is_suggested = suggests_channels_last(x)
    grad_x = empty(x, x.shape, channels_last=is_suggested) if needs_x else None
    reduces = needs_sums or (args.training and needs_x)
    grad_weight, grad_bias = empty_sums(x) if reduces else (None, None)
    if kernels is None or not (reduces or needs_x):
        return grad_x, grad_weight, grad_bias
    channels_last, count = _runs_channels_last(x, is_suggested), values_per_channel(x)
    maps = conform(x, channels_last), conform(grad_out, channels_last)
    norm = args.for_kernels(args.weight, args.bias, args.running_mean, args.running_var)
    if total is None or grad_weight is None or grad_bias is None:
        divisor = count if args.training else 0
        kernels.batch_norm_backward(
            *maps, grad_x, channels_last, norm, reduces, grad_weight, grad_bias, divisor
        )
        return grad_x, grad_weight, grad_bias
    if count:
        kernels.batch_norm_backward(*maps, None, channels_last, norm, True, grad_weight, grad_bias, 0)
    else:
        foreach_zero_([grad_weight, grad_bias])
    if needs_x:
        first, second, divisor = finish_sums(args, grad_weight, grad_bias, count, total)
        if count:
            kernels.batch_norm_backward(*maps, grad_x, channels_last, norm, False, first, second, divisor)
    return grad_x, grad_weight, grad_bias


def keep(ctx: Any, x: Tensor, args: NormActArgs, mean: Tensor | None, variance: Tensor | None) -> None:
    save(ctx, x, args.weight, args.bias, mean, variance)
    ctx.settings = {
        "training": args.training,
        "eps": args.eps,
        "act": args.act,
        "negative_slope": args.negative_slope,
        "process_group": args.process_group,
    }


def gradients(ctx: Any, backward: Callable[..., Any] | None, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    """Those of `x`, the residual, the weight and the bias: from `backward` or, without it, the reference."""
    x, weight, bias, mean, variance = saved(ctx)
    args = NormActArgs(mean, variance, weight, bias, **ctx.settings)
    needs_x, needs_residual, needs_weight, needs_bias, *_ = ctx.needs_input_grad
    if backward is None:
        statistics: dict[str, Any] = {"running_mean": None, "running_var": None} if args.training else {}

        def function(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
            return reference.batch_norm_act(x, *args._replace(weight=weight, bias=bias, **statistics))

        needs = needs_x, needs_weight, needs_bias
        grad_x, grad_weight, grad_bias = reference_gradients(function, (x, weight, bias), [grad_out], needs)
    else:
        grad_x, grad_weight, grad_bias = backward(x, grad_out, args)
    return (
        grad_x if needs_x else None,
        grad_out if needs_residual else None,
        grad_weight if needs_weight else None,
        grad_bias if needs_bias else None,
    )


class BatchNormAct(torch.autograd.Function):
    """Keeps `x` and two numbers per channel. The backward pass recomputes the activation's input."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        call: tuple[LayerKernels, NormActArgs],
    ) -> Tensor:
        kernels, args = call
        out, mean, variance, total = run_forward(kernels, x, args)
        if not args.training and mean is not None and variance is not None:
            # A training call may move the running statistics before the backward pass.
            mean, variance = (empty_like(vector).copy_(vector) for vector in (mean, variance))
        keep(ctx, x, args, mean, variance)
        needs_x, _, needs_weight, needs_bias, _ = ctx.needs_input_grad
        ctx.run_backward = functools.partial(
            run_backward, kernels, total=total, needs_x=needs_x, needs_sums=needs_weight or needs_bias
        )
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        return *gradients(ctx, None if needs_reference(grad_out) else ctx.run_backward, grad_out), None


def _sample(device: torch.device) -> list[Tensor]:
    x = sample_values(device, 2, 9, 17, 24).permute(0, 3, 1, 2).requires_grad_()
    mean, variance, weight, bias = (row.clone() for row in sample_values(device, 4, 24))
    out = batch_norm_act(x, mean, variance, weight.requires_grad_(), bias.requires_grad_(), training=True)
    return [*with_gradients(out, x, weight, bias), mean, variance]


OP: Op[LayerKernels] = Op("batch_norm_act", loading.triton, _sample)
