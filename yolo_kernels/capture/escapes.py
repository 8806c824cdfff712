"""Notices the calls that can take a tensor without announcing it to `__torch_function__`.

They are an `autograd.Function`, a TorchScript function, a function of a C++ extension, a hand-over to another
thread, and a test like `type(x) is Tensor`. Before any of them, every deferred tensor must become real.
"""

import cProfile
import functools
import gc
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor
from torch.autograd.function import FunctionMeta

from ..runtime.torch_compat import ScriptFunction
from .bytecode import may_tell_tensor_types

# Among PyTorch's native functions, these only read a setting or serve `__torch_function__` itself.
_HARMLESS = (
    *"get_ _get_ is_ _is_ _has_ _len_ _are_ _top_ _log_ _storage_id _cuda_get _cuda_is".split(),
    *"_pop_torch_function _push_on_torch_function _set_grad_enabled __enter__ __exit__".split(),
    "__instancecheck__",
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
    if package in ("_thread", "_queue"):
        return not name.startswith(_HARMLESS)
    # A clock counts as foreign, so that code which times its layers measures their work.
    return package == "time" or package not in (*sys.stdlib_module_names, "yolo_kernels")


def _enters_compiled_code(caller: FrameType) -> bool:
    """Whether this frame is the wrapper of a `torch.compile`, rather than of `torch.compiler.disable`."""
    return caller.f_globals.get("__name__") == "torch._dynamo.eval_frame" and "callback" in caller.f_locals


class NativeCallWatch:
    """Between `start` and `stop`, calls `notify(reason)` before each native function of another package.

    There is a `reason` if the rest of the forward pass must run as written.

    It is Python's profiling hook, which is slow, so the recorder uses it only on code that is new to it.
    """

    def __init__(self, notify: Callable[[str | None], None]) -> None:
        self._notify = weakref.WeakMethod(notify)  # its owner holds this object
        self._previous: Any = None
        self.is_on = self._was_collecting = False
        self.type_tester: FrameType | None = None
        """A running function that could tell a deferred tensor by its type. Nothing may be deferred in it."""

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        notify: Any = self._notify
        if event == "call":
            if not self.type_tester and may_tell_tensor_types(frame.f_code, frame.f_globals):
                self.type_tester = frame
                notify()(None)
        elif event == "return" and frame is self.type_tester:
            self.type_tester = None
        elif event == "c_call" and frame.f_globals.get("__package__") != __package__:  # not the tape's own
            owner, name = function.__self__, function.__name__
            module = function.__module__ or (owner if isinstance(owner, type) else type(owner)).__module__
            if name == "as_subclass" if isinstance(owner, Tensor) else _is_foreign(module, name):
                notify()("a part of the model is compiled" if _enters_compiled_code(frame) else None)

    def start(self) -> bool:
        """Returns whether it is on. It is not under a native profiler that could not be put back."""
        if self.is_on:
            return True
        self._previous = previous = sys.getprofile()
        if previous is None or callable(previous) or isinstance(previous, cProfile.Profile):
            # The collector's callbacks and finalisers are no part of the model, and come at random times.
            self.is_on, self._was_collecting = True, gc.isenabled()
            gc.disable()
            sys.setprofile(self._on_event)
        return self.is_on

    def stop(self) -> None:
        if not self.is_on:
            return
        self.is_on = False
        if sys.getprofile() == self._on_event:  # unless the model's code has started a profiler of its own
            if isinstance(self._previous, cProfile.Profile):
                self._previous.enable()
            else:
                sys.setprofile(self._previous)
        if self._was_collecting:
            gc.enable()
