"""The families that `patch` and `freeze` know. Those that `run` knows are in `TRIGGERS`."""

from torch import nn

from .family import Family
from .yolov5.family import YOLOV5

FAMILIES = (YOLOV5,)


def is_stateless(module: nn.Module) -> bool:
    return any(family.is_stateless(module) for family in FAMILIES)


def is_head(module: nn.Module) -> bool:
    return any(family.is_head(module) for family in FAMILIES)


def last_head(model: nn.Module) -> tuple[Family, nn.Module] | None:
    for family in FAMILIES:
        if (head := family.last_head(model)) is not None:
            return family, head
    return None
