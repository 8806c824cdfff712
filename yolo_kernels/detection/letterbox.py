"""Fits a picture to a model's input, and takes boxes back to the picture."""

from typing import NamedTuple

import cv2
import numpy as np
from torch import Tensor

_GREY = (114, 114, 114)


class Letterbox(NamedTuple):
    """Each field is a width and a height, in pixels."""

    original: tuple[int, int]
    resized: tuple[int, int]
    padding: tuple[int, int]
    """Both margins together."""

    @classmethod
    def fit(cls, picture: np.ndarray, size: int, stride: int) -> "Letterbox":
        """The longer side becomes `size`, and the shorter is padded to a multiple of `stride`."""
        height, width = picture.shape[:2]
        across, down = (max(1, round(side * (size / max(height, width)))) for side in (width, height))
        return cls((width, height), (across, down), (-across % stride, -down % stride))

    def apply(self, picture: np.ndarray) -> np.ndarray:
        left, top = (margins // 2 for margins in self.padding)
        right, bottom = self.padding[0] - left, self.padding[1] - top
        resized = cv2.resize(picture, self.resized, interpolation=cv2.INTER_LINEAR)
        return cv2.copyMakeBorder(resized, top, bottom, left, right, cv2.BORDER_CONSTANT, value=_GREY)

    def restore(self, corners: Tensor) -> Tensor:
        """(boxes, 4) corners in the model's input become corners in the picture, clipped to it."""
        original, resized, padding = (corners.new_tensor(pair * 2) for pair in self)
        return ((corners - padding // 2) * (original / resized)).clamp(min=0).minimum(original)
