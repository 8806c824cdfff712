"""The box, objectness and class loss of YOLOv5, and of the classic YOLOv3."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .box_iou import box_iou, widen
from .build_targets import match_level


class LossOptions(NamedTuple):
    """The loss's settings, under upstream's names where it has them.

    A gain or weight may be a tensor: a learnable one, for example, or a `cls_pw` for each class.
    """

    box: float | Tensor = 0.05
    """The gain of the box loss."""
    obj: float | Tensor = 1.0
    """The gain of the objectness loss."""
    cls: float | Tensor = 0.5
    """The gain of the class loss."""
    obj_pw: float | Tensor = 1.0
    """The weight of the positive term of the objectness loss."""
    cls_pw: float | Tensor = 1.0
    """The weight of the positive term of the class loss."""
    fl_gamma: float = 0.0
    """The exponent of the focal factor, which is left out at zero."""
    label_smoothing: float = 0.0
    """Class targets are `1 - label_smoothing / 2` and `label_smoothing / 2`."""
    gr: float = 1.0
    """A matched cell's objectness target is `1 - gr + gr * IoU`."""
    anchor_t: float = 4.0
    """An anchor matches a box whose sides are within this factor of its own."""
    iou: str = "ciou"
    """One of "iou", "giou", "diou" and "ciou"."""
    sort_obj_iou: bool = False
    """In a shared cell, the highest IoU sets the objectness target, rather than the last match."""
    classic: bool = False
    """YOLOv3's assignment and decode: the centre cell, the best anchor, and exponential sizes."""
    autobalance_level: int = -1
    """If not negative, each call updates the balance in place, keeping this level's at 1."""


def decode_boxes(logits: Tensor, anchors: Tensor, classic: bool) -> Tensor:
    """Centres relative to their cells, and sizes, from (..., 4) logits."""
    if classic:
        # The inner clamp keeps exp finite, so that the outer one's zero gradient stays zero.
        scales = logits[..., 2:].clamp(max=7).exp().clamp(max=1000)
        return torch.cat([logits[..., :2].sigmoid(), scales * anchors], -1)
    doubled = 2 * logits.sigmoid()
    return torch.cat([doubled[..., :2] - 0.5, doubled[..., 2:].square() * anchors], -1)


def _mean_bce(logits: Tensor, targets: Tensor, positive_weight: float | Tensor, gamma: float) -> Tensor:
    # F.binary_cross_entropy_with_logits would give `positive_weight` no gradient.
    loss = (targets - 1) * F.logsigmoid(-logits) - positive_weight * targets * F.logsigmoid(logits)
    if gamma > 0:
        miss = targets * (-logits).sigmoid() + (1 - targets) * logits.sigmoid()
        loss = loss * (0.25 * targets + 0.75 * (1 - targets)) * miss.clamp(min=1e-30) ** gamma
    return loss.mean()


def _objectness_targets(cells: Tensor, iou: Tensor, count: int, options: LossOptions) -> Tensor:
    values = 1 - options.gr + options.gr * iou.clamp(min=0)
    order = (
        iou.argsort(stable=True) if options.sort_obj_iou else torch.arange(iou.shape[0], device=iou.device)
    )
    ranks = torch.arange(1, iou.shape[0] + 1, device=iou.device)
    winners = cells.new_zeros(count).scatter_reduce(0, cells[order], ranks, "amax")
    return F.pad(values[order], (1, 0))[winners]


def _level_losses(logits: Tensor, targets: Tensor, anchors: Tensor, options: LossOptions) -> Tensor:
    batch, per_level, height, width, channels = logits.shape
    indices, boxes = match_level(targets, anchors, (height, width), options.anchor_t, options.classic)
    image, anchor, y, x, label = indices.unbind(1)
    matched, objectness = widen(logits[image, anchor, y, x]), widen(logits[..., 4])

    predicted = decode_boxes(matched[:, :4], widen(anchors)[anchor], options.classic)
    iou = box_iou(predicted, boxes.to(predicted.dtype), options.iou, "xywh")
    box_loss = (1 - iou).mean() if len(iou) else iou.sum()

    cells = ((image % batch * per_level + anchor) * height + y) * width + x
    wanted = _objectness_targets(cells, iou.detach(), objectness.numel(), options).view_as(objectness)
    objectness_loss = _mean_bce(objectness, wanted, options.obj_pw, options.fl_gamma)

    class_loss = torch.zeros_like(box_loss)
    if channels > 6 and len(iou):
        wanted = F.one_hot(label % (channels - 5), channels - 5).to(matched.dtype)
        wanted = wanted * (1 - options.label_smoothing) + options.label_smoothing / 2
        class_loss = _mean_bce(matched[:, 5:], wanted, options.cls_pw, options.fl_gamma)
    return torch.stack([box_loss, objectness_loss, class_loss])


def detection_loss(
    predictions: Sequence[Tensor], targets: Tensor, anchors: Tensor, balance: Tensor, options: LossOptions
) -> tuple[Tensor, Tensor]:
    levels = [_level_losses(logits, targets, anchors[i], options) for i, logits in enumerate(predictions)]
    box, objectness, classes = torch.stack(levels, 1)
    balanced = objectness * balance.clone()
    terms = options.box * box.sum(), options.obj * balanced.sum(), options.cls * classes.sum()
    parts = torch.stack([term.reshape(()) for term in terms])
    if options.autobalance_level >= 0:
        updated = 0.9999 * balance + 0.0001 / objectness.detach()
        is_finite = (objectness.detach() + updated).isfinite().all()
        balance.copy_(torch.where(is_finite, updated / updated[options.autobalance_level], balance))
    return parts.sum(0, keepdim=True) * predictions[0].shape[0], parts.detach()
