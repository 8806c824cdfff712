"""Target building: every level, anchor and neighbouring cell in one call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels import loading
from ..kernels.allocation import empty
from ..kernels.arguments import MatchRule
from ..kernels.interfaces import DetectionKernels
from ..reference import build_targets as reference
from ..reference.build_targets import LARGEST_INDEX, Matches
from ..runtime.checks import ArgumentError, check_anchors, check_floating
from ..runtime.dispatch import Op, sample_values, takes_registered_op
from ..runtime.target_checks import check_rows, check_targets, launch_checked, readable


def build_targets(
    targets: Tensor,
    anchors: Tensor,
    grid_sizes: Sequence[Sequence[int]],
    batch_size: int,
    num_classes: int,
    anchor_t: float = 4.0,
    classic: bool = False,
) -> Matches:
    """Match targets to anchors and cells, in upstream's order, with no host synchronisation.

    Args:
        targets: (rows, 6): image, class and a normalised xywh box. Rows of zero size match nothing.
        anchors: (levels, anchors, 2), in each level's grid units.
        grid_sizes: Each level's (height, width).
        batch_size: The bound on image indices.
        num_classes: The bound on classes.
        anchor_t: An anchor matches a box whose sides are within this factor of its own.
        classic: YOLOv3's rule instead: on each level, the centre cell and the best anchor.

    Raises:
        ValueError: A row is bad. On a GPU it is skipped, and a later call raises.
    """
    check_floating("targets", targets)
    check_anchors(anchors, len(grid_sizes), targets.device)
    check_targets(targets, anchors)
    for size in (*grid_sizes, (batch_size, num_classes)):
        if len(size) != 2 or not (_is_count(size[0]) and _is_count(size[1])):
            raise ArgumentError(
                f"each grid size, and (batch_size, num_classes), must be two integers from 1 to "
                f"{LARGEST_INDEX}, not {tuple(size)}"
            )
    targets, anchors = readable(targets), readable(anchors)
    rule = MatchRule(batch_size, num_classes, anchor_t, classic)
    if takes_registered_op("build_targets", targets):
        heights, widths = zip(*grid_sizes, strict=True)
        return Matches(
            *torch.ops.yolo_kernels.build_targets(targets.detach(), anchors.detach(), heights, widths, *rule)
        )
    kernels = OP.kernels(targets)
    if kernels is None:
        check_rows(targets, batch_size, num_classes)
        return reference.build_targets(targets, anchors, grid_sizes, anchor_t, classic, batch_size)
    return run_forward(kernels, targets, anchors, grid_sizes, rule)


def _is_count(value: Any) -> bool:
    return not isinstance(value, float) and 0 < value <= LARGEST_INDEX


def run_forward(
    kernels: DetectionKernels | None,
    targets: Tensor,
    anchors: Tensor,
    grid_sizes: Sequence[Sequence[int]],
    rule: MatchRule,
) -> Matches:
    matches = reference.allocate_matches(targets, anchors, empty)
    if kernels is not None:
        launch_checked(kernels.build_targets, targets, targets, anchors, grid_sizes, rule, *matches)
    return matches


def sample_targets(device: torch.device) -> tuple[Tensor, Tensor]:
    """Targets for two images and three classes, and anchors for two levels."""
    targets = sample_values(device, 40, 6)
    targets[:, 0], targets[:, 1] = (2 * targets[:, 0]).floor(), (3 * targets[:, 1]).floor()
    return targets, 1 + 3 * sample_values(device, 2, 3, 2)


def _sample(device: torch.device) -> Matches:
    return build_targets(*sample_targets(device), [(6, 8), (3, 4)], 2, 3)


OP: Op[DetectionKernels] = Op("build_targets", loading.cuda, _sample)
