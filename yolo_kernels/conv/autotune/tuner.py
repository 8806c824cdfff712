"""Decides, once for each kind of call, between cuDNN and the strategies of our Triton convolution.

A kind of call goes through up to three states. It runs on cuDNN while it may be a one-off, and then while its
candidates compile in the background. The first call after that checks and times them, and chooses for good.
Deterministic mode and a forced choice skip all this: they take one strategy at once, and only check it.
"""

import contextlib
import functools
import threading
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ...kernels import compiler, devices
from ...kernels.interfaces import TritonConvKernels
from ...kernels.rehearsal import is_rehearsing, rehearsing
from ...runtime.fallback import report_fallback
from . import cache, table, trials
from .calls import Call, Candidate, Inference, Strategy
from .trials import PoisonedContextError, Timer, Times

ONE_OFF_CALLS = 10  # of inference; two passes of YOLOv5s meet one kind of layer up to eight times
_MOST_SHAPES = 16384


class Mode(NamedTuple):
    """The settings that a choice depends on."""

    forced: str | None
    is_graphed: bool
    is_deterministic: bool
    cudnn: tuple[Hashable, ...]


class Choice(NamedTuple):
    strategy: Candidate
    is_final: bool
    """Whether later calls get the same strategy, and no trial ran to find it."""


_CUDNN, _CUDNN_FOR_NOW = Choice(None, True), Choice(None, False)


@dataclass
class _Kind:
    """What is known about the calls that share a signature on one device."""

    signature: str
    calls: int = 0
    compiling: dict[Strategy, Collection[Any]] = field(default_factory=dict)
    """The kernels that were ordered for each strategy."""
    works: dict[Strategy, bool] = field(default_factory=dict)
    times: dict[Candidate, Times] | None = None
    winners: dict[Mode, Candidate] = field(default_factory=dict)


def _signature(call: Call, mode: Mode) -> str:
    """Sizes within a factor of two share one, so multi-scale training times a layer only a few times."""
    first = call.operands[0].x
    operands = [
        (x.shape[1], x.stride(3), norm and norm.activation, scale) for x, norm, scale in call.operands
    ]
    bucket = (first.numel() // first.shape[1]).bit_length()
    name = type(call).__name__
    return repr((name, first.dtype, call.geometry, operands, call.details(), bucket, mode.cudnn))


def _unloaded_kernels(kernels: TritonConvKernels, call: Call, strategy: Strategy) -> Collection[Any]:
    """A rehearsal's errors are left for the strategy's check, which meets them again and reports them."""
    with rehearsing() as variants, contextlib.suppress(Exception):
        call.scratch().run(kernels, strategy)
    return variants


def _cost(times: Times, mode: Mode) -> tuple[float, float]:
    """Outside a graph, the host queues one call while the GPU runs another, so the slower sets the pace."""
    return times.gpu if mode.is_graphed else max(times), times.gpu


def _name(candidate: Candidate) -> str:
    return "cuDNN" if candidate is None else str(candidate)


class Tuner:
    """Without a `timer`, as in Triton's interpreter, it takes each call's first strategy on trust."""

    def __init__(self, timer: Timer | None) -> None:
        self.timer = timer
        self._by_shape: dict[tuple[object, ...], Choice] = {}
        self._kinds: dict[tuple[str, torch.device], _Kind] = {}
        self._lock = threading.Lock()

    def choose(self, kernels: TritonConvKernels, call: Call, mode: Mode, may_start: bool = True) -> Choice:
        """Without `may_start`, it orders no kernels for a kind of call that it has not begun to tune."""
        weight = call.weight
        operands = [
            (x.shape, x.stride(3), norm and norm.activation, scale) for x, norm, scale in call.operands
        ]
        key = type(call), mode, weight.device, weight.dtype, call.geometry, call.details(), *operands
        if (choice := self._by_shape.get(key)) is None:
            with self._lock:
                choice = self._choose(kernels, call, mode, may_start)
            if choice.is_final:
                if len(self._by_shape) >= _MOST_SHAPES:
                    self._by_shape.clear()
                self._by_shape[key] = choice
        return choice

    def _choose(self, kernels: TritonConvKernels, call: Call, mode: Mode, may_start: bool) -> Choice:
        if mode.forced == "cudnn" or not kernels.supports(call.operands, call.weight, call.geometry):
            return _CUDNN
        strategies, device = call.strategies(kernels), call.weight.device
        if self.timer is None:
            return Choice(strategies[0], True)
        is_fixed = mode.is_deterministic or mode.forced is not None
        # The same input must give the same bits on the first call as on the thousandth. Since the first call
        # of inference must not wait for the compiler, all of them stay on cuDNN.
        if is_fixed and not mode.forced and (isinstance(call, Inference) or not table.favours_triton(call)):
            return _CUDNN
        if is_rehearsing():
            return Choice(strategies[0] if is_fixed else None, False)

        signature = _signature(call, mode)
        kind = self._kinds.setdefault((signature, device), _Kind(signature))
        if devices.is_capturing(device):  # trials synchronise, and loading a kernel may too
            winner = kind.winners.get(mode, kind.winners.get(mode._replace(is_graphed=False)))
            is_usable = winner is not None and not _unloaded_kernels(kernels, call, winner)
            return Choice(winner if is_usable else None, False)
        if mode in kind.winners:
            return Choice(kind.winners[mode], True)

        with trials.borrowing_memory(device):
            try:
                if is_fixed:
                    ranking: Sequence[Candidate] | None = strategies[:1]
                else:
                    ranking = self._rank(kernels, call, mode, kind, may_start)
                if ranking is None:
                    return _CUDNN_FOR_NOW
                winner = next((own for own in ranking if _works(kernels, call, kind, own)), None)
            except torch.OutOfMemoryError:
                # Free memory must not decide a deterministic result, so there the strategy runs unchecked.
                winner = strategies[0] if is_fixed else None
        kind.winners[mode] = winner
        return Choice(winner, False)

    def _rank(
        self, kernels: TritonConvKernels, call: Call, mode: Mode, kind: _Kind, may_start: bool
    ) -> list[Candidate] | None:
        """The candidates from the cheapest on, or None if that cannot be known yet without waiting."""
        kind.calls += 1
        if (isinstance(call, Inference) and kind.calls <= ONE_OFF_CALLS) or not (may_start or kind.compiling):
            return None
        strategies = table.worth_timing(call, call.strategies(kernels))
        if kind.times is None and not kind.compiling:
            names = {_name(candidate): candidate for candidate in (None, *strategies)}
            if stored := cache.read(_subject(kernels, call, kind), names):
                kind.times = {names[name]: times for name, times in stored.items()}

        def ranking() -> list[Candidate]:
            times = kind.times or {}
            return sorted(times, key=lambda candidate: _cost(times[candidate], mode))

        needed = strategies if kind.times is None else [own for own in ranking()[:1] if own is not None]
        if unordered := [strategy for strategy in needed if strategy not in kind.compiling]:
            for strategy in unordered:
                kind.compiling[strategy] = _unloaded_kernels(kernels, call, strategy)
                compiler.pool().compile_in_background(kind.compiling[strategy])
            return None
        if not all(compiler.pool().has_finished(kind.compiling[strategy]) for strategy in needed):
            return None
        if kind.times is None:
            kind.times = self._time(kernels, call, kind, strategies)
        return ranking()

    def _time(
        self, kernels: TritonConvKernels, call: Call, kind: _Kind, strategies: Sequence[Strategy]
    ) -> dict[Candidate, Times]:
        assert self.timer is not None
        candidates = [own for own in (None, *strategies) if _works(kernels, call, kind, own)]
        scratch, device, times = call.scratch(), call.weight.device, {}
        for candidate in candidates:
            with trials.on_idle_device(device, f"{_name(candidate)} for {kind.signature}"):
                times[candidate] = self.timer(functools.partial(scratch.run, kernels, candidate), device)
        # Other ranks may share this GPU, or start collectives from other threads. Such times are not kept.
        if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
            cache.write(_subject(kernels, call, kind), {_name(own): times[own] for own in times})
        return times


def _subject(kernels: TritonConvKernels, call: Call, kind: _Kind) -> str:
    """All that a call's times depend on."""
    device = call.weight.device
    versions = torch.__version__, torch.backends.cudnn.version(), kernels.fingerprint()
    return f"{devices.model_name(device)} x{devices.multiprocessors(device)} {versions} {kind.signature}"


def _works(kernels: TritonConvKernels, call: Call, kind: _Kind, candidate: Candidate) -> bool:
    """Whether the candidate agrees with cuDNN in this process. It is checked once."""
    if candidate is None:
        return True
    if candidate not in kind.works:
        title = f"{candidate} for {kind.signature}"
        trials.synchronize(call.weight.device)  # an earlier kernel's error is raised as it is
        try:
            with trials.on_idle_device(call.weight.device, title):
                trials.check(kernels, call, candidate)
        except (torch.OutOfMemoryError, PoisonedContextError):
            raise
        except Exception as error:
            report_fallback("leaving out a Triton convolution", f"{title} failed ({error})", key=Tuner)
            kind.works[candidate] = False
        else:
            kind.works[candidate] = True
    return kind.works[candidate]
