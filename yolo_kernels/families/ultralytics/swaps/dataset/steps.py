"""Matches the package's data set and transforms with known versions."""

import sys
from collections.abc import Callable
from typing import Any

from ....swapping import require
from ... import versions
from ...recognition import base_named, reached


def is_known(transform: Any, name: str) -> bool:
    """Whether it is the package's transform of that name, or a subclass that runs the same code."""
    is_one = base_named(transform, "data.augment", name) is not None
    return is_one and bool(versions.DATA.match(*reached(transform, "__call__")))


def take(steps: list[Any], name: str, is_wanted: Callable[[Any], Any] = lambda _: True) -> Any:
    """Removes and returns the first of `steps`, if it is a known transform of this name."""
    return steps.pop(0) if steps and is_known(steps[0], name) and is_wanted(steps[0]) else None


def flattened(transform: Any) -> list[Any]:
    """The transforms that run in turn, with no known `Compose` among them."""
    if not is_known(transform, "Compose"):
        return [transform]
    return [step for inner in transform.transforms for step in flattened(inner)]


def require_dataset(dataset: Any) -> None:
    is_known = versions.DATA.match(*reached(dataset, "__getitem__", ignored=("format_class",)))
    require(is_known, "its methods, or code that they call, are not a known version")


def box_container() -> Any:
    """The class `Instances`, whose methods move the boxes in every transform."""
    module = sys.modules["ultralytics.utils.instance"]
    members = (
        member
        for kind in (module.Instances, module.Bboxes)
        for name, member in sorted(vars(kind).items())
        if name != "__repr__" and (callable(member) or isinstance(member, property | classmethod))
    )
    functions = (getattr(member, "fget", None) or getattr(member, "__func__", member) for member in members)
    users = (vars(sys.modules[f"ultralytics.data.{name}"]) for name in ("augment", "dataset"))
    require(
        all(user["Instances"] is module.Instances for user in users) and versions.DATA.match(*functions),
        "`Instances` is not a known version",
    )
    return module.Instances
