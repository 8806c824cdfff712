"""Conversions between the forms of a box, over the last dimension of a (..., 4) tensor.

Corners are (left, top, right, bottom) and centres are (x, y, width, height). Either can be normalised,
which makes it a fraction of the image's width and height. A YOLO label is a normalised centre.
"""

import torch
from torch import Tensor


def corners_to_centres(boxes: Tensor) -> Tensor:
    top_left, bottom_right = _pairs(boxes)
    return torch.cat([(top_left + bottom_right) / 2, bottom_right - top_left], -1)


def centres_to_corners(boxes: Tensor) -> Tensor:
    centre, size = _pairs(boxes)
    return torch.cat([centre - size / 2, centre + size / 2], -1)


def normalise(boxes: Tensor, *, width: float, height: float) -> Tensor:
    """Turn pixels into fractions of an image of this size."""
    image = _image_size(boxes, width, height)
    return torch.cat([pair / image for pair in _pairs(boxes)], -1)


def denormalise(boxes: Tensor, *, width: float, height: float) -> Tensor:
    """Turn fractions of an image of this size into pixels."""
    image = _image_size(boxes, width, height)
    return torch.cat([pair * image for pair in _pairs(boxes)], -1)


def _pairs(boxes: Tensor) -> tuple[Tensor, Tensor]:
    if boxes.shape[-1:] != (4,):
        raise ValueError(f"boxes must have the shape (..., 4), not {tuple(boxes.shape)}")
    return boxes[..., :2], boxes[..., 2:]


def _image_size(boxes: Tensor, width: float, height: float) -> Tensor:
    if not (width > 0 and height > 0):
        raise ValueError(f"an image must have a positive size, not {width} x {height}")
    return boxes.new_tensor([width, height], dtype=torch.result_type(boxes, 1.0))
