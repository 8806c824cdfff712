"""The families that `patch` and `freeze` know. Those that `run` knows are in `TRIGGERS`."""

from torch import nn

from .family import Detections, Family
from .ultralytics import engine
from .ultralytics.family import ULTRALYTICS
from .yolov5.family import YOLOV5

FAMILIES = YOLOV5, ULTRALYTICS


def is_stateless(module: nn.Module) -> bool:
    return any(family.is_stateless(module) for family in FAMILIES)


def is_head(module: nn.Module) -> bool:
    return any(family.is_head(module) for family in FAMILIES)


def last_head(model: nn.Module) -> tuple[Family, nn.Module] | None:
    for family in FAMILIES:
        if (head := family.last_head(model)) is not None:
            return family, head
    return None


def network_in(model: nn.Module) -> nn.Module:
    """The model itself, or the network of an object that trains and runs one, such as `ultralytics.YOLO`."""
    return engine.network_of(model) if engine.is_driver(model) else model


def detections(head: nn.Module) -> Detections | None:
    return next((family.detections for family in FAMILIES if family.is_head(head)), None)
