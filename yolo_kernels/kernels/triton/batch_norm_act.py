"""Plans and launches the BatchNorm kernels. A plan is made once per shape, with no tuning."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...reference.batch_norm_act import ACTIVATIONS
from .. import devices
from ..arguments import Normalization, RunningStatistics
from . import batch_norm_kernels as kernels
from .feature_map import ceil_div, describe
from .launch import AMPLE_REGISTERS, PLANS, Launch

MAX_PARTS = 512

_WARPS = 4
_TILE_ELEMENTS = 2048  # two 128-bit loads per thread in half precision
_MERGE_CHANNELS = 4
# Programs per multiprocessor. Reductions run as one wave; sweeps as several, which evens out the last.
_REDUCTION_PROGRAMS = 4
_SWEEP_PROGRAMS = 32


class Merge(NamedTuple):
    size: int
    """Of the partial results."""
    launch: Launch


class Plan(NamedTuple):
    reduce: Launch
    merge: Merge
    sweep: Launch


def block_channels(channels: int, channels_last: bool) -> int:
    """The widest block that leaves at most a quarter of its lanes idle."""
    if not channels_last:
        return 16
    return next((size for size in (64, 32, 16) if 4 * channels >= 3 * ceil_div(channels, size) * size), 8)


def _merge(kernel: Any, channels: int, parts: int, **scalars: float) -> Merge:
    scalars.update(parts=parts, CHANNELS=channels, MAX_PARTS=MAX_PARTS, MERGE_C=_MERGE_CHANNELS)
    grid = ceil_div(channels, _MERGE_CHANNELS), 1
    return Merge(parts * 3 * channels, Launch(kernel, grid, scalars, num_warps=_WARPS))


def statistics_merge(channels: int, parts: int, count: int, momentum: float) -> Merge:
    return _merge(
        kernels.merge_statistics_kernel, channels, parts, count=float(count), momentum=float(momentum)
    )


def sums_merge(channels: int, parts: int, epsilon: float) -> Merge:
    return _merge(kernels.merge_sums_kernel, channels, parts, epsilon=float(epsilon))


@functools.lru_cache(PLANS)
def _plan(
    forward: bool,
    device: torch.device,
    shape: tuple[int, ...],
    strides: tuple[tuple[int, ...] | None, ...],
    channels_last: bool,
    settings: tuple[float, int, float],
    momentum: float,
    count: int,
) -> Plan:
    images, channels, height, width = shape
    scalars = describe(shape, channels_last, x=strides[0], other=strides[1], out=strides[2])
    if channels_last:
        images, scalars["pixels"] = 1, images * height * width
    block = block_channels(channels, channels_last)
    block_pixels, blocks = _TILE_ELEMENTS // block, ceil_div(channels, block)
    tiles_per_image = ceil_div(scalars["pixels"], block_pixels)
    tiles, multiprocessors = images * tiles_per_image, devices.multiprocessors(device)
    parts = max(1, min(tiles, MAX_PARTS, _REDUCTION_PROGRAMS * multiprocessors // blocks))
    share = ceil_div(tiles * blocks, _SWEEP_PROGRAMS * multiprocessors)
    epsilon, activation, negative_slope = settings
    scalars.update(
        tiles=tiles,
        tiles_per_image=tiles_per_image,
        share=share,
        count=float(count),
        epsilon=float(epsilon),
        negative_slope=float(negative_slope),
        ACT=ACTIVATIONS[activation],
        BLOCK_P=block_pixels,
        BLOCK_C=block,
    )
    reduce, merge, sweep = (
        (kernels.statistics_kernel, statistics_merge(channels, parts, count, momentum), kernels.apply_kernel)
        if forward
        else (kernels.reduce_kernel, sums_merge(channels, parts, epsilon), kernels.gradient_kernel)
    )
    return Plan(
        Launch(reduce, (blocks, parts), scalars, num_warps=_WARPS, maxnreg=AMPLE_REGISTERS),
        merge,
        Launch(sweep, (blocks, ceil_div(tiles, share)), scalars, num_warps=_WARPS),
    )


def _strides(x: Tensor, other: Tensor | None, out: Tensor | None) -> tuple[tuple[int, ...] | None, ...]:
    return x.stride(), None if other is None else other.stride(), None if out is None else out.stride()


def batch_norm_forward(
    x: Tensor,
    residual: Tensor | None,
    out: Tensor | None,
    channels_last: bool,
    norm: Normalization,
    running: RunningStatistics | None,
) -> None:
    shape, device = x.shape, x.device
    momentum, count = running.momentum if running else 0.0, shape[0] * shape[2] * shape[3]
    plan = _plan(True, device, shape, _strides(x, residual, out), channels_last, norm[4:], momentum, count)
    if running:
        partials = torch.empty(plan.merge.size, dtype=torch.float32, device=device)
        plan.reduce(x, partials)
        plan.merge.launch(partials, norm.mean, norm.variance, *running[:3])
    if out is not None:
        plan.sweep(x, residual, out, *norm[:4])


def batch_norm_backward(
    x: Tensor,
    grad_out: Tensor,
    grad_x: Tensor | None,
    channels_last: bool,
    norm: Normalization,
    reduce: bool,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
    count: int,
) -> None:
    device = x.device
    plan = _plan(False, device, x.shape, _strides(x, grad_out, grad_x), channels_last, norm[4:], 0.0, count)
    if reduce:
        partials = torch.empty(plan.merge.size, dtype=torch.float32, device=device)
        plan.reduce(x, grad_out, partials, *norm[:4])
        plan.merge.launch(partials, norm.variance, grad_weight, grad_bias)
    if grad_x is not None:
        sums = (grad_weight, grad_bias) if count else (None, None)
        plan.sweep(x, grad_out, grad_x, *norm[:4], *sums)
