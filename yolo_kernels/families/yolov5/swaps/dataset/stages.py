"""Finds the functions that upstream's data set would call, and matches them with known versions."""

from types import BuiltinFunctionType
from typing import Any

from ....fingerprints import Role, Traits
from ....swapping import Declined, behind, method_of, require
from ... import versions


def known(role: Role[Traits], title: str, *functions: Any) -> Traits:
    if (traits := role.match(*map(behind, functions))) is None:
        raise Declined(f"`{title}`, or code that it calls, is not a known version")
    return traits


def known_global(role: Role[Traits], caller: Any, name: str) -> Traits:
    return known(role, name, caller.__globals__.get(name))


def stage_of(dataset: Any, caller: Any, name: str, is_method: bool) -> Any:
    """The function that `caller` runs as `self.name(...)`, or in older versions as `name(self, ...)`."""
    return method_of(dataset, name) if is_method else behind(caller.__globals__.get(name))


def known_loader(dataset: Any, caller: Any, is_method: bool) -> tuple[Any, versions.LoadTraits]:
    """`load_image`. A known one draws no random numbers and keeps no state, so it may run late or never."""
    load = stage_of(dataset, caller, "load_image", is_method)
    traits = known(versions.LOAD, "load_image", load)
    read = load.__globals__["cv2"].imread
    is_opencvs = type(read) is BuiltinFunctionType and read.__name__ == "imread"
    require(is_opencvs or versions.READER.match(read), "`cv2.imread` was replaced")
    return load, traits
