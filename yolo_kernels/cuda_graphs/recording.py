"""Records one CUDA graph, without disturbing the rest of the process even if that fails."""

import contextlib
import ctypes
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import cuda

from ..runtime import torch_compat as compat

Result = TypeVar("Result")

EXCLUSIVE = threading.RLock()
"""Held while capturing, since torch allows a process one capture at a time."""

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
_THREAD_LOCAL = 1  # CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
_LONGEST_WAIT = 2.0  # seconds, in case the capturing thread is waiting for the waiter


@functools.cache
def _driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def new_stream(device: torch.device) -> cuda.Stream:
    """A stream of our own. `torch.cuda.Stream()` is one of 32, which another thread may be given too."""
    handle = ctypes.c_void_p()
    with cuda.device(device):
        if error := _driver().cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING):
            raise RuntimeError(f"cuStreamCreate failed with error {error}")
    return cuda.ExternalStream(handle.value, device)


_idle_stream = functools.cache(new_stream)


@contextlib.contextmanager
def _device_wide_calls_waiting() -> Iterator[None]:
    """Makes another thread's `torch.cuda.synchronize()` wait for the capture, where CUDA would fail both."""

    def after_capture(call: Callable[..., None], *arguments: Any) -> None:
        is_held = EXCLUSIVE.acquire(timeout=_LONGEST_WAIT)
        try:
            call(*arguments)
        finally:
            if is_held:
                EXCLUSIVE.release()

    calls = {name: getattr(compat.native, name) for name in compat.DEVICE_WIDE_CALLS}
    vars(compat.native).update({name: functools.partial(after_capture, call) for name, call in calls.items()})
    try:
        yield
    finally:
        vars(compat.native).update(calls)


def _begin(graph: cuda.CUDAGraph, device: torch.device, pool: Any) -> None:
    # Torch 2.11 marks the generator's state as being captured. That makes other threads' random numbers fail,
    # and every thread's after a failed capture. Our graphs draw none, so torch gets a spare state to mark.
    generator = cuda.default_generators[device.index]
    state = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        # In the default mode, a data loader's pinning thread or NCCL's watchdog would fail the capture.
        graph.capture_begin(pool, capture_error_mode="thread_local")
    finally:
        generator.graphsafe_set_state(state)


def _end(graph: cuda.CUDAGraph, stream: cuda.Stream) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # Torch 2.11 tells its allocators that a capture is over only if it succeeds, so it ends an empty one.
        _driver().cuStreamBeginCapture_v2(ctypes.c_void_p(stream.cuda_stream), _THREAD_LOCAL)
        with contextlib.suppress(RuntimeError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            graph.capture_end()
        raise


def record(function: Callable[[], Result], stream: cuda.Stream) -> tuple[cuda.CUDAGraph, Result]:
    """A graph of the work that `function` asks for, none of which is done yet, and what it returned."""
    with EXCLUSIVE, _device_wide_calls_waiting(), cuda.device(stream.device), cuda.stream(stream):
        graph, pool, idle = cuda.CUDAGraph(), cuda.graph_pool_handle(), _idle_stream(stream.device)
        _begin(graph, stream.device, pool)
        try:
            # The graph's private pool stays empty (pool.py says why), yet torch knows of the capture.
            with cuda.stream(idle):
                compat.route_to_pool_only_current_stream(stream.device.index, pool)
            result = function()
        except BaseException:
            with contextlib.suppress(RuntimeError), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that the graph is empty
                _end(graph, stream)
            raise
        _end(graph, stream)
    return graph, result
