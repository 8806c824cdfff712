"""Runs upstream's `non_max_suppression` on the fused op, in every module that has imported it."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ....ops.nms import OP, non_max_suppression
from ...suppression import require_span, rounded_down, swap_nms
from ...swapping import require, require_kernel
from .. import versions

_SMALLEST_SIDE = 2  # in pixels, for the versions that filter by size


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
    if traits.takes_tuple and isinstance(prediction, (list, tuple)):
        prediction = prediction[0]
    require_kernel(OP, prediction)
    require(not (prediction.requires_grad and torch.is_grad_enabled()), "its result needs a gradient")
    require(multi_label in (False, True) and 0 <= iou_thres <= 1, "an argument is out of range")
    if traits.filters_sizes:
        sides = prediction[..., 2:4]
        prediction[..., 4].masked_fill_(((sides < _SMALLEST_SIDE) | (sides > traits.class_offset)).any(-1), 0)
    if prediction.is_cpu:
        iou_thres = rounded_down(iou_thres)
    found = non_max_suppression(prediction, conf_thres, iou_thres, classes, agnostic, multi_label, *rest)
    if not agnostic:
        require_span(found, traits.class_offset)
    return found


def install(module: ModuleType) -> None:
    swap_nms(module, versions.NMS, suppress)
