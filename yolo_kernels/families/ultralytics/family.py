"""This family's entry in the registry."""

from torch import nn

from ..family import Family
from . import attention, head, recognition, selection
from .frozen import FrozenDetect
from .swaps import loss


def _prepare(module: nn.Module) -> None:
    for part in (head, attention, loss):
        part.prepare(module)


ULTRALYTICS = Family(
    is_stateless=recognition.is_stateless,
    is_head=recognition.is_known_head,
    prepare=_prepare,
    last_head=head.last_head,
    redirected=head.redirected,
    head_obstacle=head.obstacle,
    freeze_head=lambda module: None if head.obstacle(module) else FrozenDetect(module),
    head_maps=head.deciding_maps,
    detections=selection.detections,
)
