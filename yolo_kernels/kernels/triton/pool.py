"""SPPF and SPP pooling, one launch in each direction: at these sizes, launches cost more than bytes.

A program owns 16 channels of one image through all the pools. It works on private [pixel, channel] planes
in global memory, which stay in the cache, with a barrier between passes. As in csrc/cpu/pool.cpp, a pool is
a pass along the rows and one down the columns, and each pixel keeps the offsets of both maxima (its
*picks*) in the two halves of a byte.

`SIZES` has a hexadecimal digit for each pool, such as 0xD95 for 5, 9 and 13: Triton 3.2 cannot index a tuple.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..allocation import empty
from ..arguments import POOL_CHANNEL_BLOCK
from .feature_map import aligned, ceil_div, describe, tile_mask, tile_pointers
from .launch import AMPLE_REGISTERS, PLANS, Launch

_BLOCK_PIXELS = 128
_kernel = triton.jit(do_not_specialize=["narrow_step", "wide_step", "pixels", "width", "channels"])


@triton.jit
def _own_slice(channels, BLOCK_C: tl.constexpr):
    """This program's image and channels."""
    blocks = tl.cdiv(channels, BLOCK_C)
    return tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK_C + tl.arange(0, BLOCK_C)


@triton.jit
def _plane(planes, index, count, pixels, pixel, BLOCK_C: tl.constexpr):
    """Pointers into this program's `index`-th of `count` private planes."""
    start = (tl.program_id(0).to(tl.int64) * count + index) * pixels
    return planes + (start + pixel)[:, None] * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]


@triton.jit
def _line(pixel, pixels, width, ALONG_ROWS: tl.constexpr):
    """Each pixel's position on its row or column, that line's length, and its step in pixels."""
    if ALONG_ROWS:
        position, length, step = pixel % width, width, width * 0 + 1
    else:
        position, length, step = pixel // width, pixels // width, width
    return position[:, None], length, step.to(tl.int64)


@triton.jit
def _window_maximum(source, pixel, pixels, width, SIZE: tl.constexpr, ALONG_ROWS: tl.constexpr):
    """The first maximum or last NaN of each window, and its offset in the window."""
    position, length, step = _line(pixel, pixels, width, ALONG_ROWS)
    best = tl.full(source.shape, -float("inf"), tl.float32)
    pick = tl.broadcast_to(tl.maximum(SIZE // 2 - position, 0), source.shape)
    for offset in tl.static_range(SIZE):
        moved = position + (offset - SIZE // 2)
        inside = (pixel < pixels)[:, None] & (moved >= 0) & (moved < length)
        window = source + (offset - SIZE // 2) * step * source.shape[1]
        value = tl.load(window, inside, other=-float("inf")).to(tl.float32)
        wins = (value > best) | (value != value)
        best, pick = tl.where(wins, value, best), tl.where(wins, offset, pick)
    return best, pick


@triton.jit
def _window_gather(source, picks, pixel, pixels, width, SIZE: tl.constexpr, ALONG_ROWS: tl.constexpr):
    """The transpose of `_window_maximum`: each pixel sums the windows that picked it."""
    position, length, step = _line(pixel, pixels, width, ALONG_ROWS)
    total = tl.zeros(source.shape, tl.float32)
    for offset in tl.static_range(SIZE):
        moved = position + (offset - SIZE // 2)
        inside = (pixel < pixels)[:, None] & (moved >= 0) & (moved < length)
        distance = (offset - SIZE // 2) * step * source.shape[1]
        pick = tl.load(picks + distance, inside, other=0)
        pick = pick & 15 if ALONG_ROWS else pick >> 4
        total += tl.where(pick == SIZE - 1 - offset, tl.load(source + distance, inside, other=0.0), 0.0)
    return total


# fmt: off
@_kernel
def forward_kernel(
    x, out, positions, scratch,
    narrow_step, wide_step, pixels, width, channels,
    CHANNELS_LAST: tl.constexpr, ALIGN: tl.constexpr, POOLS: tl.constexpr,
    SIZES: tl.constexpr, CHAINED: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
):
    """Plane 0 holds the next pool's input, and plane 1 the maxima along its rows."""
    image, channel = _own_slice(channels, BLOCK_C)
    part_step = aligned(channels, ALIGN) if CHANNELS_LAST else channels
    for start in range(0, pixels, BLOCK_P):
        pixel = start + tl.arange(0, BLOCK_P)
        mask = tile_mask(pixels, pixel, channel, channels, CHANNELS_LAST, ALIGN)
        pointers = tile_pointers(x, narrow_step, pixels, image, pixel, channel, CHANNELS_LAST, ALIGN)
        value = tl.load(pointers, mask, other=0.0)
        pointers = tile_pointers(out, wide_step, pixels, image, pixel, channel, CHANNELS_LAST, ALIGN)
        tl.store(pointers, value, mask)
        tl.store(_plane(scratch, 0, 2, pixels, pixel, BLOCK_C), value, (pixel < pixels)[:, None])

    for pool in tl.static_range(POOLS):
        tl.debug_barrier()
        for start in range(0, pixels, BLOCK_P):
            pixel = start + tl.arange(0, BLOCK_P)
            inside = (pixel < pixels)[:, None]
            source = _plane(scratch, 0, 2, pixels, pixel, BLOCK_C)
            best, pick = _window_maximum(source, pixel, pixels, width, SIZES >> 4 * pool & 15, True)
            tl.store(_plane(scratch, 1, 2, pixels, pixel, BLOCK_C), best, inside)
            if positions is not None:
                tl.store(_plane(positions, pool, POOLS, pixels, pixel, BLOCK_C), pick, inside)

        tl.debug_barrier()
        for start in range(0, pixels, BLOCK_P):
            pixel = start + tl.arange(0, BLOCK_P)
            inside = (pixel < pixels)[:, None]
            source = _plane(scratch, 1, 2, pixels, pixel, BLOCK_C)
            best, pick = _window_maximum(source, pixel, pixels, width, SIZES >> 4 * pool & 15, False)
            shifted = channel + (pool + 1) * part_step
            pointers = tile_pointers(out, wide_step, pixels, image, pixel, shifted, CHANNELS_LAST, ALIGN)
            tl.store(pointers, best, tile_mask(pixels, pixel, channel, channels, CHANNELS_LAST, ALIGN))
            if CHAINED:
                tl.store(_plane(scratch, 0, 2, pixels, pixel, BLOCK_C), best, inside)
            if positions is not None:
                picks = _plane(positions, pool, POOLS, pixels, pixel, BLOCK_C)
                tl.store(picks, (tl.load(picks, inside, other=0) & 15) | (pick << 4), inside)


@_kernel
def backward_kernel(
    grad_out, grad_x, positions, scratch,
    narrow_step, wide_step, pixels, width, channels,
    CHANNELS_LAST: tl.constexpr, ALIGN: tl.constexpr, POOLS: tl.constexpr,
    SIZES: tl.constexpr, CHAINED: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
):
    """Planes 0 and 1 hold the gradients of a pool's output and row maxima; plane 2 sums unchained pools."""
    image, channel = _own_slice(channels, BLOCK_C)
    part_step = aligned(channels, ALIGN) if CHANNELS_LAST else channels
    # Each round ends pool `part`'s row pass, adds the gradient of that part of the output, and then does
    # the column pass of the pool that made the part.
    for part in tl.static_range(POOLS, -1, -1):
        for start in range(0, pixels, BLOCK_P):
            pixel = start + tl.arange(0, BLOCK_P)
            inside = (pixel < pixels)[:, None]
            mask = tile_mask(pixels, pixel, channel, channels, CHANNELS_LAST, ALIGN)
            shifted = channel + part * part_step
            pointers = tile_pointers(grad_out, wide_step, pixels, image, pixel, shifted, CHANNELS_LAST, ALIGN)
            gradient = tl.load(pointers, mask, other=0.0).to(tl.float32)
            if part < POOLS:
                rows = _plane(scratch, 1, 3, pixels, pixel, BLOCK_C)
                picks = _plane(positions, part, POOLS, pixels, pixel, BLOCK_C)
                pooled = _window_gather(rows, picks, pixel, pixels, width, SIZES >> 4 * part & 15, True)
                earlier = _plane(scratch, 2, 3, pixels, pixel, BLOCK_C)
                if not CHAINED and part < POOLS - 1:
                    pooled += tl.load(earlier, inside, other=0.0)
                if CHAINED or part == 0:
                    gradient += pooled
                else:
                    tl.store(earlier, pooled, inside)
            if part == 0:
                to = tile_pointers(grad_x, narrow_step, pixels, image, pixel, channel, CHANNELS_LAST, ALIGN)
                tl.store(to, gradient, mask)
            else:
                tl.store(_plane(scratch, 0, 3, pixels, pixel, BLOCK_C), gradient, inside)

        if part > 0:
            tl.debug_barrier()
            for start in range(0, pixels, BLOCK_P):
                pixel = start + tl.arange(0, BLOCK_P)
                source = _plane(scratch, 0, 3, pixels, pixel, BLOCK_C)
                picks = _plane(positions, part - 1, POOLS, pixels, pixel, BLOCK_C)
                gradient = _window_gather(
                    source, picks, pixel, pixels, width, SIZES >> 4 * (part - 1) & 15, False
                )
                tl.store(_plane(scratch, 1, 3, pixels, pixel, BLOCK_C), gradient, (pixel < pixels)[:, None])
            tl.debug_barrier()
# fmt: on


@functools.lru_cache(PLANS)
def _plan(
    kernel: Any,
    device: torch.device,
    shape: tuple[int, ...],
    strides: tuple[tuple[int, ...], tuple[int, ...]],
    channels_last: bool,
    kernel_sizes: tuple[int, ...],
    chained: bool,
) -> tuple[Launch, int]:
    """The launch, and the elements of one plane over all programs."""
    images, channels, height, width = shape
    programs = images * ceil_div(channels, POOL_CHANNEL_BLOCK)
    scalars = describe(shape, channels_last, narrow=strides[0], wide=strides[1])
    sizes = sum(size << 4 * pool for pool, size in enumerate(kernel_sizes))
    scalars.update(width=width, POOLS=len(kernel_sizes), SIZES=sizes, CHAINED=chained)
    scalars.update(BLOCK_P=_BLOCK_PIXELS, BLOCK_C=POOL_CHANNEL_BLOCK)
    warps = 8 if kernel is forward_kernel else 16  # 128 bits per thread, of half or of float32 planes
    launch = Launch(kernel, (programs, 1), scalars, num_warps=warps, maxnreg=AMPLE_REGISTERS)
    return launch, programs * height * width * POOL_CHANNEL_BLOCK


def pool_forward(
    x: Tensor,
    out: Tensor,
    positions: Tensor | None,
    channels_last: bool,
    kernel_sizes: tuple[int, ...],
    chained: bool,
) -> None:
    strides = x.stride(), out.stride()
    launch, plane = _plan(forward_kernel, x.device, x.shape, strides, channels_last, kernel_sizes, chained)
    launch(x, out, positions, empty(x, (2 * plane,)))


def pool_backward(
    grad_out: Tensor,
    grad_x: Tensor,
    positions: Tensor,
    channels_last: bool,
    kernel_sizes: tuple[int, ...],
    chained: bool,
) -> None:
    device, strides = grad_x.device, (grad_x.stride(), grad_out.stride())
    launch, plane = _plan(
        backward_kernel, device, grad_x.shape, strides, channels_last, kernel_sizes, chained
    )
    launch(grad_out, grad_x, positions, empty(grad_x, (3 * plane,), torch.float32))
