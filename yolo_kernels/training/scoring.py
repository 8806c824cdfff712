"""A model's mean average precision on a split, by COCO's rules as faster-coco-eval implements them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from faster_coco_eval import COCO, COCOeval_faster

from .. import freeze, models, non_max_suppression
from ..data.batches import ScoringBatches, load
from ..data.dataset import Split
from ..terminal import track
from .options import largest_stride

NMS_DEFAULTS: Mapping[str, Any] = {"conf_thres": 0.001, "iou_thres": 0.6, "max_det": 300}


class Score(NamedTuple):
    name: str
    boxes: int
    map50: float
    map50_95: float


@torch.no_grad()
def detect(
    model: models.DetectionModel,
    split: Split,
    batch_size: int,
    workers: int,
    nms: Mapping[str, Any] = NMS_DEFAULTS,
    augment: bool = False,
    use_frozen: bool = False,
) -> list[numpy.ndarray]:
    """For each picture, rows of left, top, right, bottom, confidence and class. Corners are fractions."""
    weight = next(model.parameters())
    batches = ScoringBatches(split, batch_size, largest_stride(model))
    loaded = load(batches, range(len(batches)), workers, weight.device)
    frozen = freeze(model) if use_frozen and not augment else None
    found, settings = {}, {"multi_label": True, "agnostic": len(split.names) == 1, **nms}
    for images, (indices, places) in track(loaded, "Scoring", len(batches)):
        if frozen:
            kept = frozen.detect(images, **settings)
        else:
            kept = non_max_suppression(model(images.to(weight.dtype), augment=augment), **settings)
        for index, place, boxes in zip(indices, places, kept, strict=True):
            rows = found[index] = boxes.cpu().numpy()
            rows[:, :4] = ((rows[:, :4] - numpy.tile(place[:2], 2)) / numpy.tile(place[2:], 2)).clip(0, 1)
            if len(split.names) == 1:
                rows[:, 5] = 0
    return [found[index] for index in range(len(split))]


def score(
    detections: Sequence[numpy.ndarray], labels: Sequence[numpy.ndarray], names: Sequence[str]
) -> list[Score]:
    """The mean over the classes that have labels, named "all", and then each of those classes."""
    truth = [numpy.column_stack([rows[:, 1:], numpy.ones(len(rows)), rows[:, 0]]) for rows in labels]
    evaluation = COCOeval_faster(_as_coco(truth, names), _as_coco(detections, names), "bbox")
    evaluation.params.maxDets = [max(1, *map(len, detections))]
    evaluation.params.areaRng, evaluation.params.areaRngLbl = [[0, 1]], ["all"]
    evaluation.evaluate()
    evaluation.accumulate()

    # The library's precisions go by IoU threshold, recall, class, area and number of detections.
    averages = evaluation.eval["precision"][..., 0, 0].mean(1).T
    counts = numpy.bincount(numpy.concatenate(labels)[:, 0].astype(int), minlength=len(names))
    rows = [("all", counts.sum(), averages[counts > 0].mean(0)), *zip(names, counts, averages, strict=True)]
    return [Score(name, int(boxes), float(row[0]), float(row.mean())) for name, boxes, row in rows if boxes]


def _as_coco(pictures: Sequence[numpy.ndarray], names: Sequence[str]) -> COCO:
    """Boxes stay fractions of their picture, since stretching an axis does not change an IoU."""
    annotations: list[dict[str, Any]] = []
    for index, rows in enumerate(pictures):
        for left, top, right, bottom, confidence, category in rows.tolist():
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": index,
                    "category_id": int(category),
                    "bbox": [left, top, right - left, bottom - top],
                    "area": (right - left) * (bottom - top),
                    "score": confidence,
                    "iscrowd": 0,
                }
            )
    return COCO(
        {
            "images": [{"id": index} for index in range(len(pictures))],
            "categories": [{"id": index, "name": name} for index, name in enumerate(names)],
            "annotations": annotations,
        }
    )
