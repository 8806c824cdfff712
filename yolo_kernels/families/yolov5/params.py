"""The tensors and settings of a known head."""

from typing import NamedTuple

from torch import Tensor


class HeadParams(NamedTuple):
    """All that a known head computes with."""

    weights: list[Tensor]
    """Each level's (anchors * (5 + classes), channels, 1, 1)."""
    biases: list[Tensor]
    anchors: Tensor
    """(levels, anchors, 2), in each level's grid units."""
    strides: Tensor
    classic: bool
    """It has YOLOv3's exponential decode."""
