"""Plans the launches of a convolution, once per shape."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ...reference.batch_norm_act import ACTIVATIONS
from .. import devices
from ..convolver import Geometry
from . import batch_norm_act, tiling
from .batch_norm_act import Merge
from .convolution_backward import input_gradient_kernel, weight_gradient_kernel
from .convolution_forward import convolve_kernel, join_kernel
from .feature_map import ceil_div, pixel_step
from .implicit_gemm import Window
from .launch import PLANS, Launch
from .parts import Norm, Part, Parts, Span
from .tiling import Chip, Strategy, Tile

Layout = tuple[tuple[int, ...], bool]  # a map's strides, and whether 16 divides its address
Settings = tuple[float, int, float]

POINTWISE = Geometry((1, 1), (1, 1), (0, 0))

_RUN = 16
_JOIN_ELEMENTS = 2048
_JOIN_PROGRAMS = 32
_FEWEST_TILES = 4  # per program of a weight gradient, which repay writing and merging its partial result


class Call(NamedTuple):
    """What all plans of a call depend on. Each operand is its shape, layout, norm's settings and scale."""

    device: torch.device
    dtype: torch.dtype
    precision: str
    geometry: Geometry
    outputs: int
    operands: tuple[tuple[tuple[int, ...], Layout, Settings | None, int], ...]

    def input_size(self) -> tuple[int, int, int]:
        (images, _, height, width), _, _, scale = self.operands[0]
        return images, scale * height, scale * width

    def output_shape(self) -> tuple[int, int, int, int]:
        images, height, width = self.input_size()
        return images, self.outputs, *self.geometry.output_size(height, width)

    def chip(self) -> Chip:
        has_warp_groups = devices.capability(self.device) // 10 == 9
        return Chip(self.dtype.itemsize, self.precision, devices.shared_memory(self.device), has_warp_groups)

    def window(self) -> Window:
        inputs, (kernel, stride, padding, _, _) = sum(shape[1] for shape, *_ in self.operands), self.geometry
        is_pointwise = self.geometry[:3] == POINTWISE[:3] and all(scale == 1 for *_, scale in self.operands)
        columns = kernel[0] * kernel[1] * inputs
        return Window(inputs, self.outputs, *kernel, *stride, *padding, columns, is_pointwise)

    def is_activated(self) -> bool:
        return any(settings for _, _, settings, _ in self.operands)

    def spans(self, layouts: Sequence[Layout | None]) -> Parts[Span] | None:
        """Of maps that are shaped like the operands."""
        shapes, _, _, scales = zip(*self.operands, strict=True)
        return _spans(shapes, layouts, scales)

    def norms(self) -> Parts[Norm] | None:
        shapes, _, settings, _ = zip(*self.operands, strict=True)
        return _norms([shape[1] for shape in shapes], settings)

    def share_spans(self, widths: Sequence[int], layouts: Sequence[Layout | None]) -> Parts[Span] | None:
        images, _, height, width = self.output_shape()
        return _spans([(images, channels, height, width) for channels in widths], layouts, [1] * len(widths))


def _parts(members: Iterable[Part]) -> Parts[Part] | None:
    return Parts(tuple(members)) or None


def _ranges(widths: Sequence[int]) -> list[tuple[int, int]]:
    return list(itertools.pairwise(itertools.accumulate(widths, initial=0)))


def _spans(
    shapes: Sequence[tuple[int, ...]], layouts: Sequence[Layout | None], scales: Sequence[int]
) -> Parts[Span] | None:
    """Of the parts that have layouts."""
    rows = zip(_ranges([shape[1] for shape in shapes]), shapes, layouts, scales, strict=True)
    return _parts(
        _span(*own, pixel_step(shape, layout[0]), scale, layout[1])
        for own, shape, layout, scale in rows
        if layout
    )


def _span(start: int, stop: int, step: int, scale: int, is_aligned: bool) -> Span:
    return Span(start, stop, step, scale, is_aligned and start % 8 == step % 8 == 0)


def _dense(start: int, stop: int, scale: int = 1) -> Span:
    """Of a new map."""
    return _span(start, stop, stop - start, scale, True)


def _norms(widths: Sequence[int], settings: Sequence[Settings | None]) -> Parts[Norm] | None:
    if not any(settings):
        return None
    rows = zip(_ranges(widths), (own or (0.0, 0, 0.0) for own in settings), strict=True)
    return _parts(
        Norm(*own, float(epsilon), ACTIVATIONS[act], float(slope)) for own, (epsilon, act, slope) in rows
    )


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
    if (
        window.inputs % 2 == 0
        or not is_dense
        or any(size % 2 for size in halved)
        or scalars["out_width"] % _RUN
    ):
        return scalars
    kernel, stride, padding, width = (size // 2 for size in halved)
    window = replace(
        window, inputs=2 * window.inputs, width=kernel, stride_across=stride, padding_across=padding, run=_RUN
    )
    return dict(scalars, WINDOW=window, OPERANDS=_parts([_dense(0, window.inputs)]), width=width)


def _programs(call: Call, tile: Tile, blocks: int, items: int) -> int:
    """Per block of channels: as many as run at once, or fewer if they then finish as soon."""
    at_once = max(1, tile.programs * devices.multiprocessors(call.device) // blocks)
    return ceil_div(items, ceil_div(items, min(at_once, batch_norm_act.MAX_PARTS)))


def _launch(kernel: Any, grid: tuple[int, int], tile: Tile, scalars: dict[str, Any]) -> Launch:
    blocks = {"BLOCK_P": tile.pixels, "BLOCK_C": tile.channels, "BLOCK_K": tile.depth}
    scalars = dict(scalars, **blocks, STAGES=tile.stages, TRANSPOSED=tile.transposed)
    return Launch(
        kernel,
        grid,
        scalars,
        num_warps=tile.warps,
        maxnreg=min(255, 65536 // (32 * tile.warps * tile.programs) // 8 * 8),
    )


def _forward(call: Call, small: bool, **epilogue: Any) -> Launch:
    scalars: dict[str, Any] = (
        _paired(_scalars(call)) | {"OUT_NORMS": None, "RESIDUALS": None, "MEASURED": None} | epilogue
    )
    tile = tiling.forward(call.chip(), scalars["WINDOW"], call.is_activated(), small)
    blocks = ceil_div(call.outputs, tile.channels)
    programs = _programs(call, tile, blocks, ceil_div(scalars["pixels"], tile.pixels))
    return _launch(convolve_kernel, (blocks, programs), tile, scalars)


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
    return _forward(call, small, OUTS=outs, OUT_NORMS=_norms(widths, settings), RESIDUALS=added)


@functools.lru_cache(PLANS)
def training(
    call: Call, small: bool, shares: tuple[tuple[int, float | None], ...]
) -> tuple[tuple[int, ...], Launch, dict[int, Merge]]:
    """Each share is its channels and, if it is measured, its momentum."""
    widths, momenta = zip(*shares, strict=True)
    measured = {part: _dense(*own) for part, own in enumerate(_ranges(widths)) if momenta[part] is not None}
    launch = _forward(call, small, OUTS=_parts([_dense(0, call.outputs)]), MEASURED=_parts(measured.values()))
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
    ranges = _ranges([shape[1] for shape, *_ in call.operands])
    gradients = [
        _dense(*own, scale) for own, (request, (*_, scale)) in zip(ranges, rows, strict=True) if request
    ]
    return {
        "GRADIENTS": _parts(gradients),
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
        tile = tiling.input_gradient(call.chip(), window, channels, small)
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
            OUT_NORMS=_norms(widths, settings),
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
