"""The loss of the anchor-free heads: task-aligned assignment, CIoU, class BCE, and DFL or L1."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.arguments import MAX_LEVELS
from ..reference import task_aligned_loss as reference
from ..reference.task_aligned_loss import AlignedLossOptions, Logits
from ..runtime.checks import ArgumentError, ArgumentTypeError, check_floating
from ..runtime.target_checks import INDEX_LIMIT, check_rows, check_target_shape

# The kernels' limits, as in csrc/math/aligned_loss.h. Beyond them the reference runs.
MOST_BINS = 64
MOST_CLAIMS = 256


class AlignedCall(NamedTuple):
    """The checked arguments that follow the logits, in the order that the reference takes them."""

    targets: Tensor
    grids: list[tuple[int, ...]]
    strides: list[float]
    options: AlignedLossOptions


def task_aligned_loss(
    boxes: Logits,
    scores: Logits,
    targets: Tensor,
    grids: Sequence[Sequence[int]],
    strides: Sequence[float],
    options: AlignedLossOptions = AlignedLossOptions(),  # noqa: B008
) -> tuple[Tensor, Tensor]:
    """The box, class and distance losses times the batch size, shape (3,), and the same without it, detached.

    Args:
        boxes: (batch, 4 * bins, anchors) logits, or a list of each level's (batch, 4 * bins, height, width).
        scores: (batch, classes, anchors) logits, or such a list.
        targets: (rows, 6): image, class and a normalised xywh box. Rows of zero size match nothing.
        grids: Each level's (height, width).
        strides: Each level's pixels per cell. The image's size is the first grid's times the first stride.
        options: The gains and other settings.

    Raises:
        ValueError: A row of `targets` is bad. On a GPU it is skipped, and a later call raises.
    """
    call = AlignedCall(targets, [tuple(grid) for grid in grids], [float(step) for step in strides], options)
    _check_levels(call)
    box_maps, score_maps = _checked_maps("boxes", boxes, call), _checked_maps("scores", scores, call)
    first, (images, channels), classes = box_maps[0], box_maps[0].shape[:2], score_maps[0].shape[1]
    check_floating("scores", score_maps[0], first.device)
    if channels % 4 or score_maps[0].shape[0] != images:
        raise ArgumentError(
            "boxes must have 4 * bins channels and the batch size of scores, but they are "
            f"{tuple(first.shape)} and {tuple(score_maps[0].shape)}"
        )
    check_target_shape(targets, first.device)
    _check_options(options, classes, first.device)

    check_rows(targets, images, classes)
    return reference.task_aligned_loss(box_maps, score_maps, *call)


def _check_levels(call: AlignedCall) -> None:
    grids, strides = call.grids, call.strides
    if not 1 <= len(grids) <= MAX_LEVELS or any(len(grid) != 2 or min(grid) < 1 for grid in grids):
        raise ArgumentError(f"grids must be 1 to {MAX_LEVELS} positive (height, width) pairs, not {grids}")
    if len(strides) != len(grids) or not all(0 < stride < math.inf for stride in strides):
        raise ArgumentError(f"strides must be {len(grids)} positive numbers, one per level, not {strides}")


def _checked_maps(name: str, logits: Any, call: AlignedCall) -> list[Tensor]:
    """`logits` as a list: of the one tensor that holds every level, or of each level's map."""
    anchors = sum(height * width for height, width in call.grids)
    if isinstance(logits, Tensor):
        maps, sizes = [logits], [(anchors,)]
    elif isinstance(logits, list | tuple) and len(logits) == len(call.grids):
        maps, sizes = list(logits), list[Any](call.grids)
    else:
        raise ArgumentTypeError(
            f"{name} must be a tensor, or a list of {len(call.grids)} maps, one per level"
        )
    check_floating(name, maps[0])
    for level, size in zip(maps, sizes, strict=True):
        check_floating(name, level, maps[0].device)
        if level.shape[2:] != size or level.shape[:2] != maps[0].shape[:2] or 0 in level.shape:
            raise ArgumentError(
                f"for grids of {call.grids}, {name} must be not empty, and (batch, channels, {anchors}) or each "
                f"level's (batch, channels, height, width); not {[tuple(x.shape) for x in maps]}"
            )
    if max(maps[0].shape[0] * anchors, maps[0].shape[1]) > INDEX_LIMIT:
        raise ArgumentError(f"{name} must have no more than {INDEX_LIMIT} anchors in a batch, or channels")
    return maps


def _check_options(options: AlignedLossOptions, classes: int, device: torch.device) -> None:
    for name, count in (("topk", options.topk), ("topk2", 1 if options.topk2 is None else options.topk2)):
        if not isinstance(count, int) or count < 1:
            raise ArgumentError(f"{name} must be a positive integer, not {count!r}")
    if not (0 <= options.alpha < math.inf and 0 < options.beta < math.inf):
        raise ArgumentError(
            f"alpha must be 0 or more and beta above 0, not {options.alpha} and {options.beta}"
        )
    for name, side in (("grown_side", options.grown_side), ("tiny_side", options.tiny_side)):
        if side is not None and not 0 <= side < math.inf:
            raise ArgumentError(f"{name} must be None or a number of pixels, not {side}")
    for name, gain in (("box", options.box), ("cls", options.cls), ("dfl", options.dfl)):
        if isinstance(gain, Tensor) and gain.numel() != 1:
            raise ArgumentError(f"{name} must be one number, not {tuple(gain.shape)}")
    if (weights := options.class_weights) is not None:
        check_floating("class_weights", weights, device)
        if weights.numel() != classes:
            raise ArgumentError(f"class_weights must be {classes} weights, not {tuple(weights.shape)}")
