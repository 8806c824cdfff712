"""Fused kernels that swap into YOLOv5: `model = yolo_kernels.patch(model)`."""

from . import models, ops
from .patching import ComputeLoss, explain, patch, unpatch

__all__ = ["ComputeLoss", "explain", "models", "ops", "patch", "unpatch"]
