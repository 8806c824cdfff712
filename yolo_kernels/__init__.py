"""Fused kernels that swap into YOLOv5: `model = yolo_kernels.patch(model)`."""

from . import models, ops
from .ops.nms import non_max_suppression
from .patching import ComputeLoss, explain, patch, unpatch

__all__ = ["ComputeLoss", "explain", "models", "non_max_suppression", "ops", "patch", "unpatch"]
