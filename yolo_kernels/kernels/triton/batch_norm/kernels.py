"""BatchNorm, activation and residual. Each direction has three kernels:

    forward:   statistics_kernel -> merge_statistics_kernel -> apply_kernel
    backward:  reduce_kernel     -> merge_sums_kernel       -> gradient_kernel

The first is a reduction, in which each program leaves one row of *partials*, laid out as [program, field,
channel]. The second adds the rows up in a fixed order, so no float atomics are needed. The convolutions leave
partials in the same layout, and use the same merges. The third is an elementwise *sweep*.

A program owns one block of channels (grid axis 0) and some of the pixel tiles (axis 1). Reductions take every
n-th tile, so together they move through the map front to back. Sweeps then go back to front, and start on
what is still in the L2 cache.

These kernels must compile with Triton 3.2, which cannot pass a tuple to a function.
"""

import triton
import triton.language as tl

from ..activation import activate, activate_backward
from ..feature_map import aligned, tile_mask, tile_pointers
from ..normalization import only_shift_if

# One compiled kernel serves every size. ALIGN says what divides those that decide the width of an access.
_SIZES = "x_step other_step out_step pixels tiles tiles_per_image tiles_each channels rows row_width first"
_kernel = triton.jit(do_not_specialize=[*_SIZES.split(), "is_folded", "has_residual"])


@triton.jit
def _own_channels(BLOCK_C: tl.constexpr):
    return tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)


@triton.jit
def _locate(tile, tiles_per_image, BLOCK_P: tl.constexpr, CHANNELS_LAST: tl.constexpr):
    """A tile's image and pixels. In channels-last, the batch counts as one long image."""
    image = tile * 0 if CHANNELS_LAST else tile // tiles_per_image
    return image, (tile - image * tiles_per_image).to(tl.int64) * BLOCK_P + tl.arange(0, BLOCK_P)


@triton.jit
def _per_channel(values, channel, default, channels):
    if values is None:
        result = tl.full(channel.shape, default, tl.float32)
    else:
        result = tl.load(values + channel, channel < channels, other=default).to(tl.float32)
    return result


@triton.jit
def _inverse_deviation(variance, epsilon, channel, channels):
    result = _per_channel(variance, channel, 1.0, channels)
    if variance is not None:
        result = 1 / tl.sqrt(result + epsilon)
    return result


@triton.jit
def _affine(weight, bias, mean, variance, epsilon, channel, channels):
    """z = (x - centre) * scale + shift. Folding the centre into the shift would cancel when it is large."""
    scale = _per_channel(weight, channel, 1.0, channels) * _inverse_deviation(
        variance, epsilon, channel, channels
    )
    centre, shift = _per_channel(mean, channel, 0.0, channels), _per_channel(bias, channel, 0.0, channels)
    return centre[None, :], scale[None, :], shift[None, :]


@triton.jit
def _store_partial(partials, field, values, channel, channels):
    tl.store(partials + (tl.program_id(1) * 3 + field) * channels + channel, values, channel < channels)


@triton.jit
def _load_partials(partials, field, rows, row_width, channel, channels, MAX_ROWS: tl.constexpr):
    row, channel = tl.arange(0, MAX_ROWS)[:, None], channel[None, :]
    pointers = partials + (row * 3 + field) * row_width + channel
    return tl.load(pointers, (row < rows) & (channel < channels), other=0.0)


@triton.jit
def _blend(running, value, momentum, channel, channels):
    """Moves a running statistic towards `value`."""
    if running is not None:
        old = _per_channel(running, channel, 0.0, channels)
        tl.debug_barrier()  # several threads hold each channel, and all must read before one writes
        tl.store(running + channel, (1 - momentum) * old + momentum * value, channel < channels)


# fmt: off
@_kernel
def statistics_kernel(
    x, partials,
    x_step, pixels, tiles, tiles_per_image,
    channels, CHANNELS_LAST: tl.constexpr, ALIGN: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
):
    """The count, mean and squared deviations of a program's tiles, summed about its first tile's mean."""
    channel = _own_channels(BLOCK_C)
    image, pixel = _locate(tl.program_id(1), tiles_per_image, BLOCK_P, CHANNELS_LAST)
    mask = tile_mask(pixels, pixel, channel, channels, CHANNELS_LAST, ALIGN)
    pointers = tile_pointers(x, x_step, pixels, image, pixel, channel, CHANNELS_LAST, ALIGN)
    first_tile = tl.load(pointers, mask, other=0.0).to(tl.float32)
    pivot = tl.sum(first_tile, 0) / tl.sum((pixel < pixels).to(tl.float32), 0)

    counts = tl.zeros([BLOCK_P], tl.int32)
    sums = tl.zeros([BLOCK_P, BLOCK_C], tl.float32)
    squares = tl.zeros([BLOCK_P, BLOCK_C], tl.float32)
    for tile in tl.range(tl.program_id(1), tiles, tl.num_programs(1), num_stages=3):
        image, pixel = _locate(tl.cast(tile, tl.int32), tiles_per_image, BLOCK_P, CHANNELS_LAST)
        mask = tile_mask(pixels, pixel, channel, channels, CHANNELS_LAST, ALIGN)
        pointers = tile_pointers(x, x_step, pixels, image, pixel, channel, CHANNELS_LAST, ALIGN)
        difference = tl.where(mask, tl.load(pointers, mask, other=0.0).to(tl.float32) - pivot[None, :], 0.0)
        counts += (pixel < pixels).to(tl.int32)
        sums += difference
        squares += difference * difference

    count = tl.zeros([BLOCK_C], tl.float32) + tl.sum(counts, 0).to(tl.float32)
    offset = tl.sum(sums, 0) / count
    _store_partial(partials, 0, count, channel, channels)
    _store_partial(partials, 1, pivot + offset, channel, channels)
    _store_partial(partials, 2, tl.sum(squares, 0) - count * offset * offset, channel, channels)


@_kernel
def merge_statistics_kernel(
    partials, mean, variance, running_mean, running_variance, batches,
    rows, row_width, first, channels, count, momentum,
    ALIGN: tl.constexpr, MAX_ROWS: tl.constexpr, MERGE_C: tl.constexpr,
):
    """Combines the counts, means and squared deviations of `channels` columns, from `first` on."""
    channel, partials = _own_channels(MERGE_C), partials + aligned(first, ALIGN)
    row_width, channels = aligned(row_width, ALIGN), aligned(channels, ALIGN)
    counts = _load_partials(partials, 0, rows, row_width, channel, channels, MAX_ROWS)
    pivot = _per_channel(partials + row_width, channel, 0.0, channels)
    offsets = _load_partials(partials, 1, rows, row_width, channel, channels, MAX_ROWS) - pivot[None, :]
    offset = tl.sum(counts * offsets, 0) / count
    between = offsets - offset[None, :]
    within = _load_partials(partials, 2, rows, row_width, channel, channels, MAX_ROWS)
    squares = tl.sum(within + counts * between * between, 0)
    squares = tl.where(squares < 0, 0.0, squares)

    tl.store(mean + channel, pivot + offset, channel < channels)
    tl.store(variance + channel, squares / count, channel < channels)
    _blend(running_mean, pivot + offset, momentum, channel, channels)
    _blend(running_variance, squares / (count - 1), momentum, channel, channels)
    if batches is not None:
        tl.store(batches, tl.load(batches, tl.program_id(0) == 0, other=0) + 1, tl.program_id(0) == 0)


@triton.jit
def _apply(
    x, residual, out, centre, scale, shift, channel,
    x_step, other_step, out_step, pixels, tiles, tiles_per_image, tiles_each, negative_slope,
    channels, CHANNELS_LAST: tl.constexpr, ALIGN: tl.constexpr, ACT: tl.constexpr, BLOCK_P: tl.constexpr,
):
    end = tiles - tl.program_id(1) * tiles_each
    for tile in range(tl.maximum(end - tiles_each, 0), end):
        image, pixel = _locate(tl.cast(tile, tl.int32), tiles_per_image, BLOCK_P, CHANNELS_LAST)
        mask = tile_mask(pixels, pixel, channel, channels, CHANNELS_LAST, ALIGN)
        pointers = tile_pointers(x, x_step, pixels, image, pixel, channel, CHANNELS_LAST, ALIGN)
        y = activate((tl.load(pointers, mask).to(tl.float32) - centre) * scale + shift, negative_slope, ACT)
        if residual is not None:
            added = tile_pointers(residual, other_step, pixels, image, pixel, channel, CHANNELS_LAST, ALIGN)
            y += tl.load(added, mask).to(tl.float32)
        tl.store(tile_pointers(out, out_step, pixels, image, pixel, channel, CHANNELS_LAST, ALIGN), y, mask)


@_kernel
def apply_kernel(
    x, residual, out, weight, bias, mean, variance,
    x_step, other_step, out_step, pixels, tiles, tiles_per_image, tiles_each, epsilon, negative_slope,
    channels, is_folded, has_residual, CHANNELS_LAST: tl.constexpr, ALIGN: tl.constexpr, ACT: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
):
    """out = activation(z) + residual. One kernel holds both loops, with and without a residual."""
    channel = _own_channels(BLOCK_C)
    centre, scale, shift = _affine(weight, bias, mean, variance, epsilon, channel, channels)
    centre, scale, shift = only_shift_if(is_folded, centre, scale, shift)
    for adds in tl.static_range(2):
        if has_residual == adds:
            _apply(
                x, residual if adds else None, out, centre, scale, shift, channel,
                x_step, other_step, out_step, pixels, tiles, tiles_per_image, tiles_each, negative_slope,
                channels, CHANNELS_LAST, ALIGN, ACT, BLOCK_P,
            )


@_kernel
def reduce_kernel(
    x, grad_out, partials, weight, bias, mean, variance,
    x_step, other_step, pixels, tiles, tiles_per_image, epsilon, negative_slope,
    channels, CHANNELS_LAST: tl.constexpr, ALIGN: tl.constexpr, ACT: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
):
    """With g the gradient at z, the sums of g and of g * (x - mean) over a program's tiles."""
    channel = _own_channels(BLOCK_C)
    centre, scale, shift = _affine(weight, bias, mean, variance, epsilon, channel, channels)
    sums = tl.zeros([BLOCK_P, BLOCK_C], tl.float32)
    products = tl.zeros([BLOCK_P, BLOCK_C], tl.float32)
    for tile in tl.range(tl.program_id(1), tiles, tl.num_programs(1), num_stages=3):
        image, pixel = _locate(tl.cast(tile, tl.int32), tiles_per_image, BLOCK_P, CHANNELS_LAST)
        mask = tile_mask(pixels, pixel, channel, channels, CHANNELS_LAST, ALIGN)
        pointers = tile_pointers(x, x_step, pixels, image, pixel, channel, CHANNELS_LAST, ALIGN)
        centred = tl.load(pointers, mask, other=0.0).to(tl.float32) - centre
        incoming = tile_pointers(grad_out, other_step, pixels, image, pixel, channel, CHANNELS_LAST, ALIGN)
        g = tl.load(incoming, mask, other=0.0).to(tl.float32)
        g = activate_backward(centred * scale + shift, g, negative_slope, ACT)
        sums += g
        products += g * centred
    _store_partial(partials, 0, tl.sum(sums, 0), channel, channels)
    _store_partial(partials, 1, tl.sum(products, 0), channel, channels)


@_kernel
def merge_sums_kernel(
    partials, variance, grad_weight, grad_bias,
    rows, row_width, first, channels, epsilon,
    ALIGN: tl.constexpr, MAX_ROWS: tl.constexpr, MERGE_C: tl.constexpr,
):
    """Adds up the two backward sums of `channels` columns, from `first` on."""
    channel, partials = _own_channels(MERGE_C), partials + aligned(first, ALIGN)
    row_width, channels = aligned(row_width, ALIGN), aligned(channels, ALIGN)
    sums = tl.sum(_load_partials(partials, 0, rows, row_width, channel, channels, MAX_ROWS), 0)
    products = tl.sum(_load_partials(partials, 1, rows, row_width, channel, channels, MAX_ROWS), 0)
    tl.store(grad_bias + channel, sums, channel < channels)
    products *= _inverse_deviation(variance, epsilon, channel, channels)
    tl.store(grad_weight + channel, products, channel < channels)


@_kernel
def gradient_kernel(
    x, grad_out, grad_x, weight, bias, mean, variance, grad_weight, grad_bias,
    x_step, other_step, out_step, pixels, tiles, tiles_per_image, tiles_each, epsilon, negative_slope, count,
    channels, CHANNELS_LAST: tl.constexpr, ALIGN: tl.constexpr, ACT: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
):
    """grad_x = scale * (g - mean(g) - n * mean(g * n)), where n is x standardised.

    In evaluation the statistics are constants, so the two means drop out, and their sums are None.
    """
    channel = _own_channels(BLOCK_C)
    centre, scale, shift = _affine(weight, bias, mean, variance, epsilon, channel, channels)
    if grad_bias is not None:
        offset = (_per_channel(grad_bias, channel, 0.0, channels) / count)[None, :]
        slope = _per_channel(grad_weight, channel, 0.0, channels) / count
        slope = (slope * _inverse_deviation(variance, epsilon, channel, channels))[None, :]
    end = tiles - tl.program_id(1) * tiles_each
    for tile in range(tl.maximum(end - tiles_each, 0), end):
        image, pixel = _locate(tl.cast(tile, tl.int32), tiles_per_image, BLOCK_P, CHANNELS_LAST)
        mask = tile_mask(pixels, pixel, channel, channels, CHANNELS_LAST, ALIGN)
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
