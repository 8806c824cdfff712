"""Finds the functions that a module would run, and matches them with the known versions."""

from typing import Any

from torch import nn

from ...models.head import Detect
from ...models.model import DetectionModel
from ..swapping import running
from . import versions


def _is_ours(function: Any, kind: type) -> bool:
    return getattr(function, "__module__", None) == kind.__module__


def head_traits(module: nn.Module) -> versions.HeadTraits | None:
    forward = running(module, "forward")
    if _is_ours(forward, Detect):
        return versions.HEAD.match(forward)
    traits = versions.HEAD.match(forward, running(module, "_make_grid"))
    return traits if traits and traits.anchors != "own" else None


def loop_of(model: nn.Module) -> Any:
    """The method that runs the layers. It got its underscore just before v6.0."""
    return running(model, "_forward_once") or running(model, "forward_once")


def has_known_loop(model: nn.Module) -> bool:
    """Whether `model(images)` only runs the layers in `model.model`, and returns the last one's output."""
    forward, loop = running(model, "forward"), loop_of(model)
    is_mixed = _is_ours(forward, DetectionModel) != _is_ours(loop, DetectionModel)
    return not is_mixed and bool(versions.MODEL_LOOP.match(forward, loop))
