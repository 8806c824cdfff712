"""Under `accelerate`, patches each of upstream's models at its first call, even an unpickled one."""

import sys
import weakref
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..capture import entry
from ..capture.recorder import Recorder, is_plain
from ..capture.work import Summary
from ..capture.wrapping import Function, wrap
from ..families.verdicts import tell
from ..kernels.loading import REFERENCE
from ..runtime.dispatch import override
from .explanation import obstacle
from .switching import patch

_LOOPS = ("_forward_once", "forward_once")  # the second up to v5.0
_NOTABLE_CHANGE = 0.1  # of the fused share; it moves a little with the image size

# Each model that was patched here, with its session's size when it was last summarised. A model that the
# script then unpatches stays so.
_seen: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
_told_shares: list[float] = []


def _is_probe() -> bool:
    """Upstream calls a model while it builds it, to find its strides, and under `thop` for its FLOPs."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        is_building = frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), nn.Module)
        if is_building or frame.f_globals.get("__package__") == "thop":
            return True
        frame = frame.f_back
    return False


def _report(model: nn.Module, recording: Recorder) -> None:
    if model not in _seen:
        return
    if _seen[model] != recording.session.nodes and not _is_probe():
        _seen[model], summary = recording.session.nodes, recording.summary()
        if not _told_shares or abs(summary.share - _told_shares[-1]) >= _NOTABLE_CHANGE:
            _told_shares.append(summary.share)
            tell("model", str(summary))
    if recording.uses_graphs and recording.settings.has_grad:
        if (reason := recording.graph_obstacle()) is None:
            tell("CUDA graphs", "replaying the model's forward and backward passes")
        elif recording.session.graphs.has_given_up or reason != recording.session.graphs.obstacle:
            tell("CUDA graphs", f"not used, since {reason}")


def _patch_first(forward: Function, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x = entry.first_tensor(args or tuple(kwargs.values()))
    if not (isinstance(x, Tensor) and is_plain(x)) or _is_probe() or override() is REFERENCE:
        return forward(model, *args, **kwargs)
    _seen[patch(model)] = -1
    if reason := obstacle(model, x):
        tell("model", str(Summary(0.0, reason)))
    return entry.call_module(forward, model, args, kwargs)


def _is_new(model: nn.Module) -> bool:
    """DataParallel makes new replicas for every step. They share their original's switches."""
    return (
        not torch.compiler.is_dynamo_compiling() and model not in _seen and "_is_replica" not in vars(model)
    )


def patch_at_first_call(kind: type, is_wanted: Callable[[], bool] = lambda: True) -> None:
    entry.Options.graphs_training, entry.Options.listeners = True, (_report,)
    wrap(kind, "forward", _patch_first, is_on=lambda model: _is_new(model) and is_wanted())


def install(module: ModuleType) -> None:
    for kind in {value for value in vars(module).values() if isinstance(value, type)}:
        is_model = kind is module.Model or any(hasattr(kind, loop) for loop in _LOOPS)
        if is_model and kind.__module__ == module.__name__ and "forward" in vars(kind):
            patch_at_first_call(kind)
