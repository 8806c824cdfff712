"""How a convolution is cut into tiles, and which of its neighbours' work is fused into it.

Nothing here depends on the batch or the image, so neither causes a compilation. The rules come from an H100's
rates. In the time that it takes to move one half-precision element, a multiprocessor can issue about 20
instructions, of which 2.5 may be exponentials or reciprocals. SiLU takes ten instructions, two of that kind.
So a kernel can activate each element about twice, and still be bound by memory.
"""

import math
from typing import NamedTuple

from ..feature_map import ceil_div
from .implicit_gemm import Window

FREE_REPEATS = 2.25  # activations per element that are fused: what a 3x3 window at stride 2 needs


class Strategy(NamedTuple):
    """One way to run a call."""

    joins: bool = False
    """Write the activated operands out first, rather than activate them in each tile that reads them."""
    small: bool = False
    """Smaller tiles, which fill the GPU with fewer pixels."""
    dy: str = "separate"
    """Where BatchNorm's backward pass computes dy: in a "separate" kernel, or in the wgrad kernel's prologue.
    From there, dy is either "written" out for the dgrad kernel, or "kept" on the chip for a fused dgrad."""


class Chip(NamedTuple):
    """What a tile must suit."""

    element_size: int
    precision: str
    shared_memory: int
    has_warp_groups: bool
    """Hopper's tensor cores, which read their factors from shared memory and so leave registers free."""

    @property
    def is_roomy(self) -> bool:
        """Whether there are registers to spare for large tiles."""
        return self.has_warp_groups and self.element_size == 2

    @property
    def widest(self) -> int:
        """The largest block of channels."""
        return 128 if self.is_roomy else 64

    @property
    def depth(self) -> int:
        """The usual length of one step along the GEMM's K axis."""
        return {"tf32": 32, "tf32x3": 16}.get(self.precision, 64)


class Tile(NamedTuple):
    pixels: int
    channels: int
    depth: int
    """A block of the columns."""
    transposed: bool
    warps: int
    programs: int
    """Per multiprocessor. They share its registers and its shared memory."""
    stages: int = 3
    awaits: bool = False
    """Each product is finished before the next step begins. See `_hazard_free`."""

    @property
    def registers(self) -> int:
        """Per thread. They are handed out in eights."""
        return min(255, 65536 // (32 * self.warps * self.programs) // 8 * 8)


def _block(size: int, widest: int) -> int:
    """One block that covers `size`, or else the widest that leaves at most a quarter of its lanes idle."""
    if size <= widest:
        return max(16, 1 << (size - 1).bit_length())
    return widest if 4 * size >= 3 * ceil_div(size, widest) * widest else max(16, widest // 2)


def _staged(chip: Chip, tile: Tile, loaded: int, held: int) -> Tile:
    """`tile` with as many pipeline stages of `loaded` elements as fit in shared memory beside `held` others.

    If that is fewer than three, fewer programs share the multiprocessor.
    """
    stages = (chip.shared_memory // tile.programs // chip.element_size - held) // loaded
    if chip.element_size == 2 and not chip.has_warp_groups:
        stages += 1  # the stage that is being multiplied is in registers
    if stages < 3 and tile.programs > 1:
        return _staged(chip, tile._replace(programs=tile.programs - 1), loaded, held)
    return tile._replace(stages=max(2, min(4, stages)))


def _product(chip: Chip, pixels: int, channels: int, depth: int, is_busy: bool, is_resident: bool) -> Tile:
    """The tile for a product of [pixels, depth] by [depth, channels].

    It is *busy* if a prologue or an epilogue needs registers too, and *resident* if the weights load once.
    """
    in_registers = pixels * (channels + depth * is_busy)
    if in_registers >= 12288 or (is_busy and not is_resident) or not chip.is_roomy:
        programs = 2
    else:
        programs = 4 if is_resident and in_registers <= 4096 and channels >= 64 else 3
    tile = Tile(pixels, channels, depth, channels >= 64, 4, programs)
    if is_resident:
        return _staged(chip, tile, pixels * depth, (depth + pixels) * channels)
    return _staged(chip, tile, (pixels + channels) * depth, 0)


def _hazard_free(chip: Chip, tile: Tile, computes_first_factor: bool) -> Tile:
    """Hopper's wgmma reads its first factor from registers if that was computed, rather than just loaded.

    If it is still running when the next step begins, ptxas may reuse those registers, and spoil the product
    (triton-lang/triton#9433). So such a kernel awaits each product. Rounding to TF32 counts as computing.
    """
    return tile._replace(awaits=chip.has_warp_groups and (computes_first_factor or chip.element_size == 4))


def forward(chip: Chip, window: Window, is_activated: bool, small: bool) -> Tile:
    """A narrow layer takes all its columns in one step, and keeps its weights resident.

    Whatever else needs registers is paid for with fewer pixels or less depth, so that nothing spills.
    """
    inputs, channels = window.inputs, _block(window.outputs, 64 if small else chip.widest)
    is_ragged = inputs % 8 > 0
    depth = _block(window.columns, min(32, chip.depth) if is_ragged else chip.depth)
    if chip.is_roomy and (window.is_pointwise or window.run > 1) and window.columns <= chip.widest:
        depth = _block(window.columns, chip.widest)
    is_resident = depth >= window.columns
    is_heavy = max(channels, depth) > 32 if is_resident else is_activated and channels > 64
    if chip.is_roomy and is_resident and is_activated and min(channels, depth) == 32:
        is_heavy = True  # three programs leave no room for 128 pixels beside the per-thread statistics
    pixels = 64 if small or is_ragged or is_heavy or chip.element_size == 4 else 128
    straddles_taps = window.columns > inputs and math.gcd(inputs, depth) < min(inputs, depth)
    is_busy = is_activated or (straddles_taps and pixels > 64)
    if is_busy and pixels > 64:
        depth = min(depth, 32)
    tile = _product(chip, pixels, channels, depth, is_busy, is_resident)
    return _hazard_free(chip, tile, is_activated and not (tile.transposed or is_resident))


def input_gradient(chip: Chip, window: Window, inputs: int, is_busy: bool, small: bool) -> Tile:
    channels = _block(inputs, 64 if small else chip.widest)
    depth = _block(window.outputs, 16 if window.outputs % 8 else chip.depth)
    if is_busy and window.stride_down * window.stride_across > 1 and not chip.has_warp_groups:
        depth = min(depth, 32)  # both factors pass through registers here, and 64 would spill
    is_mostly_epilogue = window.height == window.width == 1 and channels > 64
    pixels = 64 if small or is_mostly_epilogue or chip.element_size == 4 else 128
    return _hazard_free(chip, _product(chip, pixels, channels, depth, is_busy, False), False)


def weight_gradient(chip: Chip, window: Window, is_activated: bool, dy: str) -> Tile:
    outputs, columns = _block(window.outputs, chip.widest), _block(window.columns, chip.widest)
    pixels = 32 if dy == "kept" and not chip.is_roomy else chip.depth
    warps, programs = (8, 1) if outputs * columns >= 8192 else (4, 2)
    transposed = columns >= 64 and (dy != "separate" or outputs < 64)
    loaded = pixels * (outputs * (1 if dy == "separate" else 2) + columns * (2 if dy == "kept" else 1))
    held = 0
    if dy == "kept":  # the weights; on Hopper, a stage in registers makes up for some of them
        held = outputs * columns - pixels * (outputs + columns) * (1 if chip.is_roomy else -1)
    tile = _staged(chip, Tile(pixels, outputs, columns, transposed, warps, programs), loaded, held)
    return _hazard_free(chip, tile, is_activated if transposed else dy != "separate")


def _repeats(window: Window, tile: Tile) -> float:
    """How often each input element is read, and would be activated."""
    overlap = window.height * window.width / (window.stride_down * window.stride_across)
    return overlap * ceil_div(window.outputs, tile.channels)


def forward_strategies(chip: Chip, window: Window, is_activated: bool) -> list[Strategy]:
    """The strategies that are worth timing, the likeliest first."""
    repeats = _repeats(window, forward(chip, window, True, False)) if is_activated else 0
    joins = repeats > FREE_REPEATS
    large, small = (forward(chip, window, is_activated and not joins, small) for small in (False, True))
    others = [Strategy(joins, small=True)] * (small != large) + [Strategy(not joins)] * (1 < repeats <= 9)
    return [Strategy(joins), *others]


def backward_strategies(
    chip: Chip, window: Window, is_activated: bool, needs_input: bool, needs_weight: bool
) -> list[Strategy]:
    if not needs_weight:
        return [Strategy(), Strategy(small=True)]
    tile = weight_gradient(chip, window, is_activated, "written")
    repeats = _repeats(window, tile) if is_activated else 0
    joins, plainest = repeats > FREE_REPEATS, Strategy(joins=repeats > 1)
    if ceil_div(window.columns, tile.depth) > FREE_REPEATS:
        return list(dict.fromkeys([Strategy(joins), Strategy(joins, small=needs_input), plainest]))
    can_keep = (
        needs_input and window.is_pointwise and window.outputs <= tile.channels and chip.element_size == 2
    )
    return [Strategy(dy="kept")] * can_keep + [Strategy(joins, dy="written"), plainest]
