"""Checks and times a candidate. Neither touches the call's own outputs or the random state."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.interfaces import TritonConvKernels
from ...runtime.torch_compat import spin_gpu, tree_map_only
from .. import operands as maps
from . import reference
from .calls import Backward, Call, Strategy, alike, output_pixels

_CHECKED_ELEMENTS = 2**23  # of the output: several tiles for each program, and little memory
_HEAD_START = 4_000_000  # GPU cycles, about 2 ms, in which the host queues a round of calls
_ROUNDS, _CALLS = 3, 4
_REFERENCE: Any = reference  # it has no Triton convolutions, and is never asked for one


class Times(NamedTuple):
    """Of one call, in seconds."""

    gpu: float
    host: float


Timer = Callable[[Callable[[], Any], torch.device], Times]


class PoisonedContextError(RuntimeError):
    """A kernel caused one of CUDA's sticky errors, such as an illegal access. The process cannot recover."""


def time_on_gpu(run: Callable[[], Any], device: torch.device) -> Times:
    """The GPU is kept busy while the host queues the calls, so that neither's time includes the other's."""
    rounds = []
    with torch.cuda.device(device):
        run()
        for _ in range(_ROUNDS):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            spin_gpu(_HEAD_START)
            start.record()
            began = time.perf_counter()
            for _ in range(_CALLS):
                run()
            host = time.perf_counter() - began
            end.record()
            end.synchronize()
            rounds.append((start.elapsed_time(end) / 1000, host))
    return Times(*(min(seconds) / _CALLS for seconds in zip(*rounds, strict=True)))


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@contextlib.contextmanager
def on_idle_device(device: torch.device, title: str) -> Iterator[None]:
    """Surrounds one trial.

    It first waits for all of the device's streams. So the trial is not timed beside the all-reduces that DDP
    has queued, and is not blamed for an earlier kernel's error.
    """
    synchronize(device)
    try:
        with torch.no_grad():
            yield
    finally:
        try:
            synchronize(device)
        except RuntimeError as error:
            raise PoisonedContextError(
                f"A trial of {title} left CUDA unusable in this process: {error}\n"
                "Set YOLO_KERNELS_CONVOLUTIONS=cudnn to run without yolo_kernels' Triton convolutions."
            ) from error


@contextlib.contextmanager
def borrowing_memory(device: torch.device) -> Iterator[None]:
    """Returns what trials made the allocator reserve, before a lasting tensor can pin it in place."""
    reserved = torch.cuda.memory_reserved(device) if device.type == "cuda" else None
    yield
    if reserved is not None and torch.cuda.memory_reserved(device) > reserved:
        torch.cuda.empty_cache()


def sample(call: Call) -> Call:
    """The call on fewer images, with made-up values. Under loss scaling, the real ones may overflow."""
    first = call.operands[0].x
    images = min(len(first), -(-_CHECKED_ELEMENTS // (output_pixels(call) * len(call.weight))))
    generator = torch.Generator(first.device).manual_seed(0)

    def made_up(x: Tensor) -> Tensor:
        if x is call.weight:
            return torch.empty_like(x).normal_(std=x[0].numel() ** -0.5, generator=generator)
        if x.dim() == 4:
            return alike(x, images).normal_(generator=generator)
        if x.is_floating_point():
            return torch.empty_like(x).uniform_(0.5, 1.5, generator=generator)
        return torch.zeros_like(x)

    result = tree_map_only(Tensor, made_up, call)
    if isinstance(result, Backward):
        # With a count of 8, the sums' part in the gradient is large enough to be seen, and cannot overflow.
        groups = [group._replace(count=group.count and 8) for group in result.groups]
        joined = None if result.joined is None else maps.joined(_REFERENCE, result.operands)
        result = result._replace(groups=groups, joined=joined)
    return result


def check(kernels: TritonConvKernels, call: Call, strategy: Strategy) -> None:
    """Raises unless the strategy agrees with cuDNN and plain PyTorch on a sample like `call`."""
    ours: Any = sample(call)
    theirs = ours.scratch()
    expected = theirs.outputs(theirs.run(_REFERENCE, None))
    compare(ours.outputs(ours.run(kernels, strategy)), expected, call.weight.dtype)


def compare(actual: list[Tensor | None], expected: list[Tensor | None], dtype: torch.dtype) -> None:
    """Compares in the mean square, since a single value may fall on the other side of a ReLU's kink."""
    tolerance = 0.02 if dtype == torch.bfloat16 else 0.01
    length = functools.partial(torch.linalg.vector_norm, dtype=torch.float32)
    for ours, theirs in zip(actual, expected, strict=True):
        if ours is None or theirs is None or not theirs.is_floating_point():
            agrees = ours == theirs
        else:
            agrees = length(ours - theirs) <= tolerance * length(theirs).clamp(min=1)
        if not agrees:
            raise ArithmeticError("its result differs from cuDNN's")
