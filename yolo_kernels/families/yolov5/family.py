"""This family's entry in the registry."""

from torch import nn

from ..family import Family
from . import head, is_stateless
from .compiling import make_traceable
from .frozen.head import FrozenDetect


def _prepare(module: nn.Module) -> None:
    (head.switch_on if head.is_head(module) else make_traceable)(module)


def _freeze_head(module: nn.Module) -> FrozenDetect | None:
    params = head.describe(module)
    return None if params is None else FrozenDetect(params)


YOLOV5 = Family(
    is_stateless, head.is_head, _prepare, head.last_head, head.redirected, head.obstacle, _freeze_head
)
