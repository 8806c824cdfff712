"""Mosaic, resizing, warp, mix-up, HSV and flips, one pass each, in NumPy. Pixels round as OpenCV's do."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

_HUES = 180  # an 8-bit hue is half the angle
_SECTOR = _HUES // 6


class Part(NamedTuple):
    """The pixels of a tile from (left, top) up to, but without, (right, bottom)."""

    left: int
    top: int
    right: int
    bottom: int


class Tile(NamedTuple):
    """A picture, and the rectangle that it takes on a canvas. It is resized to fit, and may overhang."""

    pixels: np.ndarray | Callable[[Part], np.ndarray] | None
    """(height, width, 3) RGB or (height, width) grey bytes, with any strides: `frame[..., ::-1]` reads BGR.
    A function that returns them is called only if some part of the tile is in view. None draws nothing."""
    left: int
    top: int
    width: int
    height: int
    labels: np.ndarray | None = None
    """YOLO labels: rows of class, and a box's centre and size as fractions of the picture."""
    label_frame: tuple[float, float, float, float] | None = None
    """The left, top, width and height that the labels are fractions of, if they are not the tile's."""
    area: bool = False
    """Shrink by averaging the pixels that each new one covers. Otherwise resizing is bilinear."""


class Canvas(NamedTuple):
    """Tiles on a plain background, of which a later one covers an earlier one."""

    tiles: Sequence[Tile]
    width: int
    height: int
    matrix: Any = None
    """The 3 x 3 map from the canvas's pixels to the output's, as OpenCV's `warpPerspective` takes it. With
    None, the output is the canvas's upper left corner and every box is kept."""
    zoom: float = 1.0
    """How much the matrix enlarges a box's sides, for `BoxRule.min_area`."""
    clip_boxes: bool = True
    """Whether boxes are clipped to the canvas before they are moved."""


class Hsv(NamedTuple):
    """Gains for 8-bit hue, saturation and value. Hue runs from 0 to 179, and is shifted after its gain."""

    hue: float = 1.0
    saturation: float = 1.0
    value: float = 1.0
    hue_shift: float = 0.0


class BoxRule(NamedTuple):
    """What a box must be to stay, once a matrix has moved it and the output's edges have clipped it."""

    min_side: float = 2.0
    """In pixels."""
    min_area: float = 0.1
    """As a fraction of the zoomed box's area."""
    max_aspect: float = 100.0
    inset: float | None = 0.0
    """With or without a matrix, boxes are clipped to the output, less this many pixels at its right and
    bottom. None leaves that out."""
    drops_empty: bool = False
    """Whether to drop the boxes that clipping to the canvas has left with no area, before any matrix."""


class WarpOptions(NamedTuple):
    """The checked arguments of `ops.warp_pictures`. Pixels are 3-D arrays, or None if out of view."""

    canvases: Sequence[Canvas]
    weight: float
    hsv: Hsv | None
    flip_lr: bool
    flip_ud: bool
    fill: int
    rule: BoxRule
    index: int  # type: ignore[assignment]  # it hides the method of a tuple


def warp_pictures(options: WarpOptions, out: np.ndarray, targets: np.ndarray) -> int:
    """Fills `out` and the first rows of `targets`, and returns how many rows those are."""
    height, width = out.shape[1:]
    rows = np.concatenate([moved_boxes(canvas, options.rule, width, height) for canvas in options.canvases])
    pixels, *others = (view(canvas, width, height, options.fill) for canvas in options.canvases)
    for other in others:
        pixels = (pixels * options.weight + other * (1 - options.weight)).astype(np.uint8)
    if options.hsv:
        pixels = with_gains(pixels, options.hsv)
    if options.flip_lr:
        pixels, rows[:, 1] = pixels[:, ::-1], 1 - rows[:, 1]
    if options.flip_ud:
        pixels, rows[:, 2] = pixels[::-1], 1 - rows[:, 2]
    planes = pixels.transpose(2, 0, 1)
    out[...] = planes if out.dtype == np.uint8 else planes / np.float32(255)
    targets[: len(rows), 0], targets[: len(rows), 1:] = options.index, rows
    return len(rows)


def view(canvas: Canvas, width: int, height: int, fill: int) -> np.ndarray:
    """The canvas under its matrix, as (height, width, 3) bytes."""
    pixels = np.full((canvas.height, canvas.width, 3), fill, np.uint8)
    for tile in canvas.tiles:
        left, top = max(tile.left, 0), max(tile.top, 0)
        right, bottom = min(tile.left + tile.width, canvas.width), min(tile.top + tile.height, canvas.height)
        if isinstance(tile.pixels, np.ndarray) and left < right and top < bottom:
            tall = _resized(tile.pixels, tile.height, np.arange(top, bottom) - tile.top, tile.area)
            whole = _resized(tall.swapaxes(0, 1), tile.width, np.arange(left, right) - tile.left, tile.area)
            pixels[top:bottom, left:right] = _rounded(whole.swapaxes(0, 1))
    if canvas.matrix is None:
        margins = (0, max(height - canvas.height, 0)), (0, max(width - canvas.width, 0)), (0, 0)
        return np.pad(pixels[:height, :width], margins, constant_values=fill)

    pixels = np.pad(pixels, ((1, 2), (1, 2), (0, 0)), constant_values=fill)
    grid = np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1)
    places = np.nan_to_num(_mapped(grid, np.linalg.inv(canvas.matrix)) + 1)
    fractions, whole = np.modf(places.clip(0, (canvas.width + 1, canvas.height + 1)))
    (x, y), across, down = whole.astype(int).transpose(2, 0, 1), fractions[..., :1], fractions[..., 1:]
    above, below = (pixels[row, x] * (1 - across) + pixels[row, x + 1] * across for row in (y, y + 1))
    return _rounded(above * (1 - down) + below * down)


def _rounded(levels: np.ndarray) -> np.ndarray:
    return (levels + 0.5).astype(np.uint8)


def _resized(pixels: np.ndarray, size: int, rows: np.ndarray, area: bool) -> np.ndarray:
    """Some rows of the picture, once its first axis has `size` of them."""
    length, rows = len(pixels), rows[:, None, None]
    if length == size:
        return pixels[rows.ravel()]
    step = length / size
    if area and step > 1:
        low, high = rows * step, (rows + 1) * step
        taps = [np.floor(low) + tap for tap in range(int(step) + 2)]
        weights = [(np.minimum(high, tap + 1) - np.maximum(low, tap)).clip(0) / step for tap in taps]
    else:
        fractions, first = np.modf(((rows + 0.5) * step - 0.5).clip(0, length - 1))
        taps, weights = [first, first + 1], [1 - fractions, fractions]
    sources = (pixels[tap.ravel().astype(int).clip(max=length - 1)] for tap in taps)
    return np.asarray(sum(source * weight for source, weight in zip(sources, weights, strict=True)))


def _mapped(points: np.ndarray, matrix: Any) -> np.ndarray:
    matrix = np.asarray(matrix)
    projected = points[..., :1] * matrix[:, 0] + points[..., 1:] * matrix[:, 1] + matrix[:, 2]
    with np.errstate(divide="ignore", invalid="ignore"):
        return projected[..., :2] / projected[..., 2:]


def with_gains(pixels: np.ndarray, gains: Hsv) -> np.ndarray:
    """To 8-bit HSV and back. The way there divides in fixed point, and the way back rounds down."""

    def quotient(dividend: np.ndarray, scale: int, divisor: np.ndarray) -> np.ndarray:
        return (dividend * np.rint(scale * 4096 / divisor.clip(1)).astype(np.int32) + 2048) >> 12

    red, green, blue = channels = np.moveaxis(pixels, -1, 0).astype(np.int32, order="C")
    value, spread = channels.max(0), np.ptp(channels, 0)
    angles = green - blue, blue - red + 2 * spread
    angle = np.select([value == red, value == green], angles, red - green + 4 * spread)
    hue, saturation = quotient(angle, _SECTOR, spread) % _HUES, quotient(spread, 255, value)

    levels, factors = np.arange(256, dtype=np.float32), Hsv(*np.array(gains, np.float32))
    hue = np.floor(levels * factors.hue + factors.hue_shift).astype(np.int32)[hue] % _HUES
    saturation = np.floor(levels * factors.saturation).clip(0, 255)[saturation] * np.float32(1 / 255)
    value = np.floor(levels * factors.value).clip(0, 255)[value] * np.float32(1 / 255)

    # A channel is at `value` within one sector of its own hue, and falls over the next.
    distances = (abs((hue - own + _HUES // 2) % _HUES - _HUES // 2) for own in (0, 2 * _SECTOR, 4 * _SECTOR))
    steps = [(distance - _SECTOR).clip(0, _SECTOR).astype(np.float32) for distance in distances]
    falls = saturation * (np.stack(steps) * np.float32(1 / _SECTOR))
    return np.moveaxis(value * (1 - falls) * 255, 0, -1).astype(np.uint8)


def moved_boxes(canvas: Canvas, rule: BoxRule, width: int, height: int) -> np.ndarray:
    """The canvas's labels as YOLO labels of the output. Only the matrix is applied in float64."""
    groups = [np.empty((0, 5), np.float32)]
    for tile in canvas.tiles:
        if tile.labels is not None:
            if not np.isfinite(tile.labels).all():
                raise ValueError("labels must be finite")
            frame = np.array(tile.label_frame or (tile.left, tile.top, tile.width, tile.height), np.float32)
            classes, centres, sizes = np.split(tile.labels, [1, 3], 1)
            corners = ((centres + side * sizes / 2) * frame[2:] + frame[:2] for side in (-1, 1))
            groups.append(np.hstack([classes, *corners]))
    rows, size = np.concatenate(groups), np.array([width, height], np.float32)
    classes, boxes, kept = rows[:, :1], rows[:, 1:].reshape(-1, 2, 2), np.ones(len(rows), bool)
    if canvas.clip_boxes:
        boxes = boxes.clip(0, np.array([canvas.width, canvas.height], np.float32))
        if rule.drops_empty:
            kept = _sides(boxes).prod(1) > 0
    if canvas.matrix is not None:
        areas = _sides(boxes * np.float32(canvas.zoom)).prod(1).astype(float)
        points = _mapped(boxes[:, [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1]], canvas.matrix).clip(0, size)
        boxes = np.stack([points.min(1), points.max(1)], 1)
        shorter, longer = np.sort(_sides(boxes)).T
        kept &= (shorter > rule.min_side) & (shorter * longer > rule.min_area * areas)
        kept[kept] = longer[kept] < rule.max_aspect * shorter[kept]
    classes, boxes = classes[kept], boxes[kept].astype(np.float32)
    if rule.inset is not None:
        boxes = boxes.clip(0, np.array([width - rule.inset, height - rule.inset], np.float32))
    return np.hstack([classes, boxes.sum(1) / 2 / size, _sides(boxes) / size])


def _sides(boxes: np.ndarray) -> np.ndarray:
    return boxes[:, 1] - boxes[:, 0]
