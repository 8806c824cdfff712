"""Fits a picture to a model's input, and takes boxes back to the picture."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_GREY = 114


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
        (width, height), (left, top) = self.resized, (margins // 2 for margins in self.padding)
        if self.resized != self.original:
            planes = torch.from_numpy(np.require(picture, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
            picture = F.interpolate(planes, (height, width), mode="bilinear")[0].permute(1, 2, 0).numpy()
        canvas = np.full((height + self.padding[1], width + self.padding[0], 3), _GREY, np.uint8)
        canvas[top : top + height, left : left + width] = picture
        return canvas

    def restore(self, corners: Tensor) -> Tensor:
        """(boxes, 4) corners in the model's input become corners in the picture, clipped to it."""
        original, resized, padding = (corners.new_tensor(pair * 2) for pair in self)
        return ((corners - padding // 2) * (original / resized)).clamp(min=0).minimum(original)
