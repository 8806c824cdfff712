"""From the last maps of a head's branch to its logits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...reference.decode_distances import joined


class Levels(NamedTuple):
    """The output of one branch, in any layout."""

    boxes: Sequence[Tensor]
    """Each level's (batch, 4 * bins, height, width)."""
    scores: Sequence[Tensor]
    """Each level's (batch, classes, height, width)."""

    @staticmethod
    def of(maps: Sequence[Tensor]) -> "Levels":
        return Levels(maps[: len(maps) // 2], maps[len(maps) // 2 :])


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
