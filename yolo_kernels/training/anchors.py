"""Replaces a model's anchors when they do not suit the data."""

import numpy
import torch
from scipy.cluster.vq import kmeans

from .. import models
from ..data.dataset import Split
from ..terminal import say

_ENOUGH_COVERAGE = 0.98
_MOST_BOXES = 20_000


def fit_anchors(model: models.DetectionModel, split: Split) -> None:
    """If over 2% of the boxes match no anchor, take k-means centres of the boxes' sizes instead."""
    head, limit = model.head, model.hyp["anchor_t"]
    random = numpy.random.default_rng(0)
    sizes = numpy.concatenate(
        [
            (labels[:, 3:] - labels[:, 1:3]) * size * split.image_size / max(size)
            for labels, size in zip(split.labels, split.sizes, strict=True)
        ]
    )
    sizes = random.permutation(sizes)[:_MOST_BOXES].clip(min=1)
    current = (head.anchors * head.stride[:, None, None]).reshape(-1, 2).numpy()
    before = _coverage(sizes, current, limit) if current.all() else 0  # a placeholder has a side of 0
    if before >= _ENOUGH_COVERAGE:
        return

    # Matching goes by ratios, hence the logarithms. Jitter gives distinct centres from boxes all alike.
    points = numpy.log(numpy.resize(sizes, (max(len(sizes), 10 * len(current)), 2)))
    centres = numpy.exp(kmeans(points + random.normal(0, 0.05, points.shape), len(current), seed=random)[0])
    centres = numpy.resize(centres, current.shape)  # k-means drops a centre that ends up with no points
    if (after := _coverage(sizes, centres, limit)) > before:
        levels = torch.from_numpy(centres[centres.prod(1).argsort()]).reshape(head.anchors.shape)
        head.anchors.copy_(levels[head.stride.argsort().argsort()] / head.stride[:, None, None])
        say(f"New anchors match {after:.1%} of the boxes, where the model's own matched {before:.1%}")


def _coverage(sizes: numpy.ndarray, anchors: numpy.ndarray, limit: float) -> float:
    ratios = sizes[:, None] / anchors
    return float((numpy.maximum(ratios, 1 / ratios).max(2).min(1) < limit).mean())
