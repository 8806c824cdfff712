"""Two running sums per channel over all of a program's tiles: BatchNorm's statistics, or its backward sums.

Adding across threads takes shuffles, and across warps barriers too. A tile of fewer than 64 channels is
spread over the warps by pixel, and there that would cost a quarter of the kernel. So its sums are kept per
thread, in a *slot* for each of 64 pixels, and the slots are added up once, after the last tile. A wider tile
is accumulated transposed, with each channel in four threads of one warp, and has only one slot.
"""

import triton
import triton.language as tl


@triton.jit
def zeros(PIXELS: tl.constexpr, CHANNELS: tl.constexpr):
    """[slot, channel, 2], for tiles of this size."""
    return tl.zeros([1 if CHANNELS >= 64 else min(PIXELS, 64), CHANNELS, 2], tl.float32)


@triton.jit
def add(slots, first, second):
    """Adds two [pixel, channel] tiles. They are joined, so that neither waits in registers for the other."""
    pair = tl.join(first, second)
    if slots.shape[0] == 1:
        pair = tl.sum(pair, 0)[None, :, :]
    elif slots.shape[0] < pair.shape[0]:  # pixels that are 64 apart belong to the same thread
        pair = tl.sum(tl.reshape(pair, pair.shape[0] // 64, 64, pair.shape[1], 2), 0)
    return slots + pair


@triton.jit
def totals(slots):
    return tl.split(tl.sum(slots, 0))


@triton.jit
def store_partials(partials, fields, channel, channels):
    """Stores this program's row of partial results, in the layout that the BatchNorm merges read."""
    for field in tl.static_range(len(fields)):
        pointers = partials + (tl.program_id(1) * 3 + field) * channels + channel
        tl.store(pointers, fields[field], channel < channels)
