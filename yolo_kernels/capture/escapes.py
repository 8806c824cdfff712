"""Notices the calls that can take a tensor without announcing it to `__torch_function__`.

There are three: an `autograd.Function`, a TorchScript function, and a function of a C++ extension. Before
any of them, every deferred tensor must become real.
"""

import cProfile
import functools
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor
from torch.autograd.function import FunctionMeta

from ..runtime.torch_compat import ScriptFunction

# Among PyTorch's native functions, these only read a setting or serve `__torch_function__` itself.
_HARMLESS = (
    *(
        "get_",
        "_get_",
        "is_",
        "_is_",
        "_has_",
        "_len_",
        "_are_",
        "_top_",
        "_log_",
        "_storage_id",
        "_cuda_get",
    ),
    *(
        "_cuda_is",
        "_pop_torch_function",
        "_push_on_torch_function",
        "_set_grad_enabled",
        "__enter__",
        "__exit__",
    ),
)
_ANNOUNCED_MODULES = ("torch", "torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._C._fft")


class Interceptor:
    """While it is entered on any thread, calls `notify` before each autograd or TorchScript function."""

    def __init__(self, notify: Callable[[], None]) -> None:
        self._users, self._lock = 0, threading.Lock()
        self._script_call = script_call = vars(ScriptFunction)["__call__"]

        # `apply` is native, and is often bound at import time. But it looks up an attribute of its class
        # before it reads its arguments.
        def get_attribute(kind: type, name: str) -> Any:
            if name == "setup_context":
                notify()
            return type.__getattribute__(kind, name)

        def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            notify()
            return script_call.__get__(function)(*args, **kwargs)

        self._get_attribute, self._call = get_attribute, call

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                setattr(FunctionMeta, "__getattribute__", self._get_attribute)  # noqa: B010
                setattr(ScriptFunction, "__call__", self._call)  # noqa: B010

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                delattr(FunctionMeta, "__getattribute__")
                setattr(ScriptFunction, "__call__", self._script_call)  # noqa: B010


@functools.cache
def _is_foreign(module: str, name: str) -> bool:
    package = module.partition(".")[0]
    if package == "torch":
        return module not in _ANNOUNCED_MODULES and not name.startswith(_HARMLESS)
    # A clock counts as foreign, so that code which times its layers measures their work.
    return package == "time" or package not in (*sys.stdlib_module_names, "yolo_kernels")


def enters_compiled_code(caller: FrameType) -> bool:
    """Whether this frame is the wrapper of a `torch.compile`, rather than of `torch.compiler.disable`."""
    return caller.f_globals.get("__name__") == "torch._dynamo.eval_frame" and "callback" in caller.f_locals


class NativeCallWatch:
    """Between `start` and `stop`, calls `notify(caller)` before each native function of another package.

    It is Python's profiling hook, which is slow, so the recorder uses it only on code that is new to it.
    """

    def __init__(self, notify: Callable[[FrameType], None]) -> None:
        self._notify = weakref.WeakMethod(notify)  # its owner holds this object
        self._previous: Any = None
        self.is_on = False

    def _on_event(self, caller: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and not isinstance(owner := function.__self__, Tensor):
            module = function.__module__ or (owner if isinstance(owner, type) else type(owner)).__module__
            if _is_foreign(module, function.__name__):
                self._notify()(caller)  # type: ignore[misc]

    def start(self) -> bool:
        """Returns whether it is on. It is not under a native profiler that could not be put back."""
        self._previous = previous = sys.getprofile()
        if previous is None or callable(previous) or isinstance(previous, cProfile.Profile):
            self.is_on = True
            sys.setprofile(self._on_event)
        return self.is_on

    def stop(self) -> None:
        if not self.is_on:
            return
        self.is_on = False
        if isinstance(self._previous, cProfile.Profile):
            self._previous.enable()
        else:
            sys.setprofile(self._previous)
