"""The YOLOv5 and YOLOv3 family in plain PyTorch, with upstream's state-dict keys and file formats."""

from . import boxes
from .architectures import NAMES
from .blocks import C3, SPP, SPPF, Bottleneck, Concat, Conv
from .checkpoint import load, load_training_state, save
from .head import Detect
from .model import DetectionModel, build

__all__ = [
    "C3",
    "NAMES",
    "SPP",
    "SPPF",
    "Bottleneck",
    "Concat",
    "Conv",
    "Detect",
    "DetectionModel",
    "boxes",
    "build",
    "load",
    "load_training_state",
    "save",
]
