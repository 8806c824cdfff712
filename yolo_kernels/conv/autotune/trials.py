"""Checks and times a way to run a call. Neither touches the call's own outputs, or the random state."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .. import operands as maps
from .calls import Backward, Call, alike

_CHECKED_PIXELS = 2**17  # several tiles for each program, and little memory
_HEAD_START = 4_000_000  # GPU cycles, about 2 ms, in which the host queues a round
_ROUNDS, _CALLS = 3, 4


class Times(NamedTuple):
    """Of one call, in seconds."""

    gpu: float
    host: float


Timer = Callable[[Callable[[], Any], torch.device], Times]


def time_on_gpu(run: Callable[[], Any], device: torch.device) -> Times:
    """The GPU is held up while the host queues the calls, so that neither waits for the other."""
    rounds = []
    with torch.cuda.device(device):
        run()
        for _ in range(_ROUNDS):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch.cuda._sleep(_HEAD_START)
            start.record()
            began = time.perf_counter()
            for _ in range(_CALLS):
                run()
            host = time.perf_counter() - began
            end.record()
            end.synchronize()
            rounds.append((start.elapsed_time(end) / 1000, host))
    return Times(*(min(seconds) / _CALLS for seconds in zip(*rounds, strict=True)))


def sample(kernels: Any, call: Call) -> Call:
    """The call on fewer images, with made-up values. Under loss scaling, real ones may overflow."""
    first, _, scale = call.operands[0]
    rows, columns = call.geometry.output_size(scale * first.shape[2], scale * first.shape[3])
    images = min(len(first), -(-_CHECKED_PIXELS // (rows * columns)))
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
        # At this count, the sums' part in the gradient is large enough to be seen, and too small to overflow.
        shares = [share._replace(count=share.count and 8) for share in result.shares]
        joined = None if result.joined is None else maps.joined(kernels, result.operands)
        result = result._replace(shares=shares, joined=joined)
    return result


def compare(actual: list[Tensor | None], expected: list[Tensor | None], dtype: torch.dtype) -> None:
    """Raises unless they agree in the mean square. A lone value may fall on the other side of a kink."""
    tolerance = 0.02 if dtype == torch.bfloat16 else 0.01
    length = functools.partial(torch.linalg.vector_norm, dtype=torch.float32)
    for ours, theirs in zip(actual, expected, strict=True):
        if ours is None or theirs is None or not theirs.is_floating_point():
            agrees = ours == theirs
        else:
            agrees = length(ours - theirs) <= tolerance * length(theirs).clamp(min=1)
        if not agrees:
            raise ArithmeticError("its result differs from cuDNN's")
