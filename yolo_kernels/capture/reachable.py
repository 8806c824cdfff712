"""Looks for a test like `type(x) is Tensor` in all that a model's code names, run so far or not."""

import functools
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, cast

from torch import nn

from .bytecode import is_type_blind, may_tell_tensor_types, package_of
from .wrapping import enclosed, hook_tables, original

_INSTALLED = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    """It, and the code of its inner functions and comprehensions."""
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _with_nested(constant)


def _functions_in(value: Any) -> Iterator[FunctionType]:
    kind = type(value)  # `isinstance` would wake a lazy proxy
    if kind is FunctionType:
        yield cast(FunctionType, original(value))
    elif kind in (MethodType, staticmethod, classmethod):
        yield from _functions_in(value.__func__)
    elif kind is functools.partial:
        yield from _functions_in(value.func)
    elif kind in (list, tuple, dict):
        yield from (
            item for item in (value.values() if kind is dict else value) if type(item) is FunctionType
        )


def _named_by(function: FunctionType, owner: nn.Module) -> Iterator[FunctionType]:
    """Among its globals, its closure and the attributes of `owner`. Other installed packages are left out."""
    names = {name for code in _with_nested(function.__code__) for name in code.co_names}
    tables = [function.__globals__, vars(owner), *map(vars, type(owner).__mro__)]
    values = [table[name] for table in tables for name in names & table.keys()]
    modules = [vars(value) for value in values if type(value) is ModuleType]
    values += [table[name] for table in modules for name in names & table.keys()]
    values += enclosed(function).values()
    for value in values:
        for named in _functions_in(value):
            is_sibling = package_of(named.__globals__) == package_of(function.__globals__)
            if is_sibling or not named.__code__.co_filename.startswith(_INSTALLED):
                yield named


def _reachable_functions(model: nn.Module) -> Iterator[FunctionType]:
    """Each module's `forward` and hooks, and what these name, apart from PyTorch's code and ours."""
    for module in model.modules():
        seen = set()
        hooks = [hook for table in hook_tables(module) for hook in table.values()]
        waiting = [function for start in (module.forward, *hooks) for function in _functions_in(start)]
        while waiting:
            function = waiting.pop()
            if function not in seen and not is_type_blind(function.__globals__):
                seen.add(function)
                waiting += _named_by(function, module)
                yield function


def may_reach_type_test(model: nn.Module) -> bool:
    return any(
        may_tell_tensor_types(code, function.__globals__)
        for function in _reachable_functions(model)
        for code in _with_nested(function.__code__)
    )
