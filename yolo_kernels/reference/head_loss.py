"""Detect's convolutions, and then the loss."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from .detection_loss import LossOptions, detection_loss


def by_anchor(logits: Tensor, anchors: int) -> Tensor:
    """A convolution's output as a (batch, anchors, height, width, 5 + classes) view."""
    return logits.unflatten(1, (anchors, -1)).permute(0, 1, 3, 4, 2)


def head_logits(
    features: Sequence[Tensor], weights: Sequence[Tensor], biases: Sequence[Tensor], anchors: int
) -> list[Tensor]:
    levels = zip(features, weights, biases, strict=True)
    return [
        by_anchor(F.conv2d(x, weight.to(x.dtype), bias.to(x.dtype)), anchors) for x, weight, bias in levels
    ]


def head_loss(
    features: Sequence[Tensor],
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    targets: Tensor,
    anchors: Tensor,
    balance: Tensor,
    options: LossOptions,
) -> tuple[Tensor, Tensor]:
    logits = head_logits(features, weights, biases, anchors.shape[1])
    return detection_loss(logits, targets, anchors, balance, options)
