"""Runs upstream's `ComputeLoss.build_targets`, detection's or segmentation's, on the fused op."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .... import ops
from ....ops.build_targets import OP
from ....runtime.target_checks import status_for
from ...swapping import Declined, require, require_kernel, require_numbers, swap
from .. import versions

_ANY_CLASS = 2**24  # target building passes classes on, whatever the model's are


def check_matching(criterion: Any, p: Any, targets: Tensor) -> None:
    """Decline unless upstream would match in float32, on the targets' device, with all of the anchors."""
    anchors = criterion.anchors
    require_kernel(OP, targets, anchors)
    require_numbers(criterion.hyp["anchor_t"])
    require(not targets.requires_grad, "the targets need a gradient")
    is_float32 = (
        targets.dtype == torch.get_default_dtype() == torch.float32 and anchors.dtype != torch.float64
    )
    require(is_float32, "it would not match targets in float32")
    require(
        anchors.shape == (criterion.nl, criterion.na, 2)
        and len(p) >= criterion.nl
        and getattr(criterion, "device", targets.device) == targets.device,
        "its levels, anchors and device do not agree",
    )


def decline_bad_rows(targets: Tensor) -> None:
    """Call it after waiting for a GPU, which has by then reported any bad row."""
    try:
        status_for(targets.device).before_launch()
    except ValueError:
        raise Declined("the fused op does not take one of the targets") from None


def _mask_numbers(criterion: Any, targets: Tensor) -> Tensor:
    """With `overlap`, an image's masks count from 1. Upstream assumes that the rows are sorted by image."""
    rows = torch.arange(len(targets), device=targets.device)
    if not criterion.overlap:
        return rows
    images = targets[:, 0].sort().values
    require(bool(((images >= 0) & (images.frac() == 0)).all()), "an image index is negative or not whole")
    return rows - torch.searchsorted(images, images) + 1


def build_targets(traits: versions.TargetTraits, _: Any, criterion: Any, p: Any, targets: Tensor) -> Any:
    check_matching(criterion, p, targets)
    anchors, sizes = criterion.anchors, [p[level].shape[2:4] for level in range(criterion.nl)]
    numbered = targets
    if traits.has_masks:  # the op carries the row numbers through in the place of the classes
        numbered, masks = targets.clone(), _mask_numbers(criterion, targets)
        numbered[:, 1] = torch.arange(len(targets), device=targets.device)
    matches = ops.build_targets(
        numbered, anchors.detach(), sizes, len(p[0]), _ANY_CLASS, criterion.hyp["anchor_t"]
    )
    counts = matches.counts.tolist()
    decline_bad_rows(targets)

    levels = []
    for level, count in enumerate(counts):
        # Each result is a tensor of its own, since an edited loss may change one in place.
        image, anchor, y, x, label = (column.long() for column in matches.indices[level, :count].unbind(1))
        results = [label, matches.boxes[level, :count].clone(), (image, anchor, y, x), anchors[level][anchor]]
        if traits.has_masks:
            rows, grid = targets[label], targets.new_tensor(sizes[level][::-1] * 2)
            results[0] = rows[:, 1].long()
            results += [masks[label], rows[:, 2:] * grid / grid]  # it rounds as upstream's round trip does
        levels.append(results)
    return tuple(map(list, zip(*levels, strict=True)))


def install(module: ModuleType) -> None:
    swap(module.ComputeLoss, "build_targets", "target building", versions.TARGETS, build_targets)
