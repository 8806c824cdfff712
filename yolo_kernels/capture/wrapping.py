"""Wraps methods on their class, switched per instance by a plain attribute.

Unlike a closure, a bound method or a replacement module, that survives `deepcopy` and upstream's `fuse()`,
and a pickled model still loads where this package is not installed. A wrapper stays on its class for good,
since copies of the model may need it. It calls the original for any instance that is not switched on.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn
from torch.nn.modules import module as registry

from ..runtime.dispatch import is_compiled, is_traced

SWITCH = "_yolo_kernels_patched"

Function = Callable[..., Any]

_originals: dict[Function, Function] = {}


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


def wrap(module: nn.Module, name: str, fused: Function) -> None:
    """Switch a module on, so that its method `name` first tries `fused(original, module, x, ...)`.

    `fused` returns a string, the reason, when it declines a call.
    """
    owner = next(cls for cls in type(module).__mro__ if name in vars(cls))
    stock = original(vars(owner)[name])
    if vars(owner)[name] is stock:

        @functools.wraps(stock)
        def wrapper(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if args and SWITCH in self.__dict__ and (not is_traced(args[0]) or is_compiled()):
                result = fused(stock, self, *args, **kwargs)
                if type(result) is not str:
                    return result
            return stock(self, *args, **kwargs)

        _originals[wrapper] = stock
        setattr(owner, name, wrapper)
    if "forward" in vars(module) and forward_of(module) is stock:  # `fuse()` bound it before it was wrapped
        vars(module)["forward"] = MethodType(vars(owner)[name], module)
    vars(module)[SWITCH] = True
