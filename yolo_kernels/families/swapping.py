"""Puts an adapter in front of a function, and decides on every call which of the two runs."""

import inspect
import sys
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.wrapping import has_hooks, original
from ..runtime.checks import ArgumentError
from ..runtime.dispatch import Op, is_traced
from ..runtime.torch_compat import call_module
from .fingerprints import Role
from .verdicts import tell


class Declined(Exception):
    """An adapter cannot reproduce this call, so the original must run. The message tells the user why."""


class StandIn:
    """Takes the place of the function `stock`, and prints nothing.

    While `stock` is a known version, a call runs `adapter(stock, *arguments)`. With no `role` it always does.
    It is an object, so that a program that sets `__defaults__` or `__code__` on it reaches `stock`.
    """

    __slots__: tuple[str, ...] = ("__weakref__", "__wrapped__", "_adapter", "_role", "_signature")

    def __init__(self, stock: FunctionType, role: Any, adapter: Callable[..., Any]) -> None:
        self.__wrapped__, self._role, self._adapter = stock, role, adapter
        self._signature: tuple[Any, inspect.Signature] | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        stock = self.__wrapped__
        if self._role is None:
            return self._adapter(stock, *args, **kwargs)
        if self._role.match(stock) is None:
            return stock(*args, **kwargs)
        return self._adapter(stock, *self._bind(args, kwargs))

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        stock = self.__wrapped__
        if not kwargs and len(args) == stock.__code__.co_argcount:
            return args
        source = stock.__code__, stock.__defaults__
        if self._signature is None or self._signature[0] != source:
            self._signature = source, inspect.signature(stock)
        bound = self._signature[1].bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.args

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __getattribute__(self, name: str) -> Any:
        if name in ("__doc__", "__module__"):  # the class has its own, so `__getattr__` is not asked
            return getattr(self.__wrapped__, name)
        return object.__getattribute__(self, name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in StandIn.__slots__ or name in type(self).__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(self.__wrapped__, name, value)

    def __reduce__(self) -> str:
        """Pickled by name, as a function is."""
        return self.__wrapped__.__qualname__


class Swap(StandIn):
    """Runs `adapter(traits, stock, *arguments)`, or `stock` if that declines, and tells the user which."""

    __slots__ = ("_is_on", "_part")

    def __init__(
        self,
        stock: FunctionType,
        part: str,
        role: Role[Any],
        adapter: Callable[..., Any],
        is_on: Callable[[], bool] | None = None,
    ) -> None:
        super().__init__(stock, role, adapter)
        self._part, self._is_on = part, is_on

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        stock = self.__wrapped__
        if torch.compiler.is_dynamo_compiling() or not (self._is_on is None or self._is_on()):
            return stock(*args, **kwargs)
        try:
            if (traits := self._role.match(stock)) is None:
                raise Declined(self._role.why_unknown(stock))
            result = self._adapter(traits, stock, *self._bind(args, kwargs))
        except Declined as reason:
            tell(self._part, f"left as written, since {reason}")
        except (ArgumentError, TypeError, AttributeError, LookupError):
            # If the arguments are wrong for `stock` too, it raises the error that the program expects.
            tell(self._part, "left as written, since the fused op does not take these arguments")
        else:
            tell(self._part, "swapped")
            return result
        return stock(*args, **kwargs)


def swap(
    owner: Any,
    name: str,
    part: str,
    role: Role[Any],
    adapter: Callable[..., Any],
    is_on: Callable[[], bool] | None = None,
) -> None:
    """Swap a function that a class or a module defines. `part` is its name in what we print.

    While `is_on()` is false, the function runs as written and nothing is printed.
    """
    stock = vars(owner).get(name) if hasattr(owner, "__dict__") else None
    if type(stock) is FunctionType:
        setattr(owner, name, Swap(stock, part, role, adapter, is_on))


def stand_in(owner: Any, name: str, role: Role[Any] | None, adapter: Callable[..., Any]) -> None:
    """Like `swap`, for an adapter that decides by itself what runs, and prints nothing."""
    if type(stock := vars(owner).get(name)) is FunctionType:
        setattr(owner, name, StandIn(stock, role, adapter))


def update_importers(module: ModuleType, name: str) -> None:
    """Gives a module's swapped function to every module that has imported the original.

    Under any other name it is a reference that the program has saved, perhaps to compare with.
    """
    stock = behind(swapped := vars(module)[name])
    for importer in list(sys.modules.values()):
        if type(importer) is ModuleType and vars(importer).get(name) is stock:
            vars(importer)[name] = swapped


def behind(function: Any) -> Any:
    """The function itself, or the one that it stands in for."""
    return function.__wrapped__ if isinstance(function, StandIn) else function


def method_of(instance: Any, name: str) -> Any:
    """The function that `instance.name(...)` runs, behind our swap. None if that is not its own method."""
    method = getattr(instance, name, None)
    if type(method) is not MethodType or method.__self__ is not instance:
        return None
    return behind(method.__func__)


def running(module: Any, name: str) -> Any:
    """The function behind a method or a static method, without any wrapper of ours."""
    if name not in vars(module) and not hasattr(type(module), name):
        return None  # a failed lookup on a module is slow
    function = method_of(module, name)
    if function is None:
        static = next((vars(kind)[name] for kind in type(module).__mro__ if name in vars(kind)), None)
        return static.__func__ if type(static) is staticmethod and name not in vars(module) else None
    return original(function)


def is_called_plainly(module: Any) -> bool:
    """Whether `module(x)` is `module.forward(x)`, with nothing in between."""
    kind = type(module)
    is_module = isinstance(module, nn.Module) and original(kind.__call__) is nn.Module.__call__
    return is_module and kind._call_impl is call_module and not has_hooks(module)


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise Declined(reason)


def require_numbers(*values: Any) -> None:
    """A tensor in a number's place may be learnable, or hold a value for each class."""
    require(
        all(isinstance(value, int | float) for value in values), "one of its settings is not a plain number"
    )


def require_kernel(op: Op[Any], *tensors: Tensor) -> None:
    """The reference is no faster than upstream's code, so without a kernel there is nothing to swap in."""
    is_plain = all(type(tensor) in (Tensor, nn.Parameter) for tensor in tensors) and not is_traced(tensors[0])
    require(is_plain, "its arguments are not plain tensors, or its operators are being traced")
    require(op.kernels(tensors[0]) is not None, "no kernel is in use for this device and dtype")
