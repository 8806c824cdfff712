"""Tells whether a function is exactly a version that we know. See docs/known-versions.md.

Take upstream's loss, which calls `bbox_iou` and `torch.cat`. Its fingerprint hashes its normalised syntax,
its default values, the same of whatever `bbox_iou` is bound to now, and the fact that `torch.cat` is still
torch's own `cat`. Every lookup made on the way is noted. A later call only repeats those lookups, and hashes
again if one of them gives another object.
"""

import functools
import hashlib
import itertools
import json
import operator
import sys
from collections.abc import Iterable
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType, ModuleType
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from ..capture.wrapping import original
from .syntax import syntax_of

FORMAT_VERSION = 1  # of a family's known.json. Raise it when a change here gives other hashes

Traits = TypeVar("Traits")

_LIBRARIES = frozenset({"builtins", "copy", "math", "torch", "torchvision"})  # known by name, in any release
# Data sets call these too. Their functions are of many kinds, and OpenCV's do not tell where they are from.
_DATA_LIBRARIES = frozenset({"cv2", "numpy", "random"})
_OUR_MODELS = "yolo_kernels.models"
_ARITHMETIC = "add sub mul truediv floordiv mod pow and or matmul".split()
_OPERATORS = [
    *(f"__{prefix}{name}__" for name in _ARITHMETIC for prefix in ("", "r", "i")),
    *(f"__{name}__" for name in "lt le gt ge eq ne neg invert getitem setitem iter len bool".split()),
]
_MISSING = object()


class Lookups:
    """Reads names, and can tell in microseconds whether all of them are still bound to the same objects."""

    def __init__(self) -> None:
        self._seen: set[tuple[int, str]] = set()
        self._attributes: tuple[list[Any], list[str], list[Any]] = [], [], []
        self._items: tuple[list[Any], list[str], list[Any]] = [], [], []

    def read(self, owner: Any, name: str) -> Any:
        """An entry of a dictionary, or an attribute of anything else."""
        is_item = isinstance(owner, dict)
        value = dict.get(owner, name, _MISSING) if is_item else getattr(owner, name, _MISSING)
        if (id(owner), name) not in self._seen:
            self._seen.add((id(owner), name))
            columns = self._items if is_item else self._attributes
            for column, entry in zip(columns, (owner, name, value), strict=True):
                column.append(entry)
        return value

    def are_current(self) -> bool:
        missing = itertools.repeat(_MISSING)
        owners, names, values = self._attributes
        tables, keys, entries = self._items
        return all(map(operator.is_, map(getattr, owners, names, missing), values)) and all(
            map(operator.is_, map(dict.get, tables, keys, missing), entries)
        )


def _origin(value: Any, lookups: Lookups) -> tuple[str, str]:
    """The package that defined a function or class, and its name there, whatever `functools.wraps` says."""
    module: Any = None
    if type(value) is FunctionType:
        code, scope = lookups.read(value, "__code__"), value.__globals__
        module, name = code.co_filename == scope.get("__file__") and scope.get("__name__"), code.co_name
    elif isinstance(value, type | BuiltinFunctionType | MethodDescriptorType):
        module, name = getattr(value, "__objclass__", value).__module__, value.__name__
    if not module:
        return "", ""
    return _OUR_MODELS if module.startswith(f"{_OUR_MODELS}.") else module.partition(".")[0], name


def _data_library_name(value: Any, module: ModuleType, lookups: Lookups) -> str | None:
    """Such as "cv2.resize", for a function that was found in `module` and is that library's own."""
    package = module.__name__.partition(".")[0]
    if package not in _DATA_LIBRARIES or not callable(value):
        return None
    function = value.__func__ if type(value) is MethodType else value
    if type(function) is FunctionType or isinstance(function, type):
        is_own = _origin(function, lookups)[0] == package
    else:
        is_own = type(function).__module__.startswith(("builtins", "_cython", package))
    return f"{package}.{getattr(function, '__name__', '?')}" if is_own else None


def _is_unpatched(owner: Any, name: str, lookups: Lookups) -> bool:
    """Whether `owner.name` is what its library put there."""
    value = lookups.read(owner, name)
    if not callable(value) or any(value is vars(base).get(name) for base in Tensor.__mro__[1:]):
        return not isinstance(value, property)
    value = original(value) if type(value) is FunctionType else value
    package, own_name = _origin(value, lookups)
    if name.startswith("__"):  # torch defines `__pow__` as a wrapper of `pow`, and so on
        inner = getattr(value, "__wrapped__", value)
        return package in _LIBRARIES and _origin(inner, lookups)[0] in _LIBRARIES
    return package in _LIBRARIES and own_name == name


class Unpatched:
    """`Unpatched("torch.nn.Conv2d.forward", ...)()` is true while none of these has been replaced."""

    def __init__(self, *paths: str) -> None:
        self._paths = paths
        self._latest: tuple[Lookups, bool] | None = None

    def __call__(self) -> bool:
        if self._latest is None or not self._latest[0].are_current():
            lookups, answers = Lookups(), []
            for path in self._paths:
                library, *names = path.split(".")
                owner = sys.modules[library]
                for name in names:
                    answers.append(_is_unpatched(owner, name, lookups))
                    owner = lookups.read(owner, name)
            self._latest = lookups, all(answers)
        return self._latest[1]


class Fingerprint:
    """The hash of some functions and of everything that they reach through global names.

    Args:
        functions: Functions that only make sense together, such as a head's `forward` and `_make_grid`.
        ignored: Global names to leave out, such as `LOGGER` or `cv2.imread`, because the swap never depends
            on them or calls them itself.
        has_free_defaults: Leave out the default values of `functions`, because the swap passes them on.
    """

    def __init__(self, functions: Iterable[Any], ignored: frozenset[str], has_free_defaults: bool) -> None:
        self.lookups = Lookups()
        self.has_source = True
        self.is_ours = True
        """Whether all of it is the code of our own models and unpatched libraries."""
        self._ignored = ignored
        self._visited: list[FunctionType] = []
        parts = [self._describe(function, not has_free_defaults) for function in functions]
        self.digest = hashlib.sha256("\n".join(parts).encode()).hexdigest()[:32]

    def _describe(self, value: Any, with_defaults: bool = True) -> str:
        if type(value) in (bool, int, float, str, type(None)):
            return ascii(value)
        if type(value) is tuple:
            return f"({','.join(map(self._describe, value))})"
        package, name = _origin(value, self.lookups)
        if package in _LIBRARIES:
            return f"{package}.{name}{self._decorated(value)}"
        self.is_ours &= package == _OUR_MODELS
        if type(value) is FunctionType:
            return self._function(value, with_defaults)
        return f"<{type(value).__module__}.{type(value).__qualname__}>"

    def _decorated(self, function: Any) -> str:
        """What a decorator of torch's, such as `@torch.inference_mode()`, wraps, and in which context."""
        inner = getattr(function, "__wrapped__", function)
        if type(function) is not FunctionType or _origin(inner, self.lookups)[0] in _LIBRARIES:
            return ""
        contents = [cell.cell_contents for cell in function.__closure__ or ()]
        contexts = [type(value.__self__) for value in contents if type(value) is MethodType]
        return self._describe((*contexts, inner))

    def _function(self, function: FunctionType, with_defaults: bool) -> str:
        if function in self._visited:
            return f"#{self._visited.index(function)}"
        self._visited.append(function)
        syntax = syntax_of(function)
        if syntax is None or function.__code__.co_freevars not in ((), ("__class__",)):  # for `super()`
            self.has_source &= syntax is not None or function.__code__.co_name == "<lambda>"
            self.is_ours = False
            return "?"
        self.is_ours &= not function.__closure__
        defaults = self.lookups.read(function, "__defaults__")
        parts = [syntax.text, self._describe(defaults) if with_defaults else ""]
        parts += [
            self._reference(function, path)
            for path in syntax.references
            if self._ignored.isdisjoint((path[0], ".".join(path)))
        ]
        # The code may call any of these on a tensor. `Tensor.__call__` is no method, but the constructor.
        for name in (*syntax.attributes, *_OPERATORS):
            if name != "__call__" and hasattr(Tensor, name) and not _is_unpatched(Tensor, name, self.lookups):
                self.is_ours = False
                parts.append(f"patched Tensor.{name}")
        return f"def({';'.join(parts)})"

    def _reference(self, function: Any, path: tuple[str, ...]) -> str:
        name, *attributes = path
        value = self.lookups.read(function.__globals__, name)
        if value is _MISSING:
            value = self.lookups.read(function.__builtins__, name)
        while attributes and isinstance(value, ModuleType):
            module, name = value, attributes.pop(0)
            value = self.lookups.read(module, name)
            if library_name := _data_library_name(value, module, self.lookups):
                self.is_ours = False
                return library_name
        self.is_ours &= _origin(value, self.lookups)[1] in ("", name)
        return self._describe(value)


class NoTraits(NamedTuple):
    """All known versions behave alike."""

    is_known: bool = True  # an empty tuple would be false


class Role(Generic[Traits]):
    """The known versions of one function of a family, such as its NMS, and how they differ in behaviour.

    Args:
        file: The family's known.json.
        name: The role's key in that file.
        traits: A NamedTuple of the differences, which the role's adapter reproduces.
        ours: The traits of this package's own version, if it has one. That needs no stored hash.
        ignored: As for `Fingerprint`, like `has_free_defaults`.
    """

    def __init__(
        self,
        file: Path,
        name: str,
        traits: type[Traits],
        ours: Traits | None = None,
        ignored: str = "",
        has_free_defaults: bool = False,
    ) -> None:
        self.file, self.name, self.traits, self._ours = file, name, traits, ours
        self.ignored, self._has_free_defaults = frozenset(ignored.split()), has_free_defaults
        self._latest: dict[tuple[Any, ...], tuple[Fingerprint, Traits | None]] = {}

    def fingerprint(self, *functions: Any) -> Fingerprint:
        return Fingerprint(functions, self.ignored, self._has_free_defaults)

    def match(self, *functions: Any) -> Traits | None:
        """The traits of the version that these functions are at this moment, or None if it is not known."""
        if not all(type(function) is FunctionType for function in functions):
            return None
        latest = self._latest.get(functions)
        if latest is None or not latest[0].lookups.are_current():
            if len(self._latest) > 256:  # a program may make a new function for every call
                self._latest.clear()
            fingerprint = self.fingerprint(*functions)
            latest = self._latest[functions] = fingerprint, self._traits_of(fingerprint)
        return latest[1]

    def _traits_of(self, fingerprint: Fingerprint) -> Traits | None:
        if fingerprint.is_ours:
            return self._ours
        entry = read_versions(self.file).get(self.name, {}).get(fingerprint.digest)
        return None if entry is None else self.traits(**entry["traits"])

    def why_unknown(self, *functions: Any) -> str:
        latest = self._latest.get(functions)
        if latest and not latest[0].has_source:
            return "the source of its code is missing, or has changed since it was imported"
        return "its code, or code that it calls, is not a known version"


@functools.cache
def read_versions(file: Path) -> dict[str, dict[str, Any]]:
    """For each role and digest, the `traits` and where the version was first `seen`."""
    stored = json.loads(file.read_text(encoding="utf-8"))
    if stored["version"] != FORMAT_VERSION:
        raise ValueError(f"{file} is in format {stored['version']}, but this release reads {FORMAT_VERSION}")
    return stored["roles"]
