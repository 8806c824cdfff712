"""BatchNorm, activation and residual: in each direction a reduction, its merge, and a sweep that writes.

A program owns one block of channels (grid axis 0) and a share of the tiles (axis 1). Reductions take every
n-th tile, so together they move through the map front to back. Sweeps then go back to front, and start on
what is still in the L2 cache. Each reduction program leaves one row of partial results, laid out as
[part, field, channel]; merging them in a launch of its own keeps float atomics out.
"""

import triton
import triton.language as tl

from .activation import activate, activate_backward
from .feature_map import tile_mask, tile_pointers

# Batch and image size must not cause a compilation.
_SIZES = ["x_step", "other_step", "out_step", "pixels", "tiles", "tiles_per_image", "share", "parts"]
_kernel = triton.jit(do_not_specialize=_SIZES)


@triton.jit
def _own_channels(BLOCK_C: tl.constexpr):
    return tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)


@triton.jit
def _locate(tile, tiles_per_image, BLOCK_P: tl.constexpr, CHANNELS_LAST: tl.constexpr):
    """A tile's image and pixels. In channels-last, the batch counts as one long image."""
    image = tile * 0 if CHANNELS_LAST else tile // tiles_per_image
    return image, (tile - image * tiles_per_image).to(tl.int64) * BLOCK_P + tl.arange(0, BLOCK_P)


@triton.jit
def _per_channel(values, channel, default, CHANNELS: tl.constexpr):
    if values is None:
        result = tl.full(channel.shape, default, tl.float32)
    else:
        result = tl.load(values + channel, channel < CHANNELS, other=default).to(tl.float32)
    return result


@triton.jit
def _inverse_deviation(variance, epsilon, channel, CHANNELS: tl.constexpr):
    result = _per_channel(variance, channel, 1.0, CHANNELS)
    if variance is not None:
        result = 1 / tl.sqrt(result + epsilon)
    return result


@triton.jit
def _affine(weight, bias, mean, variance, epsilon, channel, CHANNELS: tl.constexpr):
    """z = (x - centre) * scale + shift. Folding the centre into the shift would cancel when it is large."""
    scale = _per_channel(weight, channel, 1.0, CHANNELS) * _inverse_deviation(
        variance, epsilon, channel, CHANNELS
    )
    centre, shift = _per_channel(mean, channel, 0.0, CHANNELS), _per_channel(bias, channel, 0.0, CHANNELS)
    return centre[None, :], scale[None, :], shift[None, :]


@triton.jit
def _store_partial(partials, field, values, channel, CHANNELS: tl.constexpr):
    tl.store(partials + (tl.program_id(1) * 3 + field) * CHANNELS + channel, values, channel < CHANNELS)


@triton.jit
def _load_partials(partials, field, parts, channel, CHANNELS: tl.constexpr, MAX_PARTS: tl.constexpr):
    part, channel = tl.arange(0, MAX_PARTS)[:, None], channel[None, :]
    return tl.load(
        partials + (part * 3 + field) * CHANNELS + channel, (part < parts) & (channel < CHANNELS), other=0.0
    )


@triton.jit
def _blend(running, value, momentum, channel, CHANNELS: tl.constexpr):
    if running is not None:
        old = _per_channel(running, channel, 0.0, CHANNELS)
        tl.debug_barrier()  # several threads hold each channel, and all must read before one writes
        tl.store(running + channel, (1 - momentum) * old + momentum * value, channel < CHANNELS)


# fmt: off
@_kernel
def statistics_kernel(
    x, partials,
    x_step, pixels, tiles, tiles_per_image,
    CHANNELS: tl.constexpr, CHANNELS_LAST: tl.constexpr, ALIGN: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
):
    """The count, mean and squared deviations of a program's tiles, summed about its first tile's mean."""
    channel = _own_channels(BLOCK_C)
    image, pixel = _locate(tl.program_id(1), tiles_per_image, BLOCK_P, CHANNELS_LAST)
    mask = tile_mask(pixels, pixel, channel, CHANNELS, CHANNELS_LAST, ALIGN)
    pointers = tile_pointers(x, x_step, pixels, image, pixel, channel, CHANNELS_LAST, ALIGN)
    first = tl.load(pointers, mask, other=0.0).to(tl.float32)
    pivot = tl.sum(first, 0) / tl.sum((pixel < pixels).to(tl.float32), 0)

    counts = tl.zeros([BLOCK_P], tl.int32)
    sums = tl.zeros([BLOCK_P, BLOCK_C], tl.float32)
    squares = tl.zeros([BLOCK_P, BLOCK_C], tl.float32)
    for tile in tl.range(tl.program_id(1), tiles, tl.num_programs(1), num_stages=3):
        image, pixel = _locate(tl.cast(tile, tl.int32), tiles_per_image, BLOCK_P, CHANNELS_LAST)
        mask = tile_mask(pixels, pixel, channel, CHANNELS, CHANNELS_LAST, ALIGN)
        pointers = tile_pointers(x, x_step, pixels, image, pixel, channel, CHANNELS_LAST, ALIGN)
        difference = tl.where(mask, tl.load(pointers, mask, other=0.0).to(tl.float32) - pivot[None, :], 0.0)
        counts += (pixel < pixels).to(tl.int32)
        sums += difference
        squares += difference * difference

    count = tl.zeros([BLOCK_C], tl.float32) + tl.sum(counts, 0).to(tl.float32)
    offset = tl.sum(sums, 0) / count
    _store_partial(partials, 0, count, channel, CHANNELS)
    _store_partial(partials, 1, pivot + offset, channel, CHANNELS)
    _store_partial(partials, 2, tl.sum(squares, 0) - count * offset * offset, channel, CHANNELS)


@_kernel
def merge_statistics_kernel(
    partials, mean, variance, running_mean, running_variance, batches,
    parts, count, momentum,
    CHANNELS: tl.constexpr, MAX_PARTS: tl.constexpr, MERGE_C: tl.constexpr,
):
    channel = _own_channels(MERGE_C)
    counts = _load_partials(partials, 0, parts, channel, CHANNELS, MAX_PARTS)
    pivot = _per_channel(partials + CHANNELS, channel, 0.0, CHANNELS)
    offsets = _load_partials(partials, 1, parts, channel, CHANNELS, MAX_PARTS) - pivot[None, :]
    offset = tl.sum(counts * offsets, 0) / count
    between = offsets - offset[None, :]
    within = _load_partials(partials, 2, parts, channel, CHANNELS, MAX_PARTS)
    squares = tl.sum(within + counts * between * between, 0)
    squares = tl.where(squares < 0, 0.0, squares)

    tl.store(mean + channel, pivot + offset, channel < CHANNELS)
    tl.store(variance + channel, squares / count, channel < CHANNELS)
    _blend(running_mean, pivot + offset, momentum, channel, CHANNELS)
    _blend(running_variance, squares / (count - 1), momentum, channel, CHANNELS)
    if batches is not None:
        tl.store(batches, tl.load(batches, tl.program_id(0) == 0, other=0) + 1, tl.program_id(0) == 0)


@_kernel
def apply_kernel(
    x, residual, out, weight, bias, mean, variance,
    x_step, other_step, out_step, pixels, tiles, tiles_per_image, share, epsilon, negative_slope,
    CHANNELS: tl.constexpr, CHANNELS_LAST: tl.constexpr, ALIGN: tl.constexpr, ACT: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
):
    channel = _own_channels(BLOCK_C)
    centre, scale, shift = _affine(weight, bias, mean, variance, epsilon, channel, CHANNELS)
    end = tiles - tl.program_id(1) * share
    for tile in range(tl.maximum(end - share, 0), end):
        image, pixel = _locate(tl.cast(tile, tl.int32), tiles_per_image, BLOCK_P, CHANNELS_LAST)
        mask = tile_mask(pixels, pixel, channel, CHANNELS, CHANNELS_LAST, ALIGN)
        pointers = tile_pointers(x, x_step, pixels, image, pixel, channel, CHANNELS_LAST, ALIGN)
        y = activate((tl.load(pointers, mask).to(tl.float32) - centre) * scale + shift, negative_slope, ACT)
        if residual is not None:
            added = tile_pointers(residual, other_step, pixels, image, pixel, channel, CHANNELS_LAST, ALIGN)
            y += tl.load(added, mask).to(tl.float32)
        tl.store(tile_pointers(out, out_step, pixels, image, pixel, channel, CHANNELS_LAST, ALIGN), y, mask)


@_kernel
def reduce_kernel(
    x, grad_out, partials, weight, bias, mean, variance,
    x_step, other_step, pixels, tiles, tiles_per_image, epsilon, negative_slope,
    CHANNELS: tl.constexpr, CHANNELS_LAST: tl.constexpr, ALIGN: tl.constexpr, ACT: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
):
    """With g the gradient at z, the sums of g and of g * (x - mean) over a program's tiles."""
    channel = _own_channels(BLOCK_C)
    centre, scale, shift = _affine(weight, bias, mean, variance, epsilon, channel, CHANNELS)
    sums = tl.zeros([BLOCK_P, BLOCK_C], tl.float32)
    products = tl.zeros([BLOCK_P, BLOCK_C], tl.float32)
    for tile in tl.range(tl.program_id(1), tiles, tl.num_programs(1), num_stages=3):
        image, pixel = _locate(tl.cast(tile, tl.int32), tiles_per_image, BLOCK_P, CHANNELS_LAST)
        mask = tile_mask(pixels, pixel, channel, CHANNELS, CHANNELS_LAST, ALIGN)
        pointers = tile_pointers(x, x_step, pixels, image, pixel, channel, CHANNELS_LAST, ALIGN)
        centred = tl.load(pointers, mask, other=0.0).to(tl.float32) - centre
        incoming = tile_pointers(grad_out, other_step, pixels, image, pixel, channel, CHANNELS_LAST, ALIGN)
        g = tl.load(incoming, mask, other=0.0).to(tl.float32)
        g = activate_backward(centred * scale + shift, g, negative_slope, ACT)
        sums += g
        products += g * centred
    _store_partial(partials, 0, tl.sum(sums, 0), channel, CHANNELS)
    _store_partial(partials, 1, tl.sum(products, 0), channel, CHANNELS)


@_kernel
def merge_sums_kernel(
    partials, variance, grad_weight, grad_bias,
    parts, epsilon,
    CHANNELS: tl.constexpr, MAX_PARTS: tl.constexpr, MERGE_C: tl.constexpr,
):
    channel = _own_channels(MERGE_C)
    sums = tl.sum(_load_partials(partials, 0, parts, channel, CHANNELS, MAX_PARTS), 0)
    products = tl.sum(_load_partials(partials, 1, parts, channel, CHANNELS, MAX_PARTS), 0)
    tl.store(grad_bias + channel, sums, channel < CHANNELS)
    products *= _inverse_deviation(variance, epsilon, channel, CHANNELS)
    tl.store(grad_weight + channel, products, channel < CHANNELS)


@_kernel
def gradient_kernel(
    x, grad_out, grad_x, weight, bias, mean, variance, grad_weight, grad_bias,
    x_step, other_step, out_step, pixels, tiles, tiles_per_image, share, epsilon, negative_slope, count,
    CHANNELS: tl.constexpr, CHANNELS_LAST: tl.constexpr, ALIGN: tl.constexpr, ACT: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
):
    """grad_x = scale * (g - mean(g) - x^ mean(g x^)). Constant statistics come without the two sums."""
    channel = _own_channels(BLOCK_C)
    centre, scale, shift = _affine(weight, bias, mean, variance, epsilon, channel, CHANNELS)
    if grad_bias is not None:
        offset = (_per_channel(grad_bias, channel, 0.0, CHANNELS) / count)[None, :]
        slope = _per_channel(grad_weight, channel, 0.0, CHANNELS) / count
        slope = (slope * _inverse_deviation(variance, epsilon, channel, CHANNELS))[None, :]
    end = tiles - tl.program_id(1) * share
    for tile in range(tl.maximum(end - share, 0), end):
        image, pixel = _locate(tl.cast(tile, tl.int32), tiles_per_image, BLOCK_P, CHANNELS_LAST)
        mask = tile_mask(pixels, pixel, channel, CHANNELS, CHANNELS_LAST, ALIGN)
        pointers = tile_pointers(x, x_step, pixels, image, pixel, channel, CHANNELS_LAST, ALIGN)
        centred = tl.load(pointers, mask).to(tl.float32) - centre
        incoming = tile_pointers(grad_out, other_step, pixels, image, pixel, channel, CHANNELS_LAST, ALIGN)
        g = tl.load(incoming, mask).to(tl.float32)
        g = activate_backward(centred * scale + shift, g, negative_slope, ACT)
        if grad_bias is not None:
            g -= offset + centred * slope
        outgoing = tile_pointers(grad_x, out_step, pixels, image, pixel, channel, CHANNELS_LAST, ALIGN)
        tl.store(outgoing, g * scale, mask)
# fmt: on
