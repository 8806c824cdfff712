"""Plans the launches of a convolution, once per shape."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ... import devices
from ...convolver import POINTWISE
from ..batch_norm.launchers import MAX_ROWS, Partials, block_channels, statistics_merge, sums_merge
from ..feature_map import ceil_div
from ..launch import PLANS, Launch
from . import tiling
from .backward import input_gradient_kernel, weight_gradient_kernel
from .call import Call, Layout, PartSpec, Side
from .forward import convolve_kernel, join_kernel
from .implicit_gemm import Window
from .tiling import Strategy, Tile

_RUN = 16  # divides the stem's output width, since 32 divides an image's
_GRID_HEIGHT = 65535  # CUDA's limit
_JOIN_ELEMENTS = 2048
_JOIN_PROGRAMS = 32  # per multiprocessor
_FEWEST_TILES = 4  # per wgrad program, to repay writing and merging its partial result


class ResultSpec(NamedTuple):
    """An output group in inference."""

    part: PartSpec
    layout: Layout
    residual: Layout | None


class GroupSpec(NamedTuple):
    """An output group in training."""

    channels: int
    momentum: float | None
    """None if it takes no statistics."""


class OutputGradSpec(NamedTuple):
    """An output group in the backward pass."""

    part: PartSpec
    convolved: Layout
    incoming: Layout
    values_per_channel: int


class RequestSpec(NamedTuple):
    """A request for an operand's gradient."""

    addend: Layout | None
    with_sums: bool


Requests = tuple[RequestSpec | None, ...]


class Reducing(NamedTuple):
    """A launch that leaves per-channel partial results, and for each part that wants them, their merge."""

    launch: Launch
    partials: Partials
    merges: dict[int, Launch]


def _paired(call: Call) -> tuple[Call, Window]:
    """Treats two neighbouring pixels as one where that is the same convolution, as in the stem.

    Three half-precision channels are loaded one by one. Six go in pairs, and can be fetched ahead.
    """
    window, (images, height, width) = call.window(), call.input_size
    halved = window.width, window.stride_across, window.padding_across, width
    is_dense = len(call.layouts) == 1 and call.layouts[0].step == window.inputs and not call.is_activated()
    is_even = not any(size % 2 for size in halved) and call.output_shape()[3] % _RUN == 0
    if not (window.inputs % 2 and is_dense and is_even):
        return call, window
    geometry = call.geometry._replace(
        kernel=(window.height, window.width // 2),
        stride=(window.stride_down, window.stride_across // 2),
        padding=(window.padding_down, window.padding_across // 2),
    )
    call = call._replace(
        geometry=geometry,
        input_size=(images, height, width // 2),
        operands=(PartSpec(2 * window.inputs),),
        layouts=(call.layouts[0]._replace(step=2 * window.inputs),),
    )
    return call, replace(call.window(), run=_RUN)


def _scalars(call: Call, window: Window, outputs: Side) -> dict[str, Any]:
    """The arguments that all kernels take."""
    (_, height, width), (images, _, out_height, out_width) = call.input_size, call.output_shape()
    inputs = Side(call.operands)
    return {
        "pixels": images * out_height * out_width,
        "height": height,
        "width": width,
        "out_height": out_height,
        "out_width": out_width,
        "epsilons": inputs.epsilons(),
        "out_epsilons": outputs.epsilons(),
        "WINDOW": window,
        "OPERANDS": inputs.spans(call.layouts),
        "NORMS": inputs.norms(),
        "OUT_NORMS": outputs.norms(),
        "PRECISION": call.precision,
    }


def _programs(call: Call, tile: Tile, blocks: int, items: int) -> int:
    """Programs per block of channels: as many as the GPU runs at once, or fewer if they finish as soon."""
    at_once = max(1, tile.programs * devices.multiprocessors(call.device) // blocks)
    return ceil_div(items, ceil_div(items, min(at_once, MAX_ROWS)))


def _launch(kernel: Any, grid: tuple[int, ...], tile: Tile, scalars: dict[str, Any]) -> Launch:
    blocks = {"BLOCK_P": tile.pixels, "BLOCK_C": tile.channels, "BLOCK_K": tile.depth}
    scalars = dict(scalars, **blocks, STAGES=tile.stages, TRANSPOSED=tile.transposed, AWAITS=tile.awaits)
    return Launch(kernel, grid, scalars, num_warps=tile.warps, maxnreg=tile.registers)


def _forward(
    call: Call, small: bool, results: Sequence[ResultSpec], folded: bool, with_stats: bool
) -> Launch:
    call, window = _paired(call)
    parts, layouts, residuals = zip(*results, strict=True)
    outputs = Side(parts)
    scalars = _scalars(call, window, outputs)
    tile = tiling.forward(call.chip(), window, call.is_activated(), small)
    if any(residuals) and tile.pixels == tile.channels == 128:
        tile = tile._replace(warps=8)  # with four, it spills
    scalars.update(
        is_folded=int(folded),
        OUTS=outputs.spans(layouts),
        RESIDUALS=outputs.spans(residuals),
        PERSISTENT=with_stats or tile.depth >= window.columns,
    )
    blocks, tiles = ceil_div(call.outputs, tile.channels), ceil_div(scalars["pixels"], tile.pixels)
    if scalars["PERSISTENT"]:
        return _launch(convolve_kernel, (blocks, _programs(call, tile, blocks, tiles)), tile, scalars)
    layers = ceil_div(tiles, _GRID_HEIGHT)
    return _launch(convolve_kernel, (blocks, ceil_div(tiles, layers), layers), tile, scalars)


@functools.lru_cache(PLANS)
def join(call: Call) -> tuple[tuple[int, ...], Launch]:
    """The joined map's shape, and the launch that writes it."""
    call, inputs = call._replace(geometry=POINTWISE), Side(call.operands)
    scalars, (images, height, width) = _scalars(call, call.window(), Side(())), call.input_size
    block = block_channels(inputs.channels, True, call.dtype)
    scalars.update(BLOCK_P=_JOIN_ELEMENTS // block, BLOCK_C=block)
    blocks, tiles = ceil_div(inputs.channels, block), ceil_div(scalars["pixels"], scalars["BLOCK_P"])
    programs = min(tiles, ceil_div(_JOIN_PROGRAMS * devices.multiprocessors(call.device), blocks))
    launch = Launch(join_kernel, (blocks, programs), scalars, num_warps=4)
    return (images, inputs.channels, height, width), launch


@functools.lru_cache(PLANS)
def inference(call: Call, small: bool, results: tuple[ResultSpec, ...], folded: bool) -> Launch:
    return _forward(call, small, results, folded, with_stats=False)


@functools.lru_cache(PLANS)
def training(call: Call, small: bool, groups: tuple[GroupSpec, ...]) -> tuple[tuple[int, ...], Reducing]:
    """The output's shape, and its launch. The kernel sees one output map: only the merges know of groups."""
    whole = ResultSpec(PartSpec(call.outputs), Layout(call.outputs, True), None)
    launch = _forward(call, small, [whole], False, any(group.momentum is not None for group in groups))
    images, _, height, width = shape = call.output_shape()
    partials = Partials(launch.grid[1], call.outputs)
    ranges = Side([PartSpec(group.channels) for group in groups]).ranges()
    merges = {
        index: statistics_merge(partials, ranges[index], images * height * width, group.momentum)
        for index, group in enumerate(groups)
        if group.momentum is not None
    }
    return shape, Reducing(launch, partials, merges)


def _dgrad_spans(call: Call, requests: Requests) -> dict[str, Any]:
    """The maps that a dgrad epilogue writes, that it adds, and that it takes BatchNorm sums of."""
    addends = [request and request.addend for request in requests]
    inputs = Side(call.operands)
    written = [request and layout for request, layout in zip(requests, inputs.dense(), strict=True)]
    summed = [
        layout if request and request.with_sums else None
        for request, layout in zip(requests, call.layouts, strict=True)
    ]
    spans = {"GRADIENTS": written, "ADDENDS": addends, "SUMMED": summed}
    return {name: inputs.spans(layouts) for name, layouts in spans.items()}


def _with_sums(launch: Launch, call: Call, requests: Requests) -> Reducing:
    inputs = Side(call.operands)
    partials, ranges = Partials(launch.grid[1], inputs.channels), inputs.ranges()
    merges = {
        index: sums_merge(partials, ranges[index], part.settings.epsilon)
        for index, (request, part) in enumerate(zip(requests, inputs.parts, strict=True))
        if request and request.with_sums and part.settings
    }
    return Reducing(launch, partials, merges)


def _input_gradient(call: Call, small: bool, requests: Requests, scale: int) -> Reducing:
    spans = _dgrad_spans(call, requests)
    window = replace(call.window(), is_pointwise=scale == 1 and call.geometry == POINTWISE)
    scalars = _scalars(call, window, Side(())) | spans
    (images, height, width), (down, across) = call.input_size, call.geometry.stride
    height, width = height // scale, width // scale
    pixels = images * ceil_div(height, down) * ceil_div(width, across)
    scalars.update(pixels=pixels, height=height, width=width)
    if spans["SUMMED"] is None:
        scalars.update(NORMS=None, epsilons=None)
    channels = spans["GRADIENTS"][-1].stop - spans["GRADIENTS"][0].start
    is_busy = len(requests) > 1 or (down * across > 1 and spans["ADDENDS"] is not None)
    tile = tiling.input_gradient(call.chip(), window, channels, is_busy, small)
    blocks, items = ceil_div(channels, tile.channels), ceil_div(pixels, tile.pixels) * down * across
    programs = _programs(call, tile, blocks, items)
    if down * across > 1 and programs < items:
        programs -= 1 - programs % 2  # an odd number, so that each takes heavy and light classes in turn
    return _with_sums(_launch(input_gradient_kernel, (blocks, programs), tile, scalars), call, requests)


@functools.lru_cache(PLANS)
def input_gradients(call: Call, small: bool, requests: Requests) -> list[tuple[list[int], Reducing]]:
    """One launch for each scale of upsampling, with the indices of the operands that it serves."""
    by_scale: dict[int, list[int]] = {}
    for index, request in enumerate(requests):
        if request:
            by_scale.setdefault(call.operands[index].scale, []).append(index)
    plans = []
    for scale, served in by_scale.items():
        own = tuple(request if index in served else None for index, request in enumerate(requests))
        plans.append((served, _input_gradient(call, small, own, scale)))
    return plans


@functools.lru_cache(PLANS)
def weight_gradient(
    call: Call, groups: tuple[OutputGradSpec, ...], requests: Requests | None
) -> tuple[tuple[int, ...], Reducing]:
    """The shape of the programs' partial weight gradients, and their launch.

    Given `groups`, the kernel computes dy from them. Given `requests` too, it also computes the dgrad.
    """
    dy = "kept" if requests else "written" if groups else "separate"
    requests, original = requests or (None,) * len(call.operands), call.window()
    call, window = _paired(call)
    spans = _dgrad_spans(call, requests)
    convolved, incoming = [group.convolved for group in groups], [group.incoming for group in groups]
    outputs = Side([group.part for group in groups])
    scalars = _scalars(call, window, outputs) | spans
    scalars.update(
        CONVOLVED=outputs.spans(convolved),
        INCOMING=outputs.spans(incoming),
        inverse_counts=tuple(1 / max(1, group.values_per_channel) for group in groups) or None,
    )
    tile = tiling.weight_gradient(call.chip(), window, call.is_activated(), dy)
    blocks = ceil_div(window.outputs, tile.channels) * ceil_div(window.columns, tile.depth)
    programs = _programs(call, tile, blocks, ceil_div(scalars["pixels"], _FEWEST_TILES * tile.pixels))
    launch = _launch(weight_gradient_kernel, (blocks, programs), tile, scalars)
    shape = programs, original.outputs, original.height, original.width, original.inputs
    return shape, _with_sums(launch, call, requests)


@functools.lru_cache(PLANS)
def forward_strategies(call: Call) -> list[Strategy]:
    return tiling.forward_strategies(call.chip(), call.window(), call.is_activated())


@functools.lru_cache(PLANS)
def backward_strategies(call: Call, is_joined: bool, needs_input: bool, needs_weight: bool) -> list[Strategy]:
    is_activated = call.is_activated() and not is_joined
    return tiling.backward_strategies(call.chip(), call.window(), is_activated, needs_input, needs_weight)
