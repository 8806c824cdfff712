"""Wraps methods on their class, switched per instance by a plain attribute.

Unlike a closure, a bound method or a replacement module, that survives `deepcopy` and upstream's `fuse()`,
and a pickled model still loads where this package is not installed. A wrapper stays on its class for good,
since copies of the model may need it. It calls the original for any instance that is not switched on.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn
from torch.nn.modules import module as registry

SWITCH = "_yolo_kernels_patched"

Function = Callable[..., Any]

_originals: dict[Function, Function] = {}
_arounds: dict[Function, tuple[Function, ...]] = {}


def original(function: Function) -> Function:
    return _originals.get(function, function)


def is_switched_on(module: nn.Module) -> bool:
    return SWITCH in module.__dict__


def forward_of(module: nn.Module) -> Function | None:
    """The function that calling the module runs, or None if that is no method of the module itself."""
    forward: Any = module.forward
    return forward.__func__ if getattr(forward, "__self__", None) is module else None


def hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
        registry._global_forward_hooks,
        registry._global_forward_pre_hooks,
        registry._global_backward_hooks,
        registry._global_backward_pre_hooks,
    )


def has_hooks(module: nn.Module) -> bool:
    """Whether anything expects to see this module called."""
    return any(hook_tables(module))


def wrap(kind: type, name: str, around: Function, is_on: Function = is_switched_on) -> None:
    """Make the method `name` of a class call `around(method, module, args, kwargs)` for switched modules."""
    stock, own = getattr(kind, name), vars(kind).get(name)
    if around in _arounds.get(stock, ()) or not (own is None or isinstance(own, FunctionType)):
        return  # it is wrapped already, or is the likes of a static method

    def inherited(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Looked up on each call, since tracers replace `nn.Module.__call__` for a while."""
        return getattr(super(kind, self), name)(*args, **kwargs)  # type: ignore[arg-type]

    method = own or inherited

    def wrapper(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return around(method, self, args, kwargs) if is_on(self) else method(self, *args, **kwargs)

    # TorchScript compiles the original's source, but looks its names up in the scope of the wrapper.
    scope = _scope_of(stock) if name == "forward" else globals()
    new = functools.wraps(stock)(FunctionType(wrapper.__code__, scope, closure=wrapper.__closure__))
    _originals[new], _arounds[new] = original(stock), (*_arounds.get(stock, ()), around)
    setattr(kind, name, new)


def enclosed(function: FunctionType) -> dict[str, Any]:
    """The variables of its closure."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has not been assigned yet
            variables[name] = cell.cell_contents
    variables.pop("__class__", None)  # `super()` adds it
    return variables


def _scope_of(function: Function) -> dict[str, Any]:
    """The global and enclosing variables that a function sees."""
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType):
        return globals()
    return function.__globals__ | variables if (variables := enclosed(function)) else function.__globals__


def modules_of(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    return list(model.named_modules())
