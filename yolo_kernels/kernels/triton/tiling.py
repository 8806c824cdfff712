"""How a convolution is cut into tiles, and which of its neighbours' steps run inside it.

Nothing here depends on the batch or the image, so neither causes a compilation. The rules come from an H100's
rates: per half-precision element that it moves, a multiprocessor can issue about 20 instructions, of which
2.5 may be exponentials or reciprocals. SiLU takes ten and two, so it is free about twice per element.
"""

from typing import NamedTuple

from .feature_map import ceil_div
from .implicit_gemm import Window

FREE_REPEATS = 2.25  # a 3x3 window at stride 2
_WIDEST = 128


class Strategy(NamedTuple):
    """One way to run a call."""

    joins: bool = False
    """Write the activated operands out first, rather than activate them in each tile that reads them."""
    small: bool = False
    """Smaller tiles, which fill the GPU with fewer pixels."""
    dy: str = "separate"
    """Where the gradient at the bare output is worked out: in a "separate" pass, or in the weight gradient's
    kernel. From there it is "written" for the input gradient's, or "kept" on the chip for both."""


class Chip(NamedTuple):
    """What a tile must suit."""

    element_size: int
    precision: str
    shared_memory: int
    has_warp_groups: bool
    """Hopper's tensor cores, which read their factors from shared memory and so leave registers free."""


class Tile(NamedTuple):
    pixels: int
    channels: int
    depth: int
    transposed: bool
    warps: int
    stages: int
    programs: int
    """Per multiprocessor."""


def _block(size: int, widest: int) -> int:
    """One block that covers `size`, or else the widest that leaves at most a quarter of its lanes idle."""
    if size <= widest:
        return max(16, 1 << (size - 1).bit_length())
    return widest if 4 * size >= 3 * ceil_div(size, widest) * widest else max(16, widest // 2)


def _widest(chip: Chip) -> int:
    return _WIDEST if chip.element_size == 2 and chip.has_warp_groups else _WIDEST // 2


def _tile(
    chip: Chip,
    shape: tuple[int, int, int],
    transposed: bool,
    warps: int,
    programs: int,
    loaded: int,
    held: int,
) -> Tile:
    """With as many stages of `loaded` elements as fit beside `held`. Three matter more than a program."""
    while True:
        stages = (chip.shared_memory // programs // chip.element_size - held) // loaded
        if stages >= 3 or programs == 1:
            return Tile(*shape, transposed, warps, max(2, min(4, stages)), programs)
        programs -= 1


def _product(chip: Chip, shape: tuple[int, int, int], is_activated: bool, is_resident: bool) -> Tile:
    """Of [pixels, depth] by [depth, channels]. Fewer programs leave each of them more registers."""
    pixels, channels, depth = shape
    in_registers = pixels * (channels + depth * is_activated)
    programs = 2 if in_registers >= 12288 else 3 if in_registers > 4096 or channels < 64 else 4
    loaded, held = (
        (pixels * depth, (depth + pixels) * channels) if is_resident else ((pixels + channels) * depth, 0)
    )
    return _tile(chip, shape, channels >= 64, 4, programs, loaded, held)


def _shape(chip: Chip, channels: int, small: bool) -> tuple[int, int]:
    return 64 if small or chip.element_size == 4 else 128, _block(channels, 64 if small else _widest(chip))


def forward(chip: Chip, window: Window, is_activated: bool, small: bool) -> Tile:
    pixels, channels = _shape(chip, window.outputs, small)
    deepest = 128 // chip.element_size if window.inputs % 8 == 0 else 32
    if (window.is_pointwise or window.run > 1) and window.columns <= _widest(chip):
        deepest = _widest(chip)
    depth = _block(window.columns, deepest)
    is_resident = depth >= window.columns
    if (is_resident or is_activated) and max(channels, depth) > 32:
        pixels = 64
    return _product(chip, (pixels, channels, depth), is_activated, is_resident)


def input_gradient(chip: Chip, window: Window, channels: int, small: bool) -> Tile:
    depth = _block(window.outputs, 128 // chip.element_size if window.outputs % 8 == 0 else 16)
    return _product(chip, (*_shape(chip, channels, small), depth), False, False)


def weight_gradient(chip: Chip, window: Window, dy: str) -> Tile:
    outputs, columns = _block(window.outputs, _widest(chip)), _block(window.columns, _widest(chip))
    pixels = 128 // chip.element_size
    warps, programs = (8, 1) if outputs * columns >= 8192 and min(outputs, columns) >= 64 else (4, 2)
    loaded = pixels * (outputs * (1 if dy == "separate" else 2) + columns * (2 if dy == "kept" else 1))
    held = (outputs - pixels) * columns - pixels * outputs if dy == "kept" else 0
    transposed = columns >= 64 and (dy != "separate" or outputs < 64)
    return _tile(chip, (pixels, outputs, columns), transposed, warps, programs, loaded, held)


def _repeats(window: Window, tile: Tile) -> float:
    """How often each input element is read, and would be activated."""
    overlap = window.height * window.width / (window.stride_down * window.stride_across)
    return overlap * ceil_div(window.outputs, tile.channels)


def forward_strategies(chip: Chip, window: Window, is_activated: bool) -> list[Strategy]:
    """Those worth measuring, the likeliest first."""
    repeats = _repeats(window, forward(chip, window, True, False)) if is_activated else 0
    joins = repeats > FREE_REPEATS
    return [Strategy(joins), Strategy(joins, small=True)] + [Strategy(not joins)] * (1 < repeats <= 9)


def backward_strategies(
    chip: Chip, window: Window, is_activated: bool, needs_input: bool, needs_weight: bool
) -> list[Strategy]:
    if not needs_weight:
        return [Strategy(), Strategy(small=True)]
    tile = weight_gradient(chip, window, "written")
    repeats = _repeats(window, tile) if is_activated else 0
    joins, plainest = repeats > FREE_REPEATS, Strategy(joins=repeats > 1)
    if ceil_div(window.columns, tile.depth) > FREE_REPEATS:
        return list(dict.fromkeys([Strategy(joins), Strategy(joins, small=needs_input), plainest]))
    can_keep = needs_input and window.is_pointwise and window.outputs <= tile.channels
    return [Strategy(dy="kept")] * can_keep + [Strategy(joins, dy="written"), plainest]
