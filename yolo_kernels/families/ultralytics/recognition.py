"""Finds the functions that one of the package's objects would run, and matches them with known versions."""

import functools
import inspect
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from ..swapping import behind, running
from . import versions


def base_named(instance: Any, module: str, name: str) -> Any:
    """The class `ultralytics.MODULE.NAME`, if `instance` is one. This imports nothing."""
    kind: Any = type(instance)
    return _base_named(kind, f"ultralytics.{module}", name)


@functools.lru_cache(1024)
def _base_named(kind: type, module: str, name: str) -> type | None:
    return next((base for base in kind.__mro__ if (base.__module__, base.__name__) == (module, name)), None)


@functools.lru_cache(1024)
def _names_in(code: CodeType) -> tuple[str, ...]:
    nested = (name for inner in code.co_consts if type(inner) is CodeType for name in _names_in(inner))
    return tuple(sorted({*code.co_names, *nested} - {*dir(nn.Module)}))


def reached(instance: Any, entry: str, ignored: Iterable[str] = ()) -> list[Any]:
    """The method `entry`, and the methods and properties of `instance` that it names, directly or not.

    So a release may split a method in two without our knowing the new name. A method that was replaced on
    the instance gives None, which matches no version. One that calls `super()` comes with those that it
    overrides.
    """
    tables = [vars(base) for base in type(instance).__mro__]
    kind, names, functions, unseen = type(instance), [entry], [], set().union(*tables).difference(ignored)
    unseen.discard(entry)
    for name in names:
        member = getattr(kind, name, None)
        found = [member.fget if type(member) is property else running(instance, name)]
        if "super" in (named := _names_of(found[0])):
            found += [behind(table[name]) for table in tables if name in table][1:]
            named = tuple(other for function in found for other in _names_of(function))
        functions += found
        for other in filter(unseen.__contains__, named):
            unseen.remove(other)
            member = getattr(kind, other, None)
            if callable(member) or type(member) is property:
                names.append(other)
    return functions


def _names_of(function: Any) -> tuple[str, ...]:
    if type(function) is not FunctionType:
        return ()
    return _names_in((inspect.unwrap(function) if vars(function) else function).__code__)


def is_model(module: Any) -> bool:
    return base_named(module, "nn.tasks", "BaseModel") is not None


def is_detect(module: Any) -> bool:
    """True of every subclass too, such as the segmentation head."""
    return base_named(module, "nn.modules.head", "Detect") is not None


def is_known_head(module: Any) -> bool:
    return is_detect(module) and bool(versions.HEAD.match(*reached(module, "forward")))


def has_known_loop(model: Any) -> bool:
    """Whether `model(images)` only runs the layers in `model.model`, and returns the last one's output."""
    methods = (running(model, name) for name in ("forward", "predict", "_predict_once"))
    return is_model(model) and bool(versions.MODEL_LOOP.match(*methods))


def is_known_attention(module: Any) -> bool:
    is_attention = base_named(module, "nn.modules.block", "Attention") is not None
    return is_attention and bool(versions.ATTENTION.match(running(module, "forward")))


def is_stateless(module: nn.Module) -> bool:
    """Whether the module's own `forward` is a known version, which does the same on every call."""
    if is_model(module):
        return has_known_loop(module)
    if is_detect(module):
        return is_known_head(module)
    forward = running(module, "forward")
    is_the_packages = getattr(forward, "__module__", "").startswith("ultralytics.")
    return is_the_packages and bool(is_known_attention(module) or versions.BLOCK.match(forward))
