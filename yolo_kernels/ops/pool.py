"""SPPF and SPP pooling: the pools and their concatenation in one op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels import loading
from ..kernels.arguments import POOL_LARGEST_KERNEL
from ..reference import pool as reference
from ..runtime.checks import check_feature_map, check_first_order
from ..runtime.dispatch import Op, sample_values, takes_registered_op, with_gradients
from ..runtime.layout import conform, empty_map, prefers_channels_last
from ..runtime.pooling import empty_positions, pooled
from ..runtime.saving import save, saved


def sppf_pool(x: Tensor, kernel_size: int = 5, repeats: int = 3) -> Tensor:
    """`x` and `repeats` max-pools of stride 1, each of the one before, concatenated along the channels.

    As in PyTorch, a window's first maximum takes the gradient, or its last NaN.
    """
    if type(repeats) is not int or repeats < 1:
        raise ValueError(f"repeats must be a positive integer, not {repeats!r}")
    return _pool(x, (kernel_size,) * repeats, chained=True)


def spp_pool(x: Tensor, kernel_sizes: Sequence[int] = (5, 9, 13)) -> Tensor:
    """`x` and one max-pool of it per kernel size, with stride 1, concatenated along the channels."""
    return _pool(x, tuple(kernel_sizes), chained=False)


def _pool(x: Tensor, sizes: tuple[int, ...], chained: bool) -> Tensor:
    check_feature_map("x", x)
    if not sizes or any(type(size) is not int or size < 1 or size % 2 == 0 for size in sizes):
        raise ValueError(f"kernel sizes must be odd positive integers, not {sizes}")
    has_kernel = max(sizes) <= POOL_LARGEST_KERNEL and x.numel() > 0
    if has_kernel and takes_registered_op("pool", x):
        return torch.ops.yolo_kernels.pool(x, sizes, chained)[0]
    kernels = OP.kernels(x) if has_kernel else None
    if kernels is None:
        return reference.pool(x, sizes, chained)
    if x.requires_grad and torch.is_grad_enabled():
        return Pool.apply(x, kernels, sizes, chained)
    return pooled(x, None, kernels, prefers_channels_last(x), sizes, chained)


class Pool(torch.autograd.Function):
    """Keeps one byte per pooled value, where PyTorch keeps the input and an int64."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernels: Any, sizes: tuple[int, ...], chained: bool) -> Tensor:
        positions = empty_positions(x, len(sizes))
        save(ctx, positions)
        ctx.settings = settings = kernels, prefers_channels_last(x), sizes, chained
        return pooled(x, positions, *settings)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        check_first_order("pooling")
        kernels, channels_last, sizes, chained = ctx.settings
        grad_x = empty_map(grad_out, grad_out.shape[1] // (1 + len(sizes)), channels_last)
        grad_out = conform(grad_out, channels_last)
        kernels.pool_backward(grad_out, grad_x, *saved(ctx), channels_last, sizes, chained)
        return grad_x, None, None, None


def _sample(device: torch.device) -> list[Tensor]:
    x = sample_values(device, 2, 9, 17, 24).permute(0, 3, 1, 2).requires_grad_()
    return with_gradients(sppf_pool(x), x)


OP = Op("pool", loading.triton, _sample)
