"""The draws of upstream's `random_perspective`, and a way to run it on labels alone."""

import math
import random
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from .....ops import BoxRule, Canvas
from ....datasets.pictures import blank
from ....swapping import require_numbers
from ... import versions
from .stages import known_global

_SETTINGS = "degrees", "translate", "scale", "shear", "perspective"
INSET = 1e-3  # upstream ends every box this many pixels before the image's edge


class View(NamedTuple):
    """What an image shows of a canvas."""

    matrix: list[list[float]]
    zoom: float
    height: int
    width: int

    def misses(self, left: int, top: int, right: int, bottom: int) -> bool:
        """Whether even the box around this rectangle of the canvas, once warped, lies outside the image."""
        corners = [(x, y) for x in (left, right) for y in (top, bottom)]
        xs, ys, depths = ([a * x + b * y + c for x, y in corners] for a, b, c in self.matrix)
        return min(depths) > 0 and any(
            max(values) < 0 or all(value > size * depth for value, depth in zip(values, depths, strict=True))
            for values, size in ((xs, self.width), (ys, self.height))
        )


class Layer(NamedTuple):
    """A sample before mix-up."""

    canvas: Canvas
    height: int
    width: int
    corners: np.ndarray | None = None
    """Rows of class and corners in the image's pixels. None if the op moves the labels of the tiles."""


class Warps:
    """For the `random_perspective` that `caller` uses."""

    def __init__(self, caller: Any, hyp: Any) -> None:
        traits = known_global(versions.WARP, caller, "random_perspective")
        self.rule = BoxRule(max_aspect=traits.max_aspect, inset=INSET)
        self._stock = caller.__globals__["random_perspective"]
        self._settings = {name: hyp[name] for name in _SETTINGS}
        require_numbers(*self._settings.values())

    def draw(self, height: int, width: int, border: Any = (0, 0)) -> View:
        """Centres the canvas, and then tilts, turns and zooms, shears and shifts it."""
        degrees, translate, scale, shear, perspective = self._settings.values()
        uniform, x, y = random.uniform, -width / 2, -height / 2
        height, width = height + 2 * border[0], width + 2 * border[1]
        tilt_x, tilt_y = uniform(-perspective, perspective), uniform(-perspective, perspective)
        angle, zoom = math.radians(uniform(-degrees, degrees)), uniform(1 - scale, 1 + scale)
        shear_x = math.tan(math.radians(uniform(-shear, shear)))
        shear_y = math.tan(math.radians(uniform(-shear, shear)))
        shift_x = uniform(0.5 - translate, 0.5 + translate) * width
        shift_y = uniform(0.5 - translate, 0.5 + translate) * height
        cos, sin = zoom * math.cos(angle), zoom * math.sin(angle)
        a, b = cos - shear_x * sin + shift_x * tilt_x, sin + shear_x * cos + shift_x * tilt_y
        c, d = shear_y * cos - sin + shift_y * tilt_x, shear_y * sin + cos + shift_y * tilt_y
        matrix = [
            [a, b, a * x + b * y + shift_x],
            [c, d, c * x + d * y + shift_y],
            [tilt_x, tilt_y, tilt_x * x + tilt_y * y + 1],
        ]
        return View(matrix, zoom, height, width)

    def foresee(self, side: int, border: Any) -> View:
        """The view that `move_labels` is about to draw."""
        state = random.getstate()
        view = self.draw(side, side, border)
        random.setstate(state)
        return view

    def move_labels(self, side: int, border: Any, corners: np.ndarray, polygons: list[Any]) -> np.ndarray:
        """Runs upstream's function as written, but with warps that draw nothing."""
        stock = self._stock
        idle = SimpleNamespace(getRotationMatrix2D=stock.__globals__["cv2"].getRotationMatrix2D)
        idle.warpAffine = idle.warpPerspective = lambda picture, *_, **__: picture
        function = FunctionType(stock.__code__, stock.__globals__ | {"cv2": idle}, argdefs=stock.__defaults__)
        return function(blank(side, side), corners, polygons, **self._settings, border=border)[1]
