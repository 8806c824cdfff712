"""Fits a picture to a model's input, and takes boxes back to the picture."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..ops import Canvas, Tile, warp_pictures


class Letterbox(NamedTuple):
    """Each field is a width and a height, in pixels."""

    original: tuple[int, int]
    resized: tuple[int, int]
    padding: tuple[int, int]
    """Both margins together."""

    @classmethod
    def fit(cls, picture: np.ndarray, size: int | tuple[int, int], stride: int) -> "Letterbox":
        """With one `size`, the longer side becomes that, and the shorter is padded to a multiple of `stride`.
        With a height and a width, the picture is made as large as fits, and padded to just that shape.
        """
        height, width = picture.shape[:2]
        most_down, most_across = (size, size) if isinstance(size, int) else size
        scale = min(most_down / height, most_across / width)
        across, down = (max(1, round(side * scale)) for side in (width, height))
        fitted = cls((width, height), (across, down), (-across % stride, -down % stride))
        return fitted if isinstance(size, int) else fitted.padded_to(size)

    @property
    def shape(self) -> tuple[int, int]:
        """The height and the width of the model's input."""
        return self.resized[1] + self.padding[1], self.resized[0] + self.padding[0]

    def padded_to(self, shape: tuple[int, int]) -> "Letterbox":
        """The same picture in the middle of an input of this height and width."""
        return self._replace(padding=(shape[1] - self.resized[0], shape[0] - self.resized[1]))

    def write(self, picture: np.ndarray, out: Tensor | np.ndarray) -> None:
        """`out` is (3, height, width) with any strides: bytes, or float32, which gets levels from 0 to 1."""
        (height, width), (across, down) = self.shape, self.padding
        warp_pictures(Canvas([Tile(picture, across // 2, down // 2, *self.resized)], width, height), out)

    def apply(self, picture: np.ndarray) -> np.ndarray:
        """The input as (height, width, 3) bytes."""
        image = np.empty((*self.shape, 3), np.uint8)
        self.write(picture, image.transpose(2, 0, 1))
        return image

    def restore(self, corners: Tensor) -> Tensor:
        """(boxes, 4) corners in the model's input become corners in the picture, clipped to it."""
        original, resized, padding = (corners.new_tensor(pair * 2) for pair in self)
        return ((corners - padding // 2) * (original / resized)).clamp(min=0).minimum(original)
