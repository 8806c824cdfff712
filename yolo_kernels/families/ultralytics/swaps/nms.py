"""Runs the package's `non_max_suppression` on the fused op."""

import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ....ops.nms import OP, non_max_suppression
from ....reference.nms import MOST_CANDIDATES
from ...fingerprints import Unpatched
from ...suppression import require_span, rounded_down, swap_nms
from ...swapping import require, require_kernel
from .. import scope, versions
from ..selection import candidate_rows

_IS_TORCHVISION_UNPATCHED = Unpatched("torchvision.ops.nms")


def suppress(
    _: Any,
    stock: Any,
    prediction: Any,
    conf_thres: float,
    iou_thres: float,
    classes: Any,
    agnostic: bool,
    multi_label: bool,
    max_det: int,
    nc: int,
    _time_limit: float,
    max_nms: int,
    max_wh: int,
    rotated: bool,
    end2end: bool,
    return_idxs: bool,
) -> list[Tensor]:
    if isinstance(prediction, (list, tuple)):
        prediction = prediction[0]
    require(not end2end and prediction.shape[-1] != 6, "an end-to-end head's boxes need no suppression")
    require(not rotated, "its boxes are rotated")
    require(not return_idxs, "it must return the anchors' numbers too")
    require(max_nms == MOST_CANDIDATES, f"its `max_nms` is not {MOST_CANDIDATES}")
    require_kernel(OP, prediction)
    require(not (prediction.requires_grad and torch.is_grad_enabled()), "its result needs a gradient")
    require(
        prediction.dim() == 3 and prediction.numel() and multi_label in (False, True) and 0 <= iou_thres <= 1,
        "an argument is empty or out of range",
    )
    if "torchvision" in sys.modules:  # the package uses it only then
        require(_IS_TORCHVISION_UNPATCHED(), "torchvision's NMS has been patched")
        iou_thres = rounded_down(iou_thres) if prediction.is_cpu else iou_thres
    else:
        require(versions.NMS.match(stock.__globals__["TorchNMS"].nms), "`TorchNMS` is not a known version")
    nc = nc or prediction.shape[1] - 4
    rows, extras = candidate_rows(prediction, nc, conf_thres), prediction.shape[1] - 4 - nc
    found = non_max_suppression(
        rows, conf_thres, iou_thres, classes, agnostic, multi_label, (), max_det, extras
    )
    if not agnostic:
        require_span(found, max_wh)
    return found


def install(module: ModuleType) -> None:
    swap_nms(module, versions.NMS, suppress, is_on=scope.is_on)
