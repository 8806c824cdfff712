"""`patch` and `unpatch`."""

from typing import TypeVar

from torch import nn

from ..capture.wrapping import SWITCH, wrap
from ..families.yolov5 import head
from . import detector
from .blocks import fusion_of

Model = TypeVar("Model", bound=nn.Module)


def modules_of(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    return list(model.named_modules())


def patch(model: Model, recompute: bool | None = None) -> Model:
    """Make a model's Conv, Bottleneck, SPP, SPPF and Detect blocks run on the fused ops, and return it.

    It works in place. Blocks are recognised by what they compute, not by their names, and the others are
    left alone. Modules, parameters and state-dict keys stay as they are.
    `explain` tells what runs where.

    With `recompute`, a detector keeps only its convolutions' outputs for the backward pass. By default it
    does so where that costs no time. Patching again without the argument leaves an earlier choice as it is.
    """
    if recompute and not any(detector.is_detector(module) for _, module in modules_of(model)):
        raise ValueError(
            f"recompute needs a YOLOv5 or YOLOv3 detector, but {type(model).__name__} holds none"
        )
    for _, module in modules_of(model):
        for name in ("forward", "forward_fuse"):
            if fusion := fusion_of(getattr(type(module), name, None)):
                wrap(module, name, fusion.attempt)
        if head.is_head(module):
            head.switch_on(module)
        if detector.is_detector(module):
            detector.switch_on(module, recompute)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, in place, and return the model."""
    for _, module in modules_of(model):
        vars(module).pop(SWITCH, None)
        detector.forget(module)
    return model
