"""From the last maps of a head's branch to its logits and predictions, as PyTorch's operators."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Levels(NamedTuple):
    """The output of one branch, in any layout."""

    boxes: Sequence[Tensor]
    """Each level's (batch, 4 * bins, height, width)."""
    scores: Sequence[Tensor]
    """Each level's (batch, classes, height, width)."""

    @staticmethod
    def of(maps: Sequence[Tensor]) -> "Levels":
        return Levels(maps[: len(maps) // 2], maps[len(maps) // 2 :])


def joined(maps: Sequence[Tensor]) -> Tensor:
    """The levels side by side: (batch, channels, anchors)."""
    return torch.cat([x.flatten(2) for x in maps], 2)


class LazyLogits(dict[str, Any]):
    """Stands for what a branch returns in training. The fused loss reads `levels`, and so joins nothing."""

    def __init__(self, levels: Levels) -> None:
        self.levels = levels

    def __missing__(self, key: str) -> Any:
        boxes, scores = self.levels
        # A loss reads only the sizes and the dtype of the features.
        self.update(boxes=joined(boxes), scores=joined(scores), feats=list(boxes))
        return dict(self)[key]


def grids_of(maps: Sequence[Tensor]) -> tuple[tuple[int, int], ...]:
    return tuple((x.shape[2], x.shape[3]) for x in maps)


def anchor_table(grids: Sequence[tuple[int, int]], strides: Tensor) -> Tensor:
    """(3, anchors): each anchor's x and y in cells, and its stride."""
    tables = []
    for (height, width), stride in zip(grids, strides.float().unbind(), strict=True):
        x, y = (
            torch.arange(side, device=strides.device, dtype=torch.float32) + 0.5 for side in (width, height)
        )
        tables.append(torch.stack(torch.broadcast_tensors(x, y[:, None], stride)).flatten(1))
    return torch.cat(tables, 1)


def decode_boxes(logits: Tensor, bins: Tensor | None, anchors: Tensor, as_corners: bool) -> Tensor:
    """(batch, 4, anchors) in pixels, from (batch, 4 * bins, anchors) and an `anchor_table`.

    A box is four distances from its anchor. Each is the mean of `bins` under a softmax, or without them, the
    logit itself. The arithmetic is in float32 or wider.
    """
    distances = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if bins is not None:
        with torch.autocast(logits.device.type, enabled=False):
            weights = distances.unflatten(1, (4, -1)).softmax(2)
            distances = (bins.view(1, -1).to(weights.dtype) @ weights).squeeze(2)
    centres, strides = anchors[..., :2, :], anchors[..., 2:, :]
    low, high = centres - distances[:, :2], centres + distances[:, 2:]
    return torch.cat([low, high] if as_corners else [(low + high) / 2, high - low], 1) * strides
