"""The convolver for a GPU: each call goes to cuDNN or to our own kernels, whichever is faster there."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from . import calls, tuner
from .trials import time_on_gpu
from .tuner import Mode, Tuner

CHOICES = ("triton", "cudnn")

_forced: ContextVar[str | None] = ContextVar("forced", default=None)
_is_graphed = ContextVar("is_graphed", default=False)
_on_gpu, _elsewhere = Tuner(time_on_gpu), Tuner(None)


@contextlib.contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _checked(title: str, name: str) -> str:
    if name not in CHOICES:
        raise ValueError(f"{title} must be one of {CHOICES}, not {name!r}")
    return name


def use_convolutions(name: str) -> contextlib.AbstractContextManager[None]:
    """A context in which GPU convolutions run on "cudnn", or on "triton" wherever it can take them.

    It holds for this thread's forward passes, and for their backward passes whenever those run.
    """
    return _setting(_forced, _checked("name", name))


def forced_choice() -> str | None:
    name = os.environ.get("YOLO_KERNELS_CONVOLUTIONS")
    return _forced.get() or (_checked("YOLO_KERNELS_CONVOLUTIONS", name) if name else None)


def for_graphs() -> contextlib.AbstractContextManager[None]:
    """A context for the warm-up and the capture of a CUDA graph, in which host time does not count."""
    return _setting(_is_graphed, True)


class AutotunedConv:
    """One serves a forward pass and its backward pass, under the settings that held when it was made."""

    def __init__(self, kernels: Any, tuner: Tuner | None = None) -> None:
        self.kernels, self.tuner = kernels, tuner
        cudnn: Any = torch.backends.cudnn
        is_deterministic = torch.are_deterministic_algorithms_enabled() or cudnn.deterministic
        settings = cudnn.enabled, cudnn.benchmark, cudnn.conv.fp32_precision
        self.mode = Mode(forced_choice(), _is_graphed.get(), is_deterministic, settings)

    def _run(self, call: calls.Call) -> Any:
        own = self.tuner or (_on_gpu if call.weight.is_cuda else _elsewhere)
        return tuner.run(self.kernels, call, own.choose(self.kernels, call, self.mode))

    def convolve(self, *arguments: Any) -> None:
        self._run(calls.Inference(*arguments))

    def convolve_with_stats(self, *arguments: Any) -> Any:
        return self._run(calls.Training(*arguments))

    def convolve_backward(self, *arguments: Any) -> Any:
        return self._run(calls.Backward(*arguments))
