"""The logits of an anchor-free head, as the ops take them: in one tensor, or as each level's map."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..kernels.arguments import MAX_LEVELS
from .checks import ArgumentError, ArgumentTypeError, check_floating
from .dispatch import KERNEL_DTYPES, is_traced
from .layout import conform, prefers_channels_last
from .target_checks import INDEX_LIMIT

MOST_BINS = 64  # as in csrc/math/anchor_free.h. Beyond it the reference runs


def checked_logits(
    boxes: Any, scores: Any, grids: list[tuple[int, ...]]
) -> tuple[list[Tensor], list[Tensor]]:
    """Each as a list: of the one tensor that holds every level, or of each level's map."""
    if not 1 <= len(grids) <= MAX_LEVELS or any(len(grid) != 2 or min(grid) < 1 for grid in grids):
        raise ArgumentError(f"grids must be 1 to {MAX_LEVELS} positive (height, width) pairs, not {grids}")
    box_maps, score_maps = _checked_maps("boxes", boxes, grids), _checked_maps("scores", scores, grids)
    first = box_maps[0]
    check_floating("scores", score_maps[0], first.device)
    if first.shape[1] % 4 or score_maps[0].shape[0] != first.shape[0]:
        raise ArgumentError(
            "boxes must have 4 * bins channels and the batch size of scores, but they are "
            f"{tuple(first.shape)} and {tuple(score_maps[0].shape)}"
        )
    return box_maps, score_maps


def _checked_maps(name: str, logits: Any, grids: list[tuple[int, ...]]) -> list[Tensor]:
    anchors = sum(height * width for height, width in grids)
    if isinstance(logits, Tensor):
        maps, sizes = [logits], [(anchors,)]
    elif isinstance(logits, (list, tuple)) and len(logits) == len(grids):
        maps, sizes = list(logits), list[Any](grids)
    else:
        raise ArgumentTypeError(f"{name} must be a tensor, or a list of {len(grids)} maps, one per level")
    check_floating(name, maps[0])
    for level, size in zip(maps, sizes, strict=True):
        check_floating(name, level, maps[0].device)
        if level.shape[2:] != size or level.shape[:2] != maps[0].shape[:2] or 0 in level.shape[1:]:
            raise ArgumentError(
                f"for grids of {grids}, {name} must be not empty, and (batch, channels, {anchors}) "
                f"or each level's (batch, channels, height, width); not {[tuple(x.shape) for x in maps]}"
            )
    if max(maps[0].shape[0] * anchors, maps[0].shape[1]) > INDEX_LIMIT:
        raise ArgumentError(f"{name} must have no more than {INDEX_LIMIT} anchors in a batch, or channels")
    return maps


def kernels_can_read(maps: Sequence[Tensor]) -> bool:
    """`maps` holds the boxes, and then the scores."""
    are_plain = all(level.dtype in KERNEL_DTYPES and not is_traced(level) for level in maps)
    return are_plain and maps[0].shape[1] <= 4 * MOST_BINS


def with_even_cells(maps: Sequence[Tensor]) -> list[Tensor]:
    """Kernels need a map's cells to be equally far apart."""
    return [conform(x, prefers_channels_last(x)) if x.dim() == 4 else x for x in maps]
