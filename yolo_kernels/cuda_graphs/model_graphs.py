"""Decides when a model may run as graphs, and drops them when anything that they baked in changes."""

import operator
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.wrapping import has_hooks, is_switched_on
from ..patching.detector import is_detector, traced
from ..patching.snapshot import Snapshot
from .inference import is_graphable
from .training import TrainingGraphs

_WRAPPERS = ("torch.distributed.", "torch.nn.parallel.", "torch._dynamo.")


class _Thread(threading.local):
    is_inside = False


_thread = _Thread()


def call_obstacle(model: nn.Module, images: Any) -> str | None:
    """Why this call is no training step that a graph could stand for."""
    if not is_graphable(images) or _thread.is_inside:
        return "graphs are off, or the images are not a plain tensor on a GPU"
    if not (model.training and torch.is_grad_enabled()):
        return "the model is not training"
    if images.requires_grad:
        return "the images need a gradient"
    if torch.is_anomaly_enabled() or torch._C._autograd._top_saved_tensors_default_hooks(True):
        return "anomaly detection or saved-tensor hooks are on"
    return None


def _module_obstacle(module: nn.Module) -> str | None:
    name = type(module).__name__
    if has_hooks(module):
        return f"a {name} has hooks"
    if type(module).__module__.startswith(_WRAPPERS):
        return f"the model holds a {name}"
    if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training:
        if isinstance(module, nn.SyncBatchNorm):
            return "SyncBatchNorm waits for the other processes"
        if module.momentum is None:
            return f"a {name} without momentum reads its count on the host"
    return None


def _places(tensors: list[Tensor]) -> list[Any]:
    return [(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.requires_grad) for tensor in tensors]


class ModelGraphs:
    """The graphs of a model as it is now, with the `settings` of whatever else they hold.

    A copy or a pickle gets an empty dictionary in its place, and so holds nothing of ours.
    """

    def __init__(self, model: nn.Module, settings: Any, obstacle: str | None = None) -> None:
        modules = list(model.modules())
        for module in modules:
            if is_switched_on(module) and is_detector(module):
                traced(
                    module
                )  # or its first call would add its schedule, which the snapshot takes for a change
        self._settings, self._snapshot = settings, Snapshot(model)
        self._tables: list[dict[str, Any]] = [
            table for module in modules for table in (module._parameters, module._buffers)
        ]
        self._entries = self._current_entries()
        self._tensors = [entry for entry in self._entries if entry is not None]
        self.obstacle = obstacle or next(filter(None, map(_module_obstacle, modules)), None)
        """Why the model cannot be captured."""
        self._places = None if self.obstacle else _places(self._tensors)
        self.graphs = TrainingGraphs(nn.Module() if self.obstacle else model)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return OrderedDict, ()

    def _current_entries(self) -> list[Any]:
        return [entry for table in self._tables for entry in table.values()]

    def is_current(self, settings: Any) -> bool:
        entries = self._current_entries()
        return (
            settings == self._settings
            and self._snapshot.is_current()
            and len(entries) == len(self._entries)
            and all(map(operator.is_, entries, self._entries))
            and (self._places is None or _places(self._tensors) == self._places)
        )

    def __call__(self, function: Callable[..., Any], *inputs: Tensor) -> Any:
        _thread.is_inside = True  # under `accelerate`, the model would otherwise graph itself once more
        try:
            return self.graphs(function, *inputs)
        finally:
            _thread.is_inside = False
