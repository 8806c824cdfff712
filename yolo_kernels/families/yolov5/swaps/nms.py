"""Runs upstream's `non_max_suppression` on the fused op, in every module that has imported it."""

import sys
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....ops.nms import OP, non_max_suppression
from ...swapping import require, require_kernel, swap
from .. import versions

_NAME = "non_max_suppression"
_SMALLEST_SIDE = 2  # in pixels, for the versions that filter by size


def _rounded_down(threshold: float) -> float:
    """torchvision's CPU kernel compares a float32 IoU with the threshold in float64, and ours in float32.

    So an IoU of 3 / 5, which is 0.60000002, is above 0.6 for upstream.
    """
    nearest = np.float32(threshold)
    return float(np.nextafter(nearest, np.float32(0)) if float(nearest) > threshold else nearest)


def suppress(
    traits: versions.NmsTraits,
    _: Any,
    prediction: Any,
    conf_thres: float,
    iou_thres: float,
    classes: Any,
    agnostic: bool,
    multi_label: bool,
    *rest: Any,
) -> list[Tensor]:
    if traits.takes_tuple and isinstance(prediction, list | tuple):
        prediction = prediction[0]
    require_kernel(OP, prediction)
    require(not (prediction.requires_grad and torch.is_grad_enabled()), "its result needs a gradient")
    require(multi_label in (False, True) and 0 <= iou_thres <= 1, "an argument is out of range")
    if traits.filters_sizes:
        sides = prediction[..., 2:4]
        prediction[..., 4].masked_fill_(((sides < _SMALLEST_SIDE) | (sides > traits.class_offset)).any(-1), 0)
    if prediction.is_cpu:
        iou_thres = _rounded_down(iou_thres)
    found = non_max_suppression(prediction, conf_thres, iou_thres, classes, agnostic, multi_label, *rest)
    # Upstream keeps classes apart by shifting their boxes, which works only while no two of the boxes that it
    # keeps are further apart than the shift.
    if not agnostic and any(map(len, found)):
        low, high = torch.cat(found)[:, :4].aminmax()
        require(high - low < traits.class_offset, f"its boxes span over {traits.class_offset} pixels")
    return found


def install(module: ModuleType) -> None:
    """Under any other name it is a reference that the program has saved, perhaps to compare with."""
    stock = vars(module)[_NAME]
    swap(module, _NAME, "NMS", versions.NMS, suppress)
    for importer in list(sys.modules.values()):
        if type(importer) is ModuleType and vars(importer).get(_NAME) is stock:
            vars(importer)[_NAME] = vars(module)[_NAME]
