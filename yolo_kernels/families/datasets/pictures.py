"""Moves between OpenCV's pictures, which are (height, width, 3) BGR bytes, and the fused op."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...kernels import loading
from ...ops import Canvas, Tile, warp_pictures
from ...runtime.dispatch import override
from ..swapping import require

Allocate = Callable[[int, int], Tensor]
"""Gives the (3, height, width) tensor that a sample's image is drawn into."""

_LARGEST_GAIN = 10
_MIX_CONCENTRATION = 32.0  # both parameters of the beta distribution that mix-up's weight comes from
_cpu_backend = functools.cache(loading.cpu)


def has_kernel() -> bool:
    """The reference is slower than OpenCV."""
    return (override() or _cpu_backend()).kernels is not None


def require_kernel() -> None:
    require(has_kernel(), "no CPU kernel is in use")


def is_picture(value: Any) -> bool:
    return (
        type(value) is np.ndarray and value.dtype == np.uint8 and value.shape[2:] == (3,) and value.size > 0
    )


def rgb(picture: Any, shape: Any) -> np.ndarray:
    """`shape` is the height and width that the data set has noted for the picture."""
    require(is_picture(picture), "their pictures are not three channels of bytes")
    require(picture.shape[:2] == shape, "their cached pictures were resized")
    return picture[..., ::-1]


def require_labels(labels: Any) -> None:
    is_usual = type(labels) is np.ndarray and labels.dtype == np.float32 and labels.shape[1:] == (5,)
    require(
        is_usual and math.isfinite(np.add.reduce(labels, None)), "their labels are not finite float32 rows"
    )


def whole(pixels: np.ndarray) -> Canvas:
    height, width = pixels.shape[:2]
    return Canvas([Tile(pixels, 0, 0, width, height)], width, height)


def mosaic_tile(pixels: Any, shape: Any, quadrant: int, centre: tuple[int, int], labels: Any) -> Tile:
    """One of four tiles that meet at the point (x, y). They are numbered in reading order."""
    (x, y), height, width = centre, shape[0], shape[1]
    return Tile(
        pixels, x if quadrant % 2 else x - width, y if quadrant > 1 else y - height, width, height, labels
    )


def draw_mix_weight() -> float:
    return np.random.beta(_MIX_CONCENTRATION, _MIX_CONCENTRATION)


def blank(height: int, width: int) -> np.ndarray:
    """Stands in for a picture of which only the shape is read. It takes no memory."""
    return np.ndarray((height, width, 3), np.uint8, b"\0", strides=(0, 0, 0))


def drawn(canvas: Canvas, height: int, width: int, **options: Any) -> tuple[np.ndarray, np.ndarray]:
    """A picture for code that runs as written, and its targets. `options` are those of `warp_pictures`."""
    picture = np.empty((height, width, 3), np.uint8)
    return picture, warp_pictures(canvas, picture[..., ::-1].transpose(2, 0, 1), **options)


def are_gains(limits: Iterable[Any]) -> bool:
    """Whether these limits of the HSV gains are plain numbers that the op takes."""
    return all(isinstance(limit, int | float) and abs(limit) <= _LARGEST_GAIN for limit in limits)


def can_recolour(picture: Any) -> bool:
    """Whether OpenCV would write its result into this picture."""
    return is_picture(picture) and picture.flags.c_contiguous and picture.flags.writeable and has_kernel()


def new_bytes(*shape: int) -> Tensor:
    """NumPy allocates it, since `torch.empty` fills its memory in deterministic mode."""
    return torch.from_numpy(np.empty(shape, np.uint8))


def new_image(height: int, width: int) -> Tensor:
    return new_bytes(3, height, width)
