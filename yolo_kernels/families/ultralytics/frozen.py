"""A known head with constant weights: from the last maps of its branch to predictions, or to boxes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...reference.decode_distances import anchor_table, decode_boxes
from .head import bins_of, strides_on
from .logits import Levels, grids_of
from .selection import as_rows, confident, passing_anchors, take_rows

_MARGIN = 0.01  # under the threshold's logit, for the sigmoid's rounding. NMS applies the exact threshold


def _by_anchor(maps: Sequence[Tensor]) -> list[Tensor]:
    """Each level as (batch, anchors, channels), which is how a plan's outputs lie in memory."""
    return [x.flatten(2).mT for x in maps]


def _best_logits(scores: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.amax(2) for x in _by_anchor(scores)], 1)


def _gathered(maps: Sequence[Tensor], chosen: Tensor) -> Tensor:
    """(batch, chosen, channels), without joining the levels first."""
    first, *others = _by_anchor(maps)
    start = first.shape[1]
    rows = take_rows(first, chosen.clamp(max=start - 1))
    for level in others:
        own = take_rows(level, (chosen - start).clamp(0, level.shape[1] - 1))
        rows = torch.where((chosen >= start)[..., None], own, rows)
        start += level.shape[1]
    return rows


class FrozenDetect:
    """Where few anchors can matter, it chooses them by their logits and decodes only those."""

    def __init__(self, head: Any) -> None:
        self._head, self._bins = head, bins_of(head)
        self._as_corners = bool(head.end2end or head.xyxy)
        self._table = lambda grids, device: anchor_table(grids, strides_on(head, device))
        self._cached_table = functools.lru_cache(64)(self._table)

    def _anchors(self, levels: Levels) -> Tensor:
        """A CUDA graph must not read a tensor that a cache may free, so it computes its own."""
        first = levels.boxes[0]
        return (self._cached_table if first.is_cpu else self._table)(grids_of(levels.boxes), first.device)

    def _decode_some(self, levels: Levels, chosen: Tensor) -> Tensor:
        """(batch, chosen, 4 + classes)."""
        boxes, scores = (_gathered(maps, chosen) for maps in levels)
        anchors = self._anchors(levels)[:, chosen].transpose(0, 1)
        boxes = decode_boxes(boxes.mT, self._bins, anchors, self._as_corners)
        return torch.cat([boxes.mT.to(scores.dtype), scores.sigmoid()], 2)

    def decoded(self, features: Sequence[Tensor], threshold: float | None = None) -> Tensor:
        levels, head = Levels.of(features), self._head
        if head.end2end:
            best = _best_logits(levels.scores)
            return head.postprocess(
                self._decode_some(levels, best.topk(min(head.max_det, best.shape[1])).indices)
            )
        strides = strides_on(head, features[0].device)
        return ops.decode_distances(*levels, grids_of(levels.boxes), strides, self._bins, self._as_corners)

    def boxes(self, features: Sequence[Tensor], options: dict[str, Any]) -> ops.PaddedBoxes:
        levels, threshold = Levels.of(features), options["conf_thres"]
        if self._head.end2end:
            return confident(self.decoded(features), self._head.nc, options)
        # On a GPU, counting the anchors that pass would make the host wait.
        if not (features[0].is_cpu and features[0].dtype == torch.float32 and 0 < threshold < 0.99):
            return ops.nms(as_rows(self.decoded(features).mT), **options)
        passes = _best_logits(levels.scores) > math.log(threshold / (1 - threshold)) - _MARGIN
        return ops.nms(as_rows(self._decode_some(levels, passing_anchors(passes))), **options)
