"""The convolution back end for a GPU: each call goes to cuDNN or to our Triton kernels."""

import contextlib
import os
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...kernels import compiler
from ...kernels.convolver import ConvProblem
from ...kernels.interfaces import TritonConvKernels
from ...runtime.torch_compat import cudnn_precision
from .calls import Backward, Call, Inference, Training
from .trials import time_on_gpu
from .tuner import ONE_OFF_CALLS, Choice, Mode, Tuner

CHOICES = ("triton", "cudnn")
_MOST_SETTLING_CALLS = ONE_OFF_CALLS + 30  # a layer's choice changes its neighbours' calls, a few times over

Result = TypeVar("Result")

_forced: ContextVar[str | None] = ContextVar("forced", default=None)
_is_graphed = ContextVar("is_graphed", default=False)
_on_gpu, _elsewhere = Tuner(time_on_gpu), Tuner(None)
_provisional_calls = 0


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


def current_mode() -> Mode:
    """The settings that choices depend on. Whatever remembers choices must have this in its key."""
    cudnn: Any = torch.backends.cudnn
    is_deterministic = torch.are_deterministic_algorithms_enabled() or cudnn.deterministic
    settings = cudnn.enabled, cudnn.benchmark, cudnn_precision()
    return Mode(forced_choice(), _is_graphed.get(), is_deterministic, settings)


def provisional_calls() -> int:
    """Counts the calls, on all threads, whose choice may still change or that ran trials.

    If it is the same after a pass as before, that pass may be captured in a graph, or its launches kept.
    """
    return _provisional_calls


def settle(function: Callable[[], Result]) -> Result:
    """Calls `function`, waiting for the compiler in between, until its convolutions are tuned.

    Returns the result of the last call. A benchmark warms up with this.
    """
    for _ in range(_MOST_SETTLING_CALLS):
        before = _provisional_calls
        result = function()
        if _provisional_calls == before:
            return result
        del result
        compiler.pool().wait()
    raise RuntimeError(f"Convolutions were still being tuned after {_MOST_SETTLING_CALLS} calls")


class AutotunedConv:
    """Serves forward passes and their backward passes, under the settings that held when it was made."""

    name = "Triton or cuDNN (autotuned)"
    packs_weights = False

    def __init__(self, kernels: TritonConvKernels, tuner: Tuner | None = None) -> None:
        self.kernels, self.tuner, self.mode = kernels, tuner, current_mode()
        self._forward_is_final: dict[Hashable, bool] = {}  # of each layer's latest call

    def supports(self, problem: ConvProblem) -> bool:
        return True

    def choose(self, call: Call) -> Choice:
        global _provisional_calls
        tuner = self.tuner or (_on_gpu if call.weight.is_cuda else _elsewhere)
        if isinstance(call, Backward):
            # Its arguments depend on the forward choices, so tuning it sooner would compile kernels in vain.
            choice = tuner.choose(self.kernels, call, self.mode, all(self._forward_is_final.values()))
        else:
            choice = tuner.choose(self.kernels, call, self.mode)
            self._forward_is_final[call.weight.shape, call.geometry] = choice.is_final
        if not choice.is_final:
            _provisional_calls += 1
        return choice

    def convolve(self, *arguments: Any) -> Tensor | None:
        call = Inference(*arguments)
        return call.run(self.kernels, self.choose(call).strategy)

    def convolve_with_stats(self, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        call = Training(*arguments)
        return call.run(self.kernels, self.choose(call).strategy)

    def convolve_backward(self, *arguments: Any) -> tuple[list[Tensor | None], Tensor | None]:
        call = Backward(*arguments)
        return call.run(self.kernels, self.choose(call).strategy)
