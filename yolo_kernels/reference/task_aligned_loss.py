"""The box, class and distance loss of the anchor-free heads: YOLOv5u, YOLOv8, YOLO11 and YOLO26.

An anchor is the centre of a cell. Anchors are numbered by level, row and column. Each predicts a score per
class, and its distances to the left, top, right and bottom of a box, in cells.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .box_iou import box_iou, widen
from .decode_distances import anchor_table

Logits = Tensor | Sequence[Tensor]
"""(batch, channels, anchors), or each level's (batch, channels, height, width)."""

_EPSILON = 1e-9


class AlignedLossOptions(NamedTuple):
    """The settings of `task_aligned_loss`. A gain may be a tensor: a learnable one, for example."""

    box: float | Tensor = 7.5
    """The gain of the CIoU loss."""
    cls: float | Tensor = 0.5
    """The gain of the class loss."""
    dfl: float | Tensor = 1.5
    """The gain of the distance loss: DFL, or L1 where a distance has one channel."""
    topk: int = 10
    """How many anchors each target claims."""
    topk2: int | None = None
    """How many a target keeps once contested anchors are settled. None, or `topk` itself, keeps them all."""
    alpha: float = 0.5
    """Targets rank anchors by the metric `score ** alpha * CIoU ** beta`."""
    beta: float = 6.0
    class_weights: Tensor | None = None
    """A factor for each class's loss."""
    grown_side: float | None = None
    """In the search for anchors, a tiny side counts as so many pixels. None is the second level's stride."""
    tiny_side: float | None = None
    """A side is tiny below so many pixels. None is `grown_side`, and zero grows nothing."""

    def resolved(self, strides: Sequence[float]) -> "AlignedLossOptions":
        """The same settings with a number for each None. A `topk2` of zero keeps every anchor."""
        grown = strides[:2][-1] if self.grown_side is None else self.grown_side
        return self._replace(
            topk2=0 if self.topk2 in (None, self.topk) else self.topk2,
            grown_side=grown,
            tiny_side=grown if self.tiny_side is None else self.tiny_side,
        )


def _by_anchor(logits: Logits) -> Tensor:
    """(batch, anchors, channels)."""
    maps = [logits] if isinstance(logits, Tensor) else logits
    return torch.cat([widen(level).flatten(2).mT for level in maps], 1).contiguous()


def _corners(centres: Tensor, sizes: Tensor) -> Tensor:
    return torch.cat([centres - sizes / 2, centres + sizes / 2], -1)


def _distances(logits: Tensor) -> Tensor:
    """(..., 4) from (..., 4, bins): the mean of each softmax, or the only bin's value."""
    bins = logits.shape[-1]
    if bins == 1:
        return logits[..., 0]
    return (logits.softmax(-1) * torch.arange(bins, device=logits.device)).sum(-1)


def _box_around(points: Tensor, distances: Tensor) -> Tensor:
    return torch.cat([points - distances[..., :2], points + distances[..., 2:]], -1)


def _distances_to(boxes: Tensor, points: Tensor) -> Tensor:
    return torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], -1)


def _best(metrics: Tensor, count: int) -> Tensor:
    """Marks the `count` highest of each row. Ties go to the lower index."""
    order = metrics.argsort(dim=1, descending=True, stable=True)
    return torch.zeros_like(metrics, dtype=torch.bool).scatter(1, order[:, :count], True)


def _assign(
    predicted: Tensor, scores: Tensor, points: Tensor, boxes: Tensor, options: AlignedLossOptions
) -> tuple[Tensor, Tensor, Tensor]:
    """One image's foreground: the anchors, the index of each one's box, and each one's weight.

    `predicted` is (anchors, 4), `scores` the (boxes, anchors) logits of each box's class, and all
    coordinates are in pixels.
    """
    assert options.tiny_side is not None and options.grown_side is not None
    low, high = boxes[:, None].split(2, -1)
    sizes = torch.where(high - low < options.tiny_side, options.grown_side, high - low)
    is_inside = (_distances_to(_corners((low + high) / 2, sizes), points) > _EPSILON).all(-1)

    pairs = box, anchor = is_inside.nonzero().unbind(1)
    overlap = box_iou(predicted[anchor], boxes[box], "ciou", "xyxy").clamp(min=0)
    metric = scores[pairs].sigmoid() ** options.alpha * overlap**options.beta
    overlaps = overlap.new_full(is_inside.shape, -1).index_put(pairs, overlap)
    metrics = metric.new_zeros(is_inside.shape).index_put(pairs, metric)

    claims = _best(metrics, options.topk) & is_inside
    is_closest = overlaps.argmax(0) == torch.arange(len(boxes), device=boxes.device)[:, None]
    owns = torch.where(claims.sum(0) > 1, is_closest, claims)
    if options.topk2:
        owns = owns & _best(torch.where(owns, metrics, 0), options.topk2)

    best_metric, best_overlap = (torch.where(owns, values, 0).amax(1) for values in (metrics, overlaps))
    box, anchor = owns.nonzero().unbind(1)
    return anchor, box, metrics[box, anchor] * best_overlap[box] / (best_metric[box] + _EPSILON)


def _distance_loss(logits: Tensor, wanted: Tensor, cell_size: Tensor) -> Tensor:
    """For each side. `cell_size` is a cell's share of the image's width and height."""
    bins = logits.shape[-1]
    if bins == 1:
        return (logits[..., 0] - wanted).abs() * cell_size.repeat(1, 2)
    wanted = wanted.clamp(0, bins - 1.01)[..., None]
    below, log_p = wanted.long(), logits.log_softmax(-1)
    fraction = wanted - below
    return -((1 - fraction) * log_p.gather(-1, below) + fraction * log_p.gather(-1, below + 1))[..., 0]


def task_aligned_loss(
    boxes: Logits,
    scores: Logits,
    targets: Tensor,
    grids: Sequence[Sequence[int]],
    strides: Sequence[float],
    options: AlignedLossOptions,
) -> tuple[Tensor, Tensor]:
    options = options.resolved(strides)
    box_logits, class_logits = _by_anchor(boxes).unflatten(2, (4, -1)), _by_anchor(scores)
    batch, _, classes = class_logits.shape
    points, stride = anchor_table(grids, class_logits.new_tensor(strides)).T.split(2, 1)

    # The targets' geometry is float32 whatever the logits' dtype, so that all agree on what a box contains.
    targets = targets.detach().float()
    image_size = targets.new_tensor([grids[0][1], grids[0][0]]) * strides[0]
    corners = _corners(targets[:, 2:4] * image_size, targets[:, 4:] * image_size)
    is_real = (targets[:, 4:] > 0).all(1) & (corners.sum(1) > 0)
    corners, images, labels = corners[is_real], *targets[is_real, :2].long().unbind(1)
    images, labels = images % batch, labels % classes

    found = [(images[:0], images[:0], class_logits.new_zeros(0))]
    for index in images.unique().tolist():
        rows = (images == index).nonzero()[:, 0]
        predicted = _box_around(points, _distances(box_logits[index].detach())) * stride
        own_scores = class_logits[index].detach().T[labels[rows]]
        anchor, box, weight = _assign(predicted, own_scores, points * stride, corners[rows], options)
        found.append((anchor, rows[box], weight))
    anchor, row, weight = (torch.cat(column) for column in zip(*found, strict=True))

    wanted = torch.zeros_like(class_logits).index_put(
        (images[row], anchor, labels[row]), weight.to(class_logits.dtype)
    )
    class_loss = F.binary_cross_entropy_with_logits(class_logits, wanted, reduction="none")
    if options.class_weights is not None:
        class_loss = class_loss * options.class_weights.flatten()

    logits, points, stride = box_logits[images[row], anchor], points[anchor], stride[anchor]
    goal = corners[row].to(logits.dtype) / stride
    box_loss = 1 - box_iou(_box_around(points, _distances(logits)), goal, "ciou", "xyxy")
    distance_loss = _distance_loss(logits, _distances_to(goal, points), stride / image_size).mean(1)

    terms = (
        options.box * (weight * box_loss).sum(),
        options.cls * class_loss.sum(),
        options.dfl * (weight * distance_loss).sum(),
    )
    parts = torch.stack([term.reshape(()) for term in terms]) / weight.sum().clamp(min=1)
    return parts * batch, parts.detach()
