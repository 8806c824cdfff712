"""Plans and launches the BatchNorm kernels. A plan is made once per shape, with no tuning."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import devices
from ...allocation import empty
from ...arguments import Normalization, RunningStatistics
from ..feature_map import ceil_div, describe
from ..launch import AMPLE_REGISTERS, PLANS, Launch
from ..normalization import Settings, is_folded, settings_of, vectors_of
from . import kernels

MAX_ROWS = 512  # of partials: a merge loads them all as one tile

_WARPS = 4
_TILE_ELEMENTS = 2048  # two 128-bit loads per thread in half precision
_MERGE_CHANNELS = 4
# Programs per multiprocessor. Reductions run as one wave; sweeps as several, which evens out the last.
_REDUCTION_PROGRAMS = 4
_SWEEP_PROGRAMS = 32


class Partials(NamedTuple):
    """The shape of a reduction's partial results: a row of three fields for each program."""

    rows: int
    channels: int

    def allocate(self, like: Tensor) -> Tensor:
        return empty(like, (3 * self.rows * self.channels,), torch.float32)


class Plan(NamedTuple):
    partials: Partials
    reduce: Launch
    merge: Launch
    sweep: Launch


def block_channels(channels: int, channels_last: bool, dtype: torch.dtype) -> int:
    """The widest block, up to a cache line, that leaves at most a quarter of its lanes idle."""
    if not channels_last:
        return 16
    sizes = (64, 32, 16) if dtype.itemsize == 2 else (32, 16)
    return next((size for size in sizes if 4 * channels >= 3 * ceil_div(channels, size) * size), 8)


def _merge(kernel: Any, partials: Partials, channels: range, **scalars: float) -> Launch:
    scalars.update(
        rows=partials.rows, row_width=partials.channels, first=channels.start, channels=len(channels)
    )
    alignment = math.gcd(_MERGE_CHANNELS, partials.channels, channels.start, channels.stop)
    scalars.update(ALIGN=alignment, MAX_ROWS=MAX_ROWS, MERGE_C=_MERGE_CHANNELS)
    return Launch(kernel, (ceil_div(len(channels), _MERGE_CHANNELS), 1), scalars, num_warps=_WARPS)


def statistics_merge(partials: Partials, channels: range, count: int, momentum: float) -> Launch:
    kernel = kernels.merge_statistics_kernel
    return _merge(kernel, partials, channels, count=float(count), momentum=float(momentum))


def sums_merge(partials: Partials, channels: range, epsilon: float) -> Launch:
    return _merge(kernels.merge_sums_kernel, partials, channels, epsilon=float(epsilon))


@functools.lru_cache(PLANS)
def _plan(
    forward: bool,
    device: torch.device,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[tuple[int, ...] | None, ...],
    channels_last: bool,
    settings: Settings,
    folded: bool,
    momentum: float,
    count: int,
) -> Plan:
    images, channels, height, width = shape
    scalars = describe(shape, channels_last, x=strides[0], other=strides[1], out=strides[2])
    if channels_last:
        images, scalars["pixels"] = 1, images * height * width
    block = block_channels(channels, channels_last, dtype)
    block_pixels, blocks = _TILE_ELEMENTS // block, ceil_div(channels, block)
    tiles_per_image = ceil_div(scalars["pixels"], block_pixels)
    tiles, multiprocessors = images * tiles_per_image, devices.multiprocessors(device)
    rows = max(1, min(tiles, MAX_ROWS, _REDUCTION_PROGRAMS * multiprocessors // blocks))
    tiles_each = ceil_div(tiles * blocks, _SWEEP_PROGRAMS * multiprocessors)
    scalars.update(
        tiles=tiles,
        tiles_per_image=tiles_per_image,
        tiles_each=tiles_each,
        count=float(count),
        epsilon=settings.epsilon,
        negative_slope=settings.negative_slope,
        is_folded=int(folded),
        has_residual=int(strides[1] is not None),
        ACT=settings.activation,
        BLOCK_P=block_pixels,
        BLOCK_C=block,
    )
    partials = Partials(rows, channels)
    if forward:
        reduce, sweep = kernels.statistics_kernel, kernels.apply_kernel
        merge = statistics_merge(partials, range(channels), count, momentum)
    else:
        reduce, sweep = kernels.reduce_kernel, kernels.gradient_kernel
        merge = sums_merge(partials, range(channels), settings.epsilon)
    return Plan(
        partials,
        Launch(reduce, (blocks, rows), scalars, num_warps=_WARPS, maxnreg=AMPLE_REGISTERS),
        merge,
        Launch(sweep, (blocks, ceil_div(tiles, tiles_each)), scalars, num_warps=_WARPS),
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
    shape, strides, folded = x.shape, _strides(x, residual, out), is_folded(norm)
    momentum, count = running.momentum if running else 0.0, shape[0] * shape[2] * shape[3]
    plan = _plan(
        True, x.device, x.dtype, shape, strides, channels_last, settings_of(norm), folded, momentum, count
    )
    if running:
        partials = plan.partials.allocate(x)
        plan.reduce(x, partials)
        plan.merge(partials, norm.mean, norm.variance, running.mean, running.variance, running.batches)
    if out is not None:
        plan.sweep(x, x if residual is None else residual, out, *vectors_of(norm, folded))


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
    strides, vectors = _strides(x, grad_out, grad_x), vectors_of(norm)
    plan = _plan(
        False, x.device, x.dtype, x.shape, strides, channels_last, settings_of(norm), False, 0.0, count
    )
    if reduce:
        partials = plan.partials.allocate(x)
        plan.reduce(x, grad_out, partials, *vectors)
        plan.merge(partials, norm.variance, grad_weight, grad_bias)
    if grad_x is not None:
        sums = (grad_weight, grad_bias) if count else (None, None)
        plan.sweep(x, grad_out, grad_x, *vectors, *sums)
