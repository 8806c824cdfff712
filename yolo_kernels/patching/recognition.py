"""Tells what a method computes from its code, because people edit blocks and keep their names.

A method matches a pattern if it names nothing else, which rules out hidden state, randomness and helpers,
and if a symbolic run of it builds the same expression.
"""

import dis
import functools
import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch

from ..runtime.dispatch import constant_when_compiled

Function = Callable[..., Any]

HARMLESS_NAMES = frozenset(
    {"torch", "cat", "warnings", "catch_warnings", "simplefilter", "range", "append", "extend"}
)


ABSENT = object()  # among a case's attributes, one that the block lacks


def judged_once(verdict: Function) -> Function:
    """Caches a verdict on some code. `torch.compile` takes it as a constant rather than tracing it."""
    cached = functools.lru_cache(1024)(verdict)
    return constant_when_compiled(lambda *arguments: cached(*arguments))


class Symbol:
    """A tensor that records what is done to it. Anything but a sum or a concatenation raises."""

    def __init__(self, *expression: Any) -> None:
        self.expression = expression

    def __add__(self, other: "Symbol") -> "Symbol":
        return Symbol("add", *sorted([self.expression, other.expression], key=repr))

    def __iadd__(self, other: "Symbol") -> "Symbol":
        raise TypeError("an in-place sum also changes what the caller holds")

    def __bool__(self) -> bool:
        raise TypeError("the result depends on the data")

    @classmethod
    def __torch_function__(cls, function: Function, _: Any, args: Any = (), kwargs: Any = None) -> "Symbol":
        if function is not torch.cat:
            return NotImplemented
        return concatenation(*args, **(kwargs or {}))


def concatenation(tensors: Any, dim: int = 0) -> Symbol:
    return Symbol("cat", dim, *(tensor.expression for tensor in tensors))


class Child:
    """A submodule that can only be called."""

    def __init__(self, name: Any, calls: list[Any]) -> None:
        self.name, self.calls = name, calls

    def __call__(self, x: Symbol) -> Symbol:
        self.calls.append((self.name, x.expression))
        return Symbol(self.name, x.expression)

    def __bool__(self) -> bool:
        raise TypeError("the result depends on an unknown setting")


class StandIn:
    """A `self` with the given attributes, whose other attributes are opaque children. It logs their calls."""

    __slots__ = ("_attributes", "_calls")

    def __init__(self, attributes: dict[str, Any]) -> None:
        self._attributes = attributes
        self._calls: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        value = self._attributes.get(name, Child(name, self._calls))
        if value is ABSENT:
            raise AttributeError(name)
        return [Child((name, index), self._calls) for index in value] if isinstance(value, range) else value


@functools.cache
def names_in(code: CodeType) -> frozenset[str]:
    """Every attribute, global and closure variable that the code or its comprehensions mention."""
    inner = (
        names_in(constant) - set(code.co_cellvars)
        for constant in code.co_consts
        if isinstance(constant, CodeType)
    )
    return frozenset(code.co_names + code.co_freevars).union(*inner)


def _codes_in(code: CodeType) -> list[CodeType]:
    return [
        code,
        *(c for constant in code.co_consts if isinstance(constant, CodeType) for c in _codes_in(constant)),
    ]


def is_plain(function: Any, names: frozenset[str], numbers: frozenset[float], comparisons: int) -> bool:
    """Whether a function has no name, number or further comparison with which to hide a special case.

    Code that is too long for a symbolic run must pass this, and then agree with ours on sample inputs.
    """
    if not isinstance(function, FunctionType) or not names_in(function.__code__) <= names:
        return False
    codes = _codes_in(function.__code__)
    found = {constant for code in codes for constant in code.co_consts if isinstance(constant, int | float)}
    steps = [step.opname for code in codes for step in dis.get_instructions(code)]
    return found <= numbers and steps.count("COMPARE_OP") + steps.count("CONTAINS_OP") <= comparisons


def _run(function: Function, attributes: dict[str, Any]) -> Any:
    block = StandIn(attributes)
    return function(block, Symbol("x")).expression, block._calls


def computes(function: Function, pattern: Function, cases: tuple[dict[str, Any], ...]) -> bool:
    """Whether `function(self, x)` does what `pattern` does, given each case's attributes on `self`.

    A `range` among the attributes stands for a list of children.
    """
    if not isinstance(function, FunctionType):
        return False
    code = function.__code__
    if (
        code.co_argcount != 2
        or code.co_kwonlyargcount
        or code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    ):
        return False
    if not names_in(code) <= names_in(pattern.__code__) | HARMLESS_NAMES:
        return False
    try:
        return all(_run(function, case) == _run(pattern, case) for case in cases)
    except (TypeError, AttributeError, ValueError, IndexError):
        return False
