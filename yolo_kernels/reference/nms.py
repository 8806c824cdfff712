"""Greedy non-maximum suppression of a whole batch, in float32."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..models.boxes import centres_to_corners
from .decode import Decoding, decode

MOST_CANDIDATES = 30000  # per image: the best take part, and the others are dropped


class NmsOptions(NamedTuple):
    confidence_threshold: float
    iou_threshold: float
    agnostic: bool
    multi_label: bool


def decode_with_masks(levels: Sequence[Tensor], decoding: Decoding, masks: int) -> Tensor:
    """In float32. The last `masks` channels are coefficients, and get no sigmoid."""
    first_mask = levels[0].shape[4] - masks
    decoded = decode([logits[..., :first_mask].float() for logits in levels], decoding)
    coefficients = torch.cat([logits[..., first_mask:].float().flatten(1, 3) for logits in levels], 1)
    return torch.cat([decoded, coefficients], 2)


def _likely_rows(prediction: Tensor, threshold: float) -> Tensor:
    """The rows whose objectness passes, in order, then enough others to make all images equally long."""
    passes = (prediction[..., 4] > threshold).int()
    order = passes.argsort(dim=1, descending=True, stable=True)
    return prediction.take_along_dim(order[:, : max(1, int(passes.sum(1).max())), None], 1)


def _candidates(scores: Tensor, objectness: Tensor, options: NmsOptions, wanted: Tensor | None) -> Tensor:
    """Which pairs of a row and a class take part."""
    passes = (objectness > options.confidence_threshold) & (scores > options.confidence_threshold)
    if not options.multi_label:
        passes = passes & (torch.arange(scores.shape[2], device=scores.device) == scores.argmax(2, True))
    return passes if wanted is None else passes & (wanted != 0)


def _overlaps(a: Tensor, b: Tensor, threshold: float) -> Tensor:
    sides = (torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])).clamp(min=0)
    intersection = sides[..., 0] * sides[..., 1]
    first, second = ((box[..., 2] - box[..., 0]) * (box[..., 3] - box[..., 1]) for box in (a, b))
    return intersection / (first + second - intersection) > threshold


def nms(
    prediction: Tensor,
    options: NmsOptions,
    wanted: Tensor | None,
    max_det: int,
    masks: int,
    is_recorded: bool,
) -> tuple[Tensor, Tensor]:
    """The padded boxes and their counts.

    A trace must hold for other inputs, so with `is_recorded` the loop runs `max_det` times.
    """
    batch, _, channels = prediction.shape
    classes = channels - 5 - masks
    if not is_recorded:
        prediction = _likely_rows(prediction, options.confidence_threshold)
    centres, objectness, probabilities, coefficients = prediction.split([4, 1, classes, masks], 2)
    scores = probabilities * objectness
    passes = _candidates(scores, objectness, options, wanted).flatten(1)
    limit = MOST_CANDIDATES if is_recorded else min(MOST_CANDIDATES, max(1, int(passes.sum(1).max())))
    ranked = torch.where(passes, scores.flatten(1), 0).sort(dim=1, descending=True, stable=True)
    scores, index = ranked.values[:, :limit, None], ranked.indices[:, :limit, None]
    row, label = index // classes, index % classes
    corners = centres_to_corners(centres).take_along_dim(row, 1)
    candidates = torch.cat([corners, scores, label, (coefficients * objectness).take_along_dim(row, 1)], 2)

    alive = scores[..., 0] > 0
    kept: list[Tensor] = []
    positions = torch.arange(alive.shape[1], device=alive.device)
    while len(kept) < max_det and (is_recorded or not kept or alive.any()):
        first = alive.int().argmax(1, True)
        best = candidates.take_along_dim(first[..., None], 1)
        kept.append(torch.where(alive.any(1)[:, None, None], best, 0))
        suppressed = _overlaps(best[..., :4], corners, options.iou_threshold)
        if not options.agnostic:
            suppressed = suppressed & (best[..., 5] == candidates[..., 5])
        alive = alive & ~suppressed & (positions != first)
    boxes = torch.cat([*kept, prediction.new_zeros(batch, max_det - len(kept), 6 + masks)], 1)
    return boxes, (boxes[..., 4] > 0).sum(1, dtype=torch.int32)
