"""Proves from its bytecode that a block's `forward` depends only on its input and on the block itself.

`return x * self.gate(F.relu(x))` is such code. `x * SCALE` is too, for as long as the global keeps its value.
`x * random.random()` and `self.count += 1` are not. The proof is a list of what is allowed, so anything
unusual fails it, and is simply run on every call.
"""

import dis
import functools
import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..capture.bytecode import ATTRIBUTE_READS
from ..capture.rules import RULES
from ..capture.torch_patches import is_torchs
from ..capture.wrapping import forward_of, original
from ..runtime import torch_compat as compat

# These change what outlives the call, handle exceptions, or look names up in ways that are not followed here.
_FORBIDDEN_STEPS = (
    *"STORE_ATTR STORE_GLOBAL STORE_NAME DELETE_ATTR DELETE_GLOBAL IMPORT SETUP PUSH_EXC_INFO BEFORE".split(),
    *"LOAD_SPECIAL LOAD_SUPER LOAD_NAME LOAD_BUILD_CLASS MATCH_CLASS".split(),
)
_BUILTINS = (
    *(abs, all, any, bool, divmod, enumerate, float, int, isinstance, len, list, max, min, range, reversed),
    *(
        round,
        slice,
        sum,
        tuple,
        zip,
        AssertionError,
        NotImplementedError,
        RuntimeError,
        TypeError,
        ValueError,
    ),
)
_CONSTANTS = int, float, bool, str, type(None), torch.dtype
_ORDINARY_ATTRIBUTES = {name for kind in (Tensor, list) for name in dir(kind) if not name.startswith("_")}
_IDLE_METHODS = "__init__", "__call__", "__repr__", "__getstate__", "__setstate__", "__annotate_func__"


class Read(NamedTuple):
    """A variable on whose value a proof rests."""

    namespace: Mapping[str, Any]
    name: str


class _Chain(NamedTuple):
    """The likes of `torch.nn.functional.relu` or `self.conv.weight`."""

    root: str | None
    """A global's name, "self", or None for any other value."""
    names: tuple[str, ...]


def _chains_in(code: CodeType, own: str | None) -> Iterator[_Chain | None]:
    """None stands for a step that is forbidden. `own` is the variable that holds the module."""
    steps = [
        step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG" or step.is_jump_target
    ]
    chain = _Chain(None, ())
    for step in steps:
        if step.opname in ATTRIBUTE_READS and not step.is_jump_target:
            chain = chain._replace(names=(*chain.names, step.argval))
            continue
        yield chain
        variables = step.argval if type(step.argval) is tuple else (step.argval,)  # 3.13 loads two in a step
        if step.opname.startswith(_FORBIDDEN_STEPS) or ("STORE" in step.opname and own and own in variables):
            yield None
        elif step.opname == "LOAD_GLOBAL":
            chain = _Chain(step.argval, ()) if step.argval != "self" else _Chain("", ())
        elif step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and variables[-1] == own:
            chain = _Chain("self", ())
        else:
            chain = _Chain(None, (step.argval,) if step.opname in ATTRIBUTE_READS else ())
    for inner in code.co_consts:
        if isinstance(inner, CodeType):  # a comprehension or a lambda
            yield from _chains_in(inner, own if own in inner.co_freevars else None)


@functools.lru_cache(1024)
def _chains(code: CodeType, is_method: bool) -> frozenset[_Chain | None]:
    if code.co_freevars or (is_method and not code.co_argcount):
        return frozenset([None])
    return frozenset(_chains_in(code, code.co_varnames[0] if is_method else None))


def _is_constant(value: Any) -> bool:
    return type(value) in _CONSTANTS or (type(value) in (tuple, torch.Size) and all(map(_is_constant, value)))


def _is_operator(value: Any) -> bool:
    """Whether it is a function that the recorder hears, or one of `math`."""
    if not isinstance(value, FunctionType | BuiltinFunctionType):
        return False
    is_layer = value.__module__ in (F.__name__, compat.native_layers.__name__, math.__name__)
    is_torchs_own = value.__name__ in compat.operator_names and value is vars(torch).get(value.__name__)
    return (is_layer or is_torchs_own or value in RULES) and is_torchs(value)


class Proof:
    """Of one module's `forward`. Its children are no part of it, since each has a proof of its own."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._modules = module, set(module.modules())
        self.reads: list[Read] = []
        self.functions: list[FunctionType] = []
        """Those that were followed, apart from PyTorch's."""
        self.holds = self._is_pure(forward_of(module), True) and not any(map(_has_operators, self._modules))

    def _is_pure(self, function: Any, is_method: bool) -> bool:
        if not isinstance(function, FunctionType):
            return False
        if (function := original(function)) in self.functions:
            return True
        self.functions.append(function)
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        return _is_constant(defaults) and all(
            chain is not None and self._is_allowed(chain, function)
            for chain in _chains(function.__code__, is_method)
        )

    def _is_allowed(self, chain: _Chain, function: Any) -> bool:
        if chain.root is None:
            return all(map(self._is_ordinary, chain.names))
        if chain.root == "self":
            return self._is_own(self._module, chain.names)
        value, names = self._read(function.__globals__, chain.root), [*chain.names]
        if chain.root not in function.__globals__:
            value = self._read(function.__builtins__, chain.root)
            return not names and any(value is builtin for builtin in _BUILTINS)
        while type(value) is ModuleType and names and names[0] in vars(value):
            value = self._read(vars(value), names.pop(0))
        is_allowed = _is_constant(value) or _is_operator(value) or value is Tensor
        return not names and (is_allowed or self._is_pure(value, False))

    def _read(self, namespace: Mapping[str, Any], name: str) -> Any:
        self.reads.append(Read(namespace, name))
        return namespace.get(name)

    def _is_ordinary(self, name: str) -> bool:
        """For an attribute of an unknown value. That may be a tensor, a list or one of the modules."""
        return name in _ORDINARY_ATTRIBUTES and all(
            self._is_own(module, [name]) for module in self._modules if _has(module, name)
        )

    def _is_own(self, module: nn.Module, names: Sequence[str]) -> bool:
        """For `module.a.b`."""
        if not names:
            return True
        name, *rest = names
        if not _has(module, name):
            return False
        if name not in vars(module) and hasattr(type(module), name):
            value = inspect.getattr_static(module, name)
            if isinstance(value, staticmethod):
                return not rest and self._is_pure(value.__func__, False)
            if isinstance(value, FunctionType):
                if name == "forward" or (name in dir(list) and is_torchs(value)):
                    return not rest  # a container that `append` changes is no longer the same block
                return not rest and module is self._module and self._is_pure(value, True)
            return not rest and _is_constant(value)
        value = getattr(module, name)
        if isinstance(value, nn.Module):
            return value in self._modules and self._is_own(value, rest)
        is_tensor = name not in vars(module) and type(value) in (Tensor, nn.Parameter)
        is_plain = is_tensor or _is_constant(tuple(value) if type(value) is list else value)
        return is_plain and all(map(self._is_ordinary, rest))


def _has_operators(module: nn.Module) -> bool:
    """Whether `module[0]`, `len(module)` or the like would run code that is not PyTorch's."""
    members = (item for kind in type(module).__mro__ for item in vars(kind).items())
    return any(
        name.startswith("__") and name not in _IDLE_METHODS and not is_torchs(value)
        for name, value in members
    )


def _has(module: nn.Module, name: str) -> bool:
    tables = (
        vars(module),
        compat.own_modules(module),
        compat.own_parameters(module),
        compat.own_buffers(module),
    )
    return any(name in table for table in tables) or hasattr(type(module), name)
