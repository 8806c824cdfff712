"""Checks that a live model runs only the code that a loaded copy of it would run.

A checkpoint holds modules' names and settings, but no code. So `save` must notice an edited `forward`, a
monkey-patched class or a method that was replaced on one instance, and refuse the model.
"""

from typing import Any

from torch import nn

from .describing import CustomCodeError, kind_of
from .unpickling import class_path

_METHODS = ("__call__", "forward", "_conv_forward", "_forward_once", "forward_once", "_make_grid")
# What nn.Module's own `__call__` and `forward` were written as.
_MODULE_ALIASES = {
    (nn.Module.__module__, name) for name in ("Module._wrapped_call_impl", "_forward_unimplemented")
}
_TRANSPARENT_DECORATORS = ("torch.", "yolo_kernels.")  # such as `inference_mode`, and what `patch` adds


def check_code(given: nn.Module, detector: nn.Module) -> None:
    """Raises a CustomCodeError that names the first edited module. `given` is `detector` or wraps it."""
    # The fingerprints of upstream's releases live with their model family, which imports this package.
    from ...families.registry import is_stateless

    inside = {id(module) for module in detector.modules()}
    for name, module in given.named_modules():
        subject = f"{name or 'the model'}, a {class_path(module)},"
        for method in _METHODS:
            # `describe` judges an instance's `forward`, which a folded Conv has too.
            if (method != "forward" and method in vars(module)) or _is_replaced(type(module), method):
                raise CustomCodeError(f"{subject} has had its `{method}` replaced")
        is_block = id(module) in inside and not class_path(module).startswith("torch.")
        if is_block and kind_of(module) != "nn.ConvTranspose2d" and not is_stateless(module):
            raise CustomCodeError(f"{subject} runs edited code, or that of an unknown release")


def _is_replaced(cls: type, name: str) -> bool:
    """Whether the class or a base has a method of this name that was written in none of them."""
    own = {(base.__module__, f"{base.__qualname__}.{name}") for base in cls.__mro__} | _MODULE_ALIASES
    for base in cls.__mro__:
        function: Any = vars(base).get(name)
        while hasattr(function, "__wrapped__") and _home(function).startswith(_TRANSPARENT_DECORATORS):
            function = function.__wrapped__
        if function is not None and (_home(function), getattr(function, "__qualname__", "")) not in own:
            return True
    return False


def _home(function: object) -> str:
    """The module in which a function was written. `functools.wraps` copies `__module__`, but not this."""
    return getattr(function, "__globals__", {}).get("__name__", "")
