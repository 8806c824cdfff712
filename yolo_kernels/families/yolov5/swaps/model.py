"""Patches each of upstream's models when it is first called, which covers unpickled ones too.

On a GPU, its training steps then run as graphs, if it holds no code that a replay might misrepresent.
"""

import functools
import weakref
from collections import Counter
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from ....capture.wrapping import Function, has_hooks, is_switched_on
from ....cuda_graphs.model_graphs import ModelGraphs, call_obstacle
from ....patching import layout
from ....patching.detector import METHOD, is_detector, traced
from ....patching.switching import patch
from ....runtime.dispatch import is_traced
from .. import head, head_scoring
from .verdicts import tell

_GRAPHS = "_yolo_kernels_graphs"

_seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # a model that the script then unpatches stays so
_untold: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _summary(model: nn.Module) -> str:
    blocks = [
        block
        for block in model.modules()
        if block is not model and not type(block).__module__.startswith("torch.")
    ]
    stages = traced(model).stages if is_detector(model) else []
    planned = {
        block for stage in stages if stage.plan for layer in stage.layers for block in layer.module.modules()
    }
    swapped = planned | set(filter(is_switched_on, blocks))

    def listing(is_swapped: bool) -> str:
        counts = Counter(type(block).__name__ for block in blocks if (block in swapped) == is_swapped)
        return ", ".join(f"{count} {name}" for name, count in counts.items()) or "nothing"

    return f"swapped {listing(True)}; left {listing(False)}"


def _patch_once(model: nn.Module) -> None:
    if model not in _seen:
        _seen.add(model)
        _untold.add(patch(model))
        for module in filter(head.is_head, model.modules()):
            vars(module)[head.COPIES_LOGITS] = True  # the script's loss may be its own, and runs unedited
        if any(map(has_hooks, model.modules())):
            return  # upstream counts FLOPs through hooks, which are gone by the next call
    if model in _untold:
        _untold.remove(model)
        tell("model", _summary(model))


def _unknown_code(model: nn.Module, forward: Function) -> str | None:
    """A script has not asked for graphs, so nothing in it may depend on its Python code being run."""
    if not (is_detector(model) and head_scoring.only_runs_the_layers(forward)):
        return "its forward pass was edited"
    return layout.obstacle(model) and "it has hooks, or a layer that is not known"


def _graphed(model: Any, forward: Function, images: Tensor) -> Any:
    # The graphs refer to the layers and not to the model, so that their memory goes as soon as it does.
    switches = [value for value in vars(model).values() if type(value) is bool]
    settings, graphs = (model.model, tuple(model.save), switches, forward), vars(model).get(_GRAPHS)
    if not (isinstance(graphs, ModelGraphs) and graphs.is_current(settings)):
        graphs = vars(model)[_GRAPHS] = ModelGraphs(model.model, settings, _unknown_code(model, forward))
    results = forward(model, images) if graphs.obstacle else graphs(functools.partial(forward, model), images)
    if obstacle := graphs.obstacle or graphs.graphs.recordings.obstacle:
        tell("CUDA graphs", f"not used, since {obstacle}")
    elif graphs.graphs.obstacle is None:
        tell("CUDA graphs", "replaying the model's forward and backward passes")
    return results


def _is_training_step(model: nn.Module, images: Tensor) -> bool:
    return (
        call_obstacle(model, images) is None
        and model in _seen
        and is_switched_on(model)
        and hasattr(model, "save")
        and METHOD not in vars(model)
        and not head_scoring.is_requested()  # or the head would score this call's targets for good
    )


def _patching_first(forward: Function) -> Function:
    @functools.wraps(forward)
    def wrapper(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # DataParallel makes new replicas for every step. They share their original's switches.
        if args and not is_traced(args[0]) and "_is_replica" not in vars(self):
            _patch_once(self)
        if len(args) == 1 and not kwargs and _is_training_step(self, args[0]):
            return _graphed(self, forward, args[0])
        return forward(self, *args, **kwargs)

    return wrapper


def install(module: ModuleType) -> None:
    kind: Any
    for kind in {value for value in vars(module).values() if isinstance(value, type)}:
        if kind.__module__ == module.__name__ and "forward" in vars(kind) and hasattr(kind, "_forward_once"):
            kind.forward = _patching_first(kind.forward)
