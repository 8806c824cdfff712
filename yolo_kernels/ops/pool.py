"""SPPF and SPP pooling: the pools and their concatenation in one op."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels import loading
from ..kernels.arguments import POOL_LARGEST_KERNEL
from ..kernels.interfaces import LayerKernels
from ..reference import pool as reference
from ..runtime.checks import ArgumentError, check_feature_map
from ..runtime.dispatch import Op, needs_gradient, sample_values, takes_registered_op, with_gradients
from ..runtime.higher_order import needs_reference, reference_gradients
from ..runtime.layout import conform, empty_map, suggests_channels_last
from ..runtime.pooling import empty_positions
from ..runtime.saving import save, saved


def sppf_pool(x: Tensor, kernel_size: int = 5, repeats: int = 3) -> Tensor:
    """`x` and `repeats` max-pools of stride 1, each of the one before, concatenated along the channels.

    As in PyTorch, a window's first maximum takes the gradient, or its last NaN.
    """
    if type(repeats) is not int or repeats < 1:
        raise ArgumentError(f"repeats must be a positive integer, not {repeats!r}")
    return _pool(x, (kernel_size,) * repeats, chained=True)


def spp_pool(x: Tensor, kernel_sizes: Sequence[int] = (5, 9, 13)) -> Tensor:
    """`x` and one max-pool of it per kernel size, with stride 1, concatenated along the channels."""
    return _pool(x, tuple(kernel_sizes), chained=False)


def _pool(x: Tensor, sizes: tuple[int, ...], chained: bool) -> Tensor:
    check_feature_map("x", x)
    if not sizes or any(type(size) is not int or size < 1 or size % 2 == 0 for size in sizes):
        raise ArgumentError(f"kernel sizes must be odd positive integers, not {sizes}")
    has_kernel = max(sizes) <= POOL_LARGEST_KERNEL and x.numel() > 0
    if has_kernel and takes_registered_op("pool", x):
        return torch.ops.yolo_kernels.pool(x, sizes, chained)[0]
    kernels = OP.kernels(x) if has_kernel else None
    if kernels is None:
        return reference.pool(x, sizes, chained)
    if needs_gradient(x):
        return Pool.apply(x, sizes, chained, kernels)
    return run_forward(kernels, x, sizes, chained, None)


def run_forward(
    kernels: LayerKernels | None, x: Tensor, sizes: Sequence[int], chained: bool, positions: Tensor | None
) -> Tensor:
    channels_last = suggests_channels_last(x)
    out = empty_map(x, x.shape[1] * (1 + len(sizes)), channels_last)
    if kernels is not None:
        kernels.pool_forward(conform(x, channels_last), out, positions, channels_last, tuple(sizes), chained)
    return out


def run_backward(
    kernels: LayerKernels | None,
    grad_out: Tensor,
    positions: Tensor,
    channels_last: bool,
    sizes: Sequence[int],
    chained: bool,
) -> Tensor:
    grad_x = empty_map(grad_out, grad_out.shape[1] // (1 + len(sizes)), channels_last)
    conformed = conform(grad_out, channels_last)
    if kernels is not None:
        kernels.pool_backward(conformed, grad_x, positions, channels_last, tuple(sizes), chained)
    if conformed is grad_out:
        return grad_x
    # PyTorch adds the pools' gradient to a slice of `grad_out`, and its result has the strides of that sum.
    return (grad_out[:, : grad_x.shape[1]] + grad_x).copy_(grad_x)


def keep(ctx: Any, positions: Tensor, x: Tensor, sizes: Sequence[int], chained: bool) -> None:
    save(ctx, x, positions)
    ctx.channels_last, ctx.sizes, ctx.chained = bool(suggests_channels_last(x)), sizes, chained


def gradients(ctx: Any, backward: Callable[..., Tensor] | None, grad_out: Tensor) -> Tensor | None:
    """The gradient of `x`, from the `backward` kernel or, without one, from the reference."""
    x, positions = saved(ctx)
    if backward is None:
        return reference_gradients(
            lambda x: reference.pool(x, ctx.sizes, ctx.chained), [x], [grad_out], [True]
        )[0]
    return backward(grad_out, positions, ctx.channels_last, ctx.sizes, ctx.chained)


class Pool(torch.autograd.Function):
    """Keeps `x` and one byte per pooled value, where PyTorch keeps each pool's input and an int64."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sizes: tuple[int, ...], chained: bool, kernels: LayerKernels) -> Tensor:
        positions = empty_positions(x, len(sizes))
        keep(ctx, positions, x, sizes, chained)
        ctx.run_backward = functools.partial(run_backward, kernels)
        return run_forward(kernels, x, sizes, chained, positions)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        return (
            gradients(ctx, None if needs_reference(grad_out) else ctx.run_backward, grad_out),
            None,
            None,
            None,
        )


def _sample(device: torch.device) -> list[Tensor]:
    x = sample_values(device, 2, 9, 17, 24).permute(0, 3, 1, 2).requires_grad_()
    return with_gradients(sppf_pool(x), x)


OP: Op[LayerKernels] = Op("pool", loading.triton, _sample)
