"""Decides, once for each kind of call, between cuDNN and the strategies of our own convolution."""

import functools
import math
import os
import threading
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...kernels import devices
from ..aten import AtenConv
from . import cache as timings
from . import trials
from .calls import Call
from .trials import Timer, Times

Candidate = Any
"""A strategy of the kernels', or None for the library."""

_MOST_SHAPES = 16384
_RIDGE = 315  # multiply-adds that an H100 does while it moves one half-precision element


class Mode(NamedTuple):
    """The settings that a choice depends on."""

    forced: str | None
    is_graphed: bool
    is_deterministic: bool
    cudnn: tuple[Any, ...]


def run(kernels: Any, call: Call, candidate: Candidate) -> Any:
    if candidate is None:
        return getattr(AtenConv(kernels), call.method)(*call)
    return getattr(kernels, call.method)(*call, candidate)


def _signature(call: Call, mode: Mode) -> str:
    """Sizes within a factor of two share one, so multi-scale training measures a layer a few times only."""
    first = call.operands[0].x
    operands = [
        (x.shape[1], x.stride(3), norm and norm.activation, scale) for x, norm, scale in call.operands
    ]
    bucket = (first.numel() // first.shape[1]).bit_length()
    return repr((call.method, first.dtype, call.geometry, operands, call.details(), bucket, mode.cudnn))


def _is_memory_bound(call: Call) -> bool:
    """The fixed table: such a layer gains more by moving less than it could lose in its products."""
    outputs, inputs, *_ = call.weight.shape
    moved = outputs + inputs * math.prod(call.geometry.stride)
    return call.weight.dtype != torch.float32 and call.weight.numel() <= _RIDGE * moved


class Tuner:
    """Without a `timer`, it takes the first strategy of every call that has one, on trust."""

    def __init__(self, timer: Timer | None) -> None:
        self.timer = timer
        self._by_shape: dict[Any, Candidate] = {}
        self._by_signature: dict[Any, Candidate] = {}
        self._lock = threading.Lock()
        self._has_warned = False

    def choose(self, kernels: Any, call: Call, mode: Mode) -> Candidate:
        weight = call.weight
        operands = [
            (x.shape, x.stride(3), norm and norm.activation, scale) for x, norm, scale in call.operands
        ]
        key = call.method, mode, weight.device, weight.dtype, call.geometry, call.details(), *operands
        if (candidate := self._by_shape.get(key, self)) is not self:
            return candidate

        if mode.forced == "cudnn" or not kernels.supports(call.operands, weight, call.geometry):
            candidate = None
        elif self.timer is None:
            candidate = call.strategies(kernels)[0]
        else:
            signature = _signature(call, mode), mode, weight.device
            if signature not in self._by_signature and devices.is_capturing(weight.device):
                return call.strategies(kernels)[0] if mode.forced else None  # trials synchronise
            with self._lock, torch.no_grad():
                if signature not in self._by_signature:
                    self._by_signature[signature] = self._decide(kernels, call, mode, signature[0])
            candidate = self._by_signature[signature]
        if len(self._by_shape) >= _MOST_SHAPES:
            self._by_shape.clear()
        self._by_shape[key] = candidate
        return candidate

    def _decide(self, kernels: Any, call: Call, mode: Mode, signature: str) -> Candidate:
        """The best candidate that agrees with the library in this process."""
        sample = functools.cache(lambda: trials.sample(kernels, call))

        def outcome(candidate: Candidate) -> Any:
            scratch = sample().scratch()
            return scratch.outcome(run(kernels, scratch, candidate))

        expected = functools.cache(lambda: outcome(None))

        @functools.cache
        def works(candidate: Candidate) -> bool:
            if candidate is not None:
                reference = expected()
                try:
                    trials.compare(outcome(candidate), reference, call.weight.dtype)
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:
                    self._report(f"{candidate} of {signature} failed ({error})")
                    return False
            return True

        ranking = call.strategies(kernels)
        try:
            if mode.is_deterministic and not mode.forced:
                ranking = ranking[:1] if _is_memory_bound(call) else []
            elif not mode.forced:
                ranking = self._rank(kernels, call, mode, signature, [None, *ranking], works)
            return next(filter(works, ranking), None)
        except torch.OutOfMemoryError:
            if mode.forced or mode.is_deterministic:
                raise  # free memory must not decide these results
            return None

    def _rank(
        self,
        kernels: Any,
        call: Call,
        mode: Mode,
        signature: str,
        candidates: Sequence[Candidate],
        works: Any,
    ) -> list[Candidate]:
        assert self.timer is not None
        device, named = call.weight.device, {str(candidate or "cuDNN"): candidate for candidate in candidates}
        versions = torch.__version__, torch.backends.cudnn.version(), kernels.fingerprint()
        subject = f"{devices.model_name(device)} x{devices.multiprocessors(device)} {versions} {signature}"
        if (times := timings.read(subject, named)) is None:
            scratch = call.scratch()
            times = {
                name: self.timer(functools.partial(run, kernels, scratch, candidate), device)
                for name, candidate in named.items()
                if works(candidate)
            }
            timings.write(subject, times)
        return [named[name] for name in sorted(times, key=lambda name: _cost(times[name], mode))]

    def _report(self, problem: str) -> None:
        if os.environ.get("YOLO_KERNELS_STRICT") == "1":
            raise RuntimeError(f"YOLO_KERNELS_STRICT forbids dropping a Triton convolution, but {problem}.")
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"yolo_kernels is leaving out a Triton convolution, because {problem}.", stacklevel=2
            )


def _cost(times: Times, mode: Mode) -> tuple[float, float]:
    """Outside a graph, the host queues one call while the GPU runs another, and the slower sets the pace."""
    return times.gpu if mode.is_graphed else max(times), times.gpu
