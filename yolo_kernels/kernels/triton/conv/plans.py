"""Plans the launches of a convolution, once per shape."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ... import devices
from ...convolver import POINTWISE
from .. import batch_norm_act
from ..batch_norm_act import Merge
from ..feature_map import ceil_div
from ..launch import PLANS, Launch
from . import tiling
from .backward import input_gradient_kernel, weight_gradient_kernel
from .call import Call, Layout, Settings, dense, norms_of, parts_of, ranges
from .forward import convolve_kernel, join_kernel
from .tiling import Strategy, Tile

_RUN = 16  # divides the stem's output width, since 32 divides an image's
_GRID_HEIGHT = 65535  # CUDA's limit
_JOIN_ELEMENTS = 2048
_JOIN_PROGRAMS = 32
_FEWEST_TILES = 4  # per program of a weight gradient, which repay writing and merging its partial result


def _scalars(call: Call) -> dict[str, Any]:
    """What all the kernels take."""
    (_, height, width), (images, _, out_height, out_width) = call.input_size(), call.output_shape()
    window, spans = call.window(), call.spans([layout for _, layout, _, _ in call.operands])
    return {
        "pixels": images * out_height * out_width,
        "height": height,
        "width": width,
        "out_height": out_height,
        "out_width": out_width,
        "WINDOW": window,
        "OPERANDS": spans,
        "NORMS": call.norms(),
        "PRECISION": call.precision,
    }


def _paired(scalars: dict[str, Any]) -> dict[str, Any]:
    """Reads two neighbouring pixels as one where that is the same convolution, as in the stem.

    Three half-precision channels are loaded one by one. Six go in pairs, and can be fetched ahead.
    """
    window, spans = scalars["WINDOW"], scalars["OPERANDS"]
    halved = window.width, window.stride_across, window.padding_across, scalars["width"]
    is_dense = len(spans) == 1 and spans[0].step == window.inputs and scalars["NORMS"] is None
    is_even = not any(size % 2 for size in halved) and scalars["out_width"] % _RUN == 0
    if not (window.inputs % 2 and is_dense and is_even):
        return scalars
    kernel, stride, padding, width = (size // 2 for size in halved)
    window = replace(
        window, inputs=2 * window.inputs, width=kernel, stride_across=stride, padding_across=padding, run=_RUN
    )
    return dict(scalars, WINDOW=window, OPERANDS=parts_of([dense(0, window.inputs)]), width=width)


def _programs(call: Call, tile: Tile, blocks: int, items: int) -> int:
    """Per block of channels: as many as run at once, or fewer if they then finish as soon."""
    at_once = max(1, tile.programs * devices.multiprocessors(call.device) // blocks)
    return ceil_div(items, ceil_div(items, min(at_once, batch_norm_act.MAX_PARTS)))


def _launch(kernel: Any, grid: tuple[int, ...], tile: Tile, scalars: dict[str, Any]) -> Launch:
    blocks = {"BLOCK_P": tile.pixels, "BLOCK_C": tile.channels, "BLOCK_K": tile.depth}
    scalars = dict(scalars, **blocks, STAGES=tile.stages, TRANSPOSED=tile.transposed)
    return Launch(kernel, grid, scalars, num_warps=tile.warps, maxnreg=tile.registers)


def _forward(call: Call, small: bool, **epilogue: Any) -> Launch:
    scalars = _paired(_scalars(call))
    scalars.update(dict.fromkeys(["OUT_NORMS", "RESIDUALS", "MEASURED"]), **epilogue)
    tile = tiling.forward(call.chip(), scalars["WINDOW"], call.is_activated(), small)
    if scalars["RESIDUALS"] and tile.pixels == tile.channels == 128:
        tile = tile._replace(warps=8)  # with four, it spills
    blocks, tiles = ceil_div(call.outputs, tile.channels), ceil_div(scalars["pixels"], tile.pixels)
    scalars["PERSISTENT"] = scalars["MEASURED"] is not None or tile.depth >= scalars["WINDOW"].columns
    if scalars["PERSISTENT"]:
        return _launch(convolve_kernel, (blocks, _programs(call, tile, blocks, tiles)), tile, scalars)
    layers = ceil_div(tiles, _GRID_HEIGHT)
    return _launch(convolve_kernel, (blocks, ceil_div(tiles, layers), layers), tile, scalars)


@functools.lru_cache(PLANS)
def join(call: Call) -> tuple[tuple[int, ...], Launch]:
    scalars = _scalars(call._replace(geometry=POINTWISE))
    (images, height, width), channels = call.input_size(), scalars["WINDOW"].inputs
    block = batch_norm_act.block_channels(channels, True)
    scalars.update(BLOCK_P=_JOIN_ELEMENTS // block, BLOCK_C=block)
    blocks, tiles = ceil_div(channels, block), ceil_div(scalars["pixels"], scalars["BLOCK_P"])
    programs = min(tiles, ceil_div(_JOIN_PROGRAMS * devices.multiprocessors(call.device), blocks))
    return (images, channels, height, width), Launch(join_kernel, (blocks, programs), scalars, num_warps=4)


@functools.lru_cache(PLANS)
def inference(
    call: Call, small: bool, results: tuple[tuple[int, Layout, Settings, Layout | None], ...]
) -> Launch:
    """Each result is its channels, layout, norm's settings and residual's layout."""
    widths, layouts, settings, residuals = zip(*results, strict=True)
    outs, added = call.share_spans(widths, layouts), call.share_spans(widths, residuals)
    return _forward(call, small, OUTS=outs, OUT_NORMS=norms_of(widths, settings), RESIDUALS=added)


@functools.lru_cache(PLANS)
def training(
    call: Call, small: bool, shares: tuple[tuple[int, float | None], ...]
) -> tuple[tuple[int, ...], Launch, dict[int, Merge]]:
    """Each share is its channels and, if it is measured, its momentum."""
    widths, momenta = zip(*shares, strict=True)
    measured = {part: dense(*own) for part, own in enumerate(ranges(widths)) if momenta[part] is not None}
    launch = _forward(
        call, small, OUTS=parts_of([dense(0, call.outputs)]), MEASURED=parts_of(measured.values())
    )
    shape, programs = call.output_shape(), launch.grid[1]
    count = shape[0] * shape[2] * shape[3]
    merges = {
        part: batch_norm_act.statistics_merge(widths[part], programs, count, momenta[part])
        for part in measured
    }
    return shape, launch, merges


Request = tuple[Layout | None, bool]  # the addend's layout, and whether the sums are wanted


class Delivery(NamedTuple):
    """Which operands a launch gives gradients to."""

    parts: list[int]
    merges: dict[int, Merge]


def _delivery_scalars(call: Call, requests: Sequence[Request | None]) -> dict[str, Any]:
    rows = list(zip(requests, call.operands, strict=True))
    channels = ranges([shape[1] for shape, *_ in call.operands])
    gradients = [
        dense(*own, scale) for own, (request, (*_, scale)) in zip(channels, rows, strict=True) if request
    ]
    return {
        "GRADIENTS": parts_of(gradients),
        "ADDENDS": call.spans([request and request[0] for request in requests]),
        "SUMMED": call.spans([operand[1] if request and request[1] else None for request, operand in rows]),
    }


def _delivery(call: Call, requests: Sequence[Request | None], programs: int) -> Delivery:
    merges = {
        part: batch_norm_act.sums_merge(shape[1], programs, settings[0])
        for part, (request, (shape, _, settings, _)) in enumerate(zip(requests, call.operands, strict=True))
        if request and request[1] and settings
    }
    return Delivery([part for part, request in enumerate(requests) if request], merges)


@functools.lru_cache(PLANS)
def input_gradients(
    call: Call, small: bool, requests: tuple[Request | None, ...]
) -> list[tuple[Launch, Delivery]]:
    """One launch for the operands of each scale."""
    scales = [
        scale if request else None for request, (*_, scale) in zip(requests, call.operands, strict=True)
    ]
    plans = []
    for scale in dict.fromkeys(filter(None, scales)):
        own = [request if other == scale else None for request, other in zip(requests, scales, strict=True)]
        scalars = _scalars(call) | _delivery_scalars(call, own)
        window = replace(scalars["WINDOW"], is_pointwise=scale == 1 and call.geometry[:3] == POINTWISE[:3])
        (images, height, width), (down, across) = call.input_size(), call.geometry.stride
        height, width = height // scale, width // scale
        pixels = images * ceil_div(height, down) * ceil_div(width, across)
        scalars.update(WINDOW=window, pixels=pixels, height=height, width=width)
        if scalars["SUMMED"] is None:
            scalars["NORMS"] = None
        channels = scalars["GRADIENTS"][-1].stop - scalars["GRADIENTS"][0].start
        is_busy = len(requests) > 1 or (down * across > 1 and scalars["ADDENDS"] is not None)
        tile = tiling.input_gradient(call.chip(), window, channels, is_busy, small)
        blocks, items = ceil_div(channels, tile.channels), ceil_div(pixels, tile.pixels) * down * across
        programs = _programs(call, tile, blocks, items)
        if down * across > 1 and programs < items:
            programs -= 1 - programs % 2  # each then takes the classes in turn, heavy and light
        launch = _launch(input_gradient_kernel, (blocks, programs), tile, scalars)
        plans.append((launch, _delivery(call, own, programs)))
    return plans


@functools.lru_cache(PLANS)
def weight_gradient(
    call: Call,
    shares: tuple[tuple[int, Layout, Layout, Settings, int], ...] | None,
    requests: tuple[Request | None, ...] | None,
) -> tuple[tuple[int, ...], Launch, Delivery]:
    """With `shares`, it works dy out. Each is its channels, two maps' layouts, norm's settings and count."""
    dy = "kept" if requests else "written" if shares else "separate"
    requests = requests or (None,) * len(call.operands)
    scalars = _paired(_scalars(call)) | _delivery_scalars(call, requests)
    scalars.update(CONVOLVED=None, INCOMING=None, OUT_NORMS=None, inverse_counts=None)
    if shares:
        widths, convolved, incoming, settings, counts = zip(*shares, strict=True)
        scalars.update(
            CONVOLVED=call.share_spans(widths, convolved),
            INCOMING=call.share_spans(widths, incoming),
            OUT_NORMS=norms_of(widths, settings),
            inverse_counts=tuple(1 / max(1, count) for count in counts),
        )
    window = call.window()
    tile = tiling.weight_gradient(call.chip(), scalars["WINDOW"], dy)
    blocks = ceil_div(window.outputs, tile.channels) * ceil_div(window.columns, tile.depth)
    programs = _programs(call, tile, blocks, ceil_div(scalars["pixels"], _FEWEST_TILES * tile.pixels))
    launch = _launch(weight_gradient_kernel, (blocks, programs), tile, scalars)
    shape = programs, window.outputs, window.height, window.width, window.inputs
    return shape, launch, _delivery(call, requests, programs)


@functools.lru_cache(PLANS)
def forward_strategies(call: Call) -> list[Strategy]:
    return tiling.forward_strategies(call.chip(), call.window(), call.is_activated())


@functools.lru_cache(PLANS)
def backward_strategies(call: Call, is_joined: bool, needs_input: bool, needs_weight: bool) -> list[Strategy]:
    is_activated = call.is_activated() and not is_joined
    return tiling.backward_strategies(call.chip(), call.window(), is_activated, needs_input, needs_weight)
