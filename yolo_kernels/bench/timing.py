"""Times several calls in turn, round after round, so that a change in the machine's speed hits them alike."""

import contextlib
import math
import statistics
import time
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .case import Contest, Run

LEAST_ROUNDS = 5
NOISY_LEGEND = "? marks a noisy ratio: its rounds disagree, or other programs were using the cores."
_NOISY_SPREAD = 1.2  # the upper quartile of a ratio over its lower one
_BUSY_SHARE = 0.1  # of the timed seconds, spent by one of our threads in waiting for a core


class Ratio(NamedTuple):
    """How many times faster one call is than another."""

    value: float
    """The ratio of the two median times."""
    spread: tuple[float, float] | None
    """The middle half of the rounds' own ratios, widened to include `value`. Old records have none."""
    is_noisy: bool
    """The rounds disagree, or other programs took cores from this one."""

    def __str__(self) -> str:
        """Such as `1.85x (1.80-1.91)`, with a question mark if it is noisy."""
        digits = 2 if self.value < 10 else 1
        spread = " ({:.{digits}f}-{:.{digits}f})".format(*self.spread, digits=digits) if self.spread else ""
        return f"{self.value:.{digits}f}x{spread}{' ?' * self.is_noisy}"


class Timings(NamedTuple):
    samples: dict[Any, list[float]]
    """Each call's seconds, in each round."""
    was_busy: bool
    """Whether other programs took cores from this one. That can skew every round alike."""

    def median(self, name: Hashable) -> float:
        return statistics.median(self.samples[name])

    def ratio(self, peer: Hashable, ours: Hashable) -> Ratio:
        value = self.median(peer) / self.median(ours)
        rounds = [theirs / own for theirs, own in zip(self.samples[peer], self.samples[ours], strict=True)]
        low, _, high = statistics.quantiles(rounds, method="inclusive")
        low, high = min(low, value), max(high, value)
        return Ratio(value, (low, high), self.was_busy or high > _NOISY_SPREAD * low)


def _waits() -> dict[Path, float]:
    """The seconds for which each thread has been ready to run but without a core. Only Linux says."""
    waits = {}
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):  # the thread has ended
            waits[path] = int(path.read_bytes().split()[1]) / 1e9
    return waits


def seconds_per_call(run: Run, device: torch.device, calls: int = 1) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        run()
    synchronize(device)
    return (time.perf_counter() - start) / calls


def time_in_turns(
    runs: Mapping[Any, Run],
    device: torch.device,
    budget: float,
    settling: float = 0,
    sample_seconds: float = Contest.sample_seconds,
    least_rounds: int = LEAST_ROUNDS,
) -> Timings:
    """Goes on for `budget` seconds. `settling` and `sample_seconds` are as in `Contest`."""
    samples: dict[Any, list[float]] = {name: [] for name in runs}
    calls = dict.fromkeys(runs, 1)
    start, earlier_waits = time.perf_counter(), _waits()
    rounds = 0
    while rounds < least_rounds or time.perf_counter() < start + budget:
        for name, run in runs.items():
            if settling:
                time.sleep(settling)
                run()
            seconds = seconds_per_call(run, device, calls[name])
            if rounds == 0 and seconds < sample_seconds:
                calls[name] = math.ceil(sample_seconds / seconds)
                seconds = seconds_per_call(run, device, calls[name])
            samples[name].append(seconds)
        rounds += 1
    waited = max((now - earlier_waits.get(path, 0) for path, now in _waits().items()), default=0)
    return Timings(samples, waited > _BUSY_SHARE * (time.perf_counter() - start))
