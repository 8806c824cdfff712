"""Logits to boxes and probabilities. The models' own head defines it."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..models import head
from .box_iou import widen


class Decoding(NamedTuple):
    """How a head's logits become boxes."""

    anchors: Tensor
    """(levels, anchors, 2), in each level's grid units."""
    strides: Tensor
    """(levels,): the pixels per cell."""
    classic: bool
    """YOLOv3's exponential decode."""


def result_dtype(levels: Sequence[Tensor], anchors: Tensor) -> torch.dtype:
    """As in upstream: half precision from a half-precision model, but float32 under autocast."""
    return functools.reduce(torch.promote_types, (logits.dtype for logits in levels), anchors.dtype)


def decode(levels: Sequence[Tensor], decoding: Decoding) -> Tensor:
    anchors, strides, classic = decoding
    decoded = head.decode([widen(logits) for logits in levels], widen(anchors), widen(strides), classic)
    return decoded.to(result_dtype(levels, anchors))
