"""Makes a model's input from pictures: mosaic, letterbox, warp, mix-up, HSV and flips, with the boxes."""

import functools
import math
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels import loading
from ..reference import warp as reference
from ..reference.warp import BoxRule, Canvas, Hsv, Part, Tile, WarpOptions
from ..runtime.checks import ArgumentError, ArgumentTypeError
from ..runtime.dispatch import override
from ..runtime.fallback import report_fallback

GREY = 114

_FARTHEST = 1 << 24  # of any side or position, in pixels, so that float32 holds each exactly
_LARGEST_GAIN = 10_000
_BYTES, _FLOATS = np.dtype(np.uint8), np.dtype(np.float32)
_USUAL_RULE = BoxRule()

_Point = tuple[float, float]


def warp_pictures(
    canvas: Canvas,
    out: Tensor | np.ndarray,
    *,
    mix: Canvas | None = None,
    weight: float = 0.5,
    hsv: Hsv | None = None,
    flip_lr: bool = False,
    flip_ud: bool = False,
    fill: int = GREY,
    rule: BoxRule = _USUAL_RULE,
    index: int = 0,
) -> np.ndarray:
    """Draws one image of a batch, and returns its targets: float32 rows of `index`, class, x, y, w and h.

    The canvas is warped by its matrix and blended with `mix`, and then gets the HSV gains and the flips. It
    runs on the calling thread, without the GIL, so it suits loader processes and thread pools alike.

    Args:
        out: (3, height, width) RGB on the CPU with any strides, such as `batch[index]`. It is uint8, or
            float32, which gets levels from 0 to 1.
        weight: The share of `canvas` in the blend with `mix`.
        fill: The grey level of the background.
    """
    planes = _checked_out(out)
    if not (0 <= weight <= 1 and 0 <= operator.index(fill) <= 255):
        raise ArgumentError(f"weight must be from 0 to 1 and fill from 0 to 255, not {weight} and {fill}")
    if hsv is not None and not (isinstance(hsv, Hsv) and sum(map(abs, hsv)) < _LARGEST_GAIN):
        raise ArgumentError(f"hsv must be an Hsv of finite gains below {_LARGEST_GAIN}, not {hsv}")
    if not isinstance(rule, BoxRule):
        raise ArgumentTypeError(f"rule must be a BoxRule, not {type(rule).__name__}")
    canvases = [_loaded(each, planes) for each in ([canvas] if mix is None else [canvas, mix])]
    boxes = sum([len(tile.labels) for each in canvases for tile in each.tiles if tile.labels is not None])
    targets = np.empty((boxes, 6), _FLOATS)
    options = WarpOptions(canvases, float(weight), hsv, bool(flip_lr), bool(flip_ud), fill, rule, index)
    return targets[: _kernels().warp_pictures(options, planes, targets)]


def visible_parts(canvas: Canvas, width: int, height: int) -> list[Part | None]:
    """For each tile, the part that an output of this size reads, or None if the tile is out of view."""
    matrix = _checked_matrix(canvas.matrix)
    # An output pixel blends the canvas's pixels that are less than one away. The rest is for rounding.
    reach = 0.0 if matrix is None else 1.01
    xs, ys, depths = matrix or [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    edges = [xs, ys]
    for row, last in ((xs, width - 1), (ys, height - 1)):
        edges.append([last * depth - own for own, depth in zip(row, depths, strict=True)])
    # A perspective map also shows what lies behind its horizon, where every sign is the opposite.
    sides = [edges, [[-value for value in edge] for edge in edges]] if depths != [0, 0, 1] else [edges]

    def part_of(tile: Tile) -> Part | None:
        left, right = max(tile.left, 0), min(tile.left + tile.width, canvas.width)
        top, bottom = max(tile.top, 0), min(tile.top + tile.height, canvas.height)
        x0, x1, y0, y1 = left - reach, right - 1 + reach, top - reach, bottom - 1 + reach
        corners: list[_Point] = [(x0, y0), (x1, y0), (x1, y1), (x0, y1)]
        points = [point for side in sides for point in functools.reduce(_clipped, side, corners)]
        if left >= right or top >= bottom or not points:
            return None
        across, down = zip(*points, strict=True)
        return Part(
            max(math.floor(min(across) - reach), left) - tile.left,
            max(math.floor(min(down) - reach), top) - tile.top,
            min(math.ceil(max(across) + reach) + 1, right) - tile.left,
            min(math.ceil(max(down) + reach) + 1, bottom) - tile.top,
        )

    return [part_of(tile) for tile in canvas.tiles]


def _clipped(polygon: list[_Point], edge: list[float]) -> list[_Point]:
    """The part of a convex polygon where a * x + b * y + c is not negative (Sutherland and Hodgman)."""
    a, b, c = edge
    heights = [a * x + b * y + c for x, y in polygon]
    if min(heights, default=0) >= 0:
        return polygon
    kept = []
    for i, (x, y) in enumerate(polygon):
        if (heights[i] >= 0) != (heights[i - 1] >= 0):
            share, (x_before, y_before) = heights[i] / (heights[i] - heights[i - 1]), polygon[i - 1]
            kept.append((x + (x_before - x) * share, y + (y_before - y) * share))
        if heights[i] >= 0:
            kept.append((x, y))
    return kept


_widest_cpu_backend = functools.cache(loading.cpu)


def _kernels() -> Any:
    """The op has no GPU kernel, so a GPU's back end that `use` has set does not apply to it."""
    backend = override()
    if backend is None or (backend.kernels and not backend.cpu_conv):
        backend = _widest_cpu_backend()
    if backend.problem:
        report_fallback("using slower plain PyTorch", backend.problem)
    return backend.kernels or reference


def _checked_out(out: Any) -> np.ndarray:
    if isinstance(out, Tensor):
        if not out.is_cpu or out.requires_grad or out.dtype not in (torch.uint8, torch.float32):
            given = f"{out.dtype} on {out.device}{' with a gradient' if out.requires_grad else ''}"
            raise ArgumentTypeError(f"out must be uint8 or float32 on the CPU, with no gradient, not {given}")
        if out.numel() and not out.untyped_storage().nbytes():
            raise ArgumentError("out's storage has been freed")
        torch.autograd.graph.increment_version(out)
        out = out.numpy()
    if not isinstance(out, np.ndarray) or (out.dtype != _BYTES and out.dtype != _FLOATS):
        raise ArgumentTypeError(f"out must be a uint8 or float32 tensor or array, not {_kind(out)}")
    if out.ndim != 3 or len(out) != 3 or not out.size or max(out.shape) > _FARTHEST:
        raise ArgumentError(f"out must be (3, height, width), not {out.shape}")
    flags = out.flags
    is_expanded = 0 in out.strides and any(
        n > 1 for n, s in zip(out.shape, out.strides, strict=True) if not s
    )
    if not (flags.writeable and flags.aligned) or is_expanded:
        raise ArgumentError("out must be writable and aligned, and not expanded")
    return out


def _checked_matrix(matrix: Any) -> list[list[float]] | None:
    if matrix is None:
        return None
    try:
        (a, b, c), (d, e, f), (g, h, i) = rows = np.asarray(matrix, float).tolist()
        determinant = a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)
    except (TypeError, ValueError):
        raise ArgumentError(f"a matrix must be 3 x 3, not {matrix!r}") from None
    if not 0 < abs(determinant) < math.inf:
        raise ArgumentError(f"a matrix must be finite and have an inverse, unlike {rows}")
    return rows


def _check_rectangle(name: str, left: Any, top: Any, width: Any, height: Any) -> None:
    try:
        too_far = abs(left) | abs(top) | width | height  # only integers have this operator
    except TypeError:
        raise ArgumentTypeError(f"{name} must be in whole pixels, not {left, top, width, height}") from None
    if width < 1 or height < 1 or too_far >= _FARTHEST:
        raise ArgumentError(
            f"{name} must be 1 to {_FARTHEST - 1} pixels across and as near, not {left, top, width, height}"
        )


def _loaded(canvas: Canvas, out: np.ndarray) -> Canvas:
    """The canvas in the form that the kernels take, with the pictures that are in view."""
    if not isinstance(canvas, Canvas):
        raise ArgumentTypeError(f"a canvas must be a Canvas, not {type(canvas).__name__}")
    _check_rectangle("a canvas", 0, 0, canvas.width, canvas.height)
    if not 0 <= canvas.zoom < math.inf:
        raise ArgumentError(f"zoom must be finite and not negative, not {canvas.zoom}")
    if not isinstance(canvas.tiles, list | tuple):
        raise ArgumentTypeError(f"a canvas's tiles must be a list, not {type(canvas.tiles).__name__}")
    for tile in canvas.tiles:
        if not isinstance(tile, Tile):
            raise ArgumentTypeError(f"a canvas's tiles must be Tiles, not {type(tile).__name__}")
        _check_rectangle("a tile", tile.left, tile.top, tile.width, tile.height)
    tiles, parts = [], None
    for number, tile in enumerate(canvas.tiles):
        pixels, labels = tile.pixels, tile.labels
        if callable(pixels):
            parts = parts or visible_parts(canvas, out.shape[2], out.shape[1])
            pixels = _checked_pixels(pixels(part), out) if (part := parts[number]) else None
        elif pixels is not None:
            pixels = _checked_pixels(pixels, out)
        if labels is not None:
            if type(labels) is not np.ndarray or labels.dtype != _FLOATS:
                labels = np.asarray(labels, _FLOATS)
            if not labels.size:
                labels = None
            elif labels.shape[1:] != (5,):
                raise ArgumentError(f"labels must be rows of class, x, y, w and h, not {labels.shape}")
        if tile.label_frame is not None and len(tile.label_frame) != 4:
            raise ArgumentError(f"label_frame must be left, top, width and height, not {tile.label_frame}")
        is_ready = pixels is tile.pixels and labels is tile.labels
        tiles.append(tile if is_ready else tile._replace(pixels=pixels, labels=labels))
    matrix = _checked_matrix(canvas.matrix)
    return Canvas(tiles, canvas.width, canvas.height, matrix, canvas.zoom, canvas.clip_boxes)


def _checked_pixels(pixels: Any, out: np.ndarray) -> np.ndarray:
    if not isinstance(pixels, np.ndarray) or pixels.dtype != _BYTES:
        raise ArgumentTypeError(f"pixels must be a uint8 array, not {_kind(pixels)}")
    shape = pixels.shape
    if len(shape) < 2 or shape[2:] not in ((3,), (), (1,)) or not pixels.size or max(shape) >= _FARTHEST:
        raise ArgumentError(f"pixels must be (height, width, 3), or (height, width) if grey, not {shape}")
    if np.may_share_memory(pixels, out):
        pixels = pixels.copy()
    return pixels if shape[2:] == (3,) else np.broadcast_to(np.atleast_3d(pixels), (*shape[:2], 3))


def _kind(value: Any) -> str:
    return f"an array of {value.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
