"""Patches each of upstream's models when it is first called, which covers unpickled ones too."""

import functools
import weakref
from collections import Counter
from types import ModuleType
from typing import Any

from torch import nn

from ...ops.dispatch import is_traced
from ..switching import patch
from ..wrapping import Function, is_switched_on
from .verdicts import tell

_seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # a model that the script then unpatches stays so


def _summary(model: nn.Module) -> str:
    blocks = [
        block
        for block in model.modules()
        if block is not model and not type(block).__module__.startswith("torch.")
    ]

    def listing(switched: bool) -> str:
        counts = Counter(type(block).__name__ for block in blocks if is_switched_on(block) == switched)
        return ", ".join(f"{count} {name}" for name, count in counts.items()) or "nothing"

    return f"swapped {listing(True)}; left {listing(False)}"


def _patching_first(forward: Function) -> Function:
    @functools.wraps(forward)
    def wrapper(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # DataParallel makes new replicas for every step. They share their original's switches.
        if args and not is_traced(args[0]) and self not in _seen and "_is_replica" not in vars(self):
            _seen.add(self)
            tell("model", _summary(patch(self)))
        return forward(self, *args, **kwargs)

    return wrapper


def install(module: ModuleType) -> None:
    kind: Any
    for kind in {value for value in vars(module).values() if isinstance(value, type)}:
        if kind.__module__ == module.__name__ and "forward" in vars(kind) and hasattr(kind, "_forward_once"):
            kind.forward = _patching_first(kind.forward)
