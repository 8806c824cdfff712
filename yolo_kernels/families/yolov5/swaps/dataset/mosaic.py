"""Upstream's `load_mosaic`, as a canvas for the fused op. It reads only the pictures that are in view."""

import math
import random
from typing import Any

import numpy as np

from .....data.jpeg import read_jpeg
from .....ops import Canvas, Tile, visible_parts, warp_pictures
from ....datasets import pictures
from ....swapping import require, require_numbers
from ... import versions
from .stages import known, known_global, known_loader
from .warping import Layer, View, Warps

_MARGIN = 3  # in pixels: a side may be rounded up, a box may overhang by one, and the warp blends neighbours
_LARGE = 4  # a decoded picture of this many times its tile's area is shrunk before the next one is read


class Mosaics:
    """Raises `Declined` unless `stock`, and all that it calls, are known versions."""

    def __init__(self, dataset: Any, stock: Any) -> None:
        traits = known(versions.MOSAIC, "load_mosaic", stock)
        self._dataset, self._scope = dataset, stock.__globals__
        self._load, self._load_traits = known_loader(dataset, stock, traits.calls_methods)
        known_global(versions.COPY_PASTE, stock, "copy_paste")
        known(versions.BOX_FORMATS, "xywhn2xyxy", self._scope["xywhn2xyxy"], self._scope["xyxy2xywhn"])
        self.warps = Warps(stock, dataset.hyp)
        self._size, self._border = dataset.img_size, tuple(dataset.mosaic_border)
        self._pasted_share = dataset.hyp["copy_paste"]
        require_numbers(self._pasted_share)
        require(
            len(self._border) == 2
            and all(type(value) is int for value in (self._size, *self._border))
            and all(-self._size < margin <= 0 for margin in self._border),
            "its image size or mosaic border is unusual",
        )
        is_short = self._load_traits.has_short_names
        names = ("ims", "im_files", "npy_files") if is_short else ("imgs", "img_files", "img_npy")
        self._cached, self._files, self._arrays = (getattr(dataset, name) for name in names)

    def draw(self, index: Any, gives_corners: bool = False) -> Layer:
        dataset, side, border = self._dataset, 2 * self._size, self._border
        y, x = [int(random.uniform(-margin, side + margin)) for margin in border]
        members = [index, *random.choices(dataset.indices, k=3)]
        random.shuffle(members)
        if gives_corners or any(len(dataset.segments[member]) for member in members):
            return self._with_corners(members, (x, y))
        view = self.warps.draw(side, side, border)
        tiles = [self._tile(member, quadrant, (x, y), view) for quadrant, member in enumerate(members)]
        return Layer(Canvas(tiles, side, side, view.matrix, view.zoom), view.height, view.width)

    def _with_corners(self, members: list[Any], centre: tuple[int, int]) -> Layer:
        """Upstream's own functions move the labels, polygons included, and the op draws only the pixels."""
        dataset, scope, side, border = self._dataset, self._scope, 2 * self._size, self._border
        pastes = self._pasted_share and any(len(dataset.segments[member]) for member in members)
        view = None if pastes else self.warps.foresee(side, border)
        tiles, groups, polygons = [], [], []
        for quadrant, member in enumerate(members):
            tile = self._tile(member, quadrant, centre, view)
            frame, rows = (tile.width, tile.height, tile.left, tile.top), dataset.labels[member].copy()
            require(len(rows) or not len(dataset.segments[member]), "they have polygons but no boxes")
            rows[:, 1:] = scope["xywhn2xyxy"](rows[:, 1:], *frame)
            polygons += [scope["xyn2xy"](points, *frame).clip(0, side) for points in dataset.segments[member]]
            groups.append(rows)
            tiles.append(tile._replace(labels=None))
        corners, canvas = np.concatenate(groups), Canvas(tiles, side, side)
        corners[:, 1:] = corners[:, 1:].clip(0, side)
        if view is None:
            picture, _ = pictures.drawn(canvas, side, side)
            picture, corners, polygons = scope["copy_paste"](picture, corners, polygons, p=self._pasted_share)
            canvas, view = pictures.whole(picture[..., ::-1]), self.warps.foresee(side, border)
        corners = self.warps.move_labels(side, border, corners, polygons)
        return Layer(canvas._replace(matrix=view.matrix), view.height, view.width, corners)

    def _tile(self, index: Any, quadrant: int, centre: tuple[int, int], view: View | None) -> Tile:
        labels, size = self._dataset.labels[index], self._size
        pictures.require_labels(labels)
        if view and self._cached[index] is None:
            if self._is_unseen(labels, quadrant, centre, view):
                return pictures.mosaic_tile(None, (size, size), quadrant, centre, labels)
            if tile := self._from_jpeg(index, labels, quadrant, centre, view):
                return tile
        picture, _, shape = self._load(self._dataset, index)
        return pictures.mosaic_tile(pictures.rgb(picture, shape), shape, quadrant, centre, labels)

    def _is_unseen(self, labels: np.ndarray, quadrant: int, centre: tuple[int, int], view: View) -> bool:
        """Whether none of a picture's pixels or boxes would be in view, whatever its shape."""
        size, margin = self._size, _MARGIN
        tile = pictures.mosaic_tile(None, (size, size), quadrant, centre, None)
        left, top = tile.left, tile.top
        if not view.misses(left - margin, top - margin, left + size + margin, top + size + margin):
            return False
        return bool((abs(labels[:, 1:3] - 0.5) + abs(labels[:, 3:]) / 2 <= 0.5 + 1 / size).all())

    def _from_jpeg(
        self, index: Any, labels: np.ndarray, quadrant: int, centre: tuple[int, int], view: View
    ) -> Tile | None:
        """Decodes no rows below the view, and leaves the resizing to the op. None for any other file."""
        dataset, array, side = self._dataset, self._arrays[index], 2 * self._size
        if not dataset.augment or (array and array.exists()) or index >= len(dataset.shapes):
            return None
        full_width, full_height = map(int, dataset.shapes[index])
        ratio = self._size / max(full_width, full_height, 1)
        rounded = math.ceil if self._load_traits.rounds_up else math.floor
        width, height = rounded(full_width * ratio), rounded(full_height * ratio)
        if min(width, height) < 1:
            return None
        tile = pictures.mosaic_tile(None, (height, width), quadrant, centre, labels)
        (part,) = visible_parts(Canvas([tile], side, side, view.matrix), view.width, view.height)
        rows = part.bottom if part else 1
        pixels = read_jpeg(self._files[index], rows / height)
        if pixels is None or pixels.shape[:2] != (full_height, full_width):
            return None
        if full_width * full_height > _LARGE * width * height:
            shrunk = np.empty((height, width, 3), np.uint8)
            warp_pictures(Canvas([Tile(pixels, 0, 0, width, height)], width, rows), shrunk.transpose(2, 0, 1))
            pixels = shrunk
        return tile._replace(pixels=pixels)
