"""From this family's predictions to boxes: by our NMS, or by an end-to-end head's threshold."""

from typing import Any

import torch
from torch import Tensor, nn

from ... import ops
from ...runtime.nms_arguments import class_mask


def passing_anchors(passes: Tensor) -> Tensor:
    """Each image's anchors that pass, in order, then enough others to make all images equally long."""
    most = max(1, int(passes.sum(1).max()))
    anchors = passes.shape[1]
    rank = torch.arange(anchors, device=passes.device) + anchors * ~passes
    return rank.topk(most, 1, largest=False).indices


def as_rows(predictions: Tensor) -> Tensor:
    """(batch, anchors, 4 + channels) as the rows that `ops.nms` takes, with an objectness of one."""
    boxes, rest = predictions.tensor_split([4], 2)
    return torch.cat([boxes, torch.ones_like(boxes[..., :1]), rest], 2)


def candidate_rows(predictions: Tensor, classes: int, threshold: float) -> Tensor:
    """`as_rows` of those anchors of a (batch, 4 + classes + extras, anchors) tensor that could be kept."""
    chosen = passing_anchors(predictions[:, 4 : 4 + classes].amax(1) > threshold)
    return as_rows(take_rows(predictions.mT, chosen))


def take_rows(rows: Tensor, chosen: Tensor) -> Tensor:
    """`rows[image, chosen[image]]` for each image."""
    return rows[torch.arange(len(rows), device=rows.device)[:, None], chosen]


def confident(ranked: Tensor, classes: int, options: dict[str, Any]) -> ops.PaddedBoxes:
    """Those of an end-to-end head's (batch, rows, 6) best boxes that pass the threshold and class filter."""
    passes = ranked[..., 4] > options["conf_thres"]
    if (wanted := class_mask(options["classes"], classes, ranked.device)) is not None:
        passes &= wanted[ranked[..., 5].long()] != 0
    order = passes.int().argsort(dim=1, descending=True, stable=True)[:, : options["max_det"]]
    is_box = passes.gather(1, order)
    boxes = torch.where(is_box[..., None], take_rows(ranked, order).float(), 0)
    return ops.PaddedBoxes(boxes, is_box.sum(1, dtype=torch.int32))


def detections(head: nn.Module, output: Any, options: dict[str, Any]) -> list[Tensor]:
    """The boxes in what a model with this head returns in evaluation mode."""
    predictions, classes = output[0] if isinstance(output, tuple | list) else output, int(head.nc)  # type: ignore[arg-type]
    axis, size = (2, 6) if head.end2end else (1, 4 + classes)
    if not (isinstance(predictions, Tensor) and predictions.dim() == 3 and predictions.shape[axis] == size):
        raise ValueError("detect needs the model to return its head's predictions first")
    if head.end2end:
        return confident(predictions, classes, options).unpadded()
    return ops.nms(as_rows(predictions.mT), **options).unpadded()
