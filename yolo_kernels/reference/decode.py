"""Logits to boxes and probabilities. The models' own head defines it."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..models import head
from .box_iou import widen


def result_dtype(levels: Sequence[Tensor], anchors: Tensor) -> torch.dtype:
    """As in upstream: half precision from a half-precision model, but float32 under autocast."""
    return functools.reduce(torch.promote_types, (logits.dtype for logits in levels), anchors.dtype)


def decode(levels: Sequence[Tensor], anchors: Tensor, strides: Tensor, classic: bool) -> Tensor:
    decoded = head.decode([widen(logits) for logits in levels], widen(anchors), widen(strides), classic)
    return decoded.to(result_dtype(levels, anchors))
