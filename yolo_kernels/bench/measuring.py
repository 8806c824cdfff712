"""Runs a case: compares the results, then times every entrant in turn, round after round."""

import functools
import math
import statistics
import time
import warnings
from typing import Any

import torch
from torch import Tensor

from ..conv.autotune.backend import settle
from ..plan.replay import PLAIN_RUNS
from ..runtime.torch_compat import tree_leaves
from .case import Case, Contest, Run, Setup
from .memory import peak_bytes

_SAMPLE_SECONDS = 0.003  # a sample repeats a short call until it lasts this long
_LEAST_ROUNDS = 5
_GRAPH_WARM_UP = 4  # calls, after which our CUDA graphs and the compiler's are replayed
_PEER_TOLERANCE = 0.1  # enough to show the same work: channels-last BatchNorm drifts on large maps


def _seconds(run: Run, device: torch.device, calls: int) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        run()
    synchronize(device)
    return (time.perf_counter() - start) / calls


def median_seconds(
    runs: dict[Any, Run], device: torch.device, budget: float, settling: float = 0
) -> dict[Any, float]:
    calls = {name: math.ceil(_SAMPLE_SECONDS / _seconds(run, device, 1)) for name, run in runs.items()}
    samples: dict[Any, list[float]] = {name: [] for name in runs}
    rounds, deadline = 0, time.perf_counter() + budget
    while rounds < _LEAST_ROUNDS or time.perf_counter() < deadline:
        rounds += 1
        for name, run in runs.items():
            if settling:
                time.sleep(settling)
                run()
            samples[name].append(_seconds(run, device, calls[name]))
    return {name: statistics.median(values) for name, values in samples.items()}


@functools.cache
def copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written per second, on more than any cache holds."""
    source, target = torch.ones(2, 1 << 28, dtype=torch.uint8, device=device)
    return 2 * source.nbytes / median_seconds({0: lambda: target.copy_(source)}, device, 0.2)[0]


@functools.cache
def convolution_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOPs per second in a large 3 x 3 convolution. On some processors, that is well above matmul's."""
    images = 256 if device.type == "cuda" else 2
    x, kernel = (
        torch.randn(shape, device=device).to(dtype, memory_format=torch.channels_last)
        for shape in ((images, 256, 48, 48), (256, 256, 3, 3))
    )
    run = functools.partial(torch.conv2d, x, kernel, padding=1)
    return 2 * x.numel() * kernel[0].numel() / median_seconds({0: run}, device, 0.2)[0]


def _agree(results: list[Tensor], expected: list[Tensor], tolerance: Any) -> bool:
    pairs = zip(results, expected, strict=True)
    return all(a.shape == b.shape and ((a - b).norm() <= tolerance * b.norm()).all() for a, b in pairs)


def warmed_up(run: Run) -> Any:
    """The result of a call in its steady state: on a GPU, with its convolutions tuned and its graphs made."""
    if torch.cuda.is_initialized():
        for _ in range(_GRAPH_WARM_UP):
            settle(run)
    return run()


def prepared(case: Case) -> Contest:
    """The case's entrants, warmed up and found to agree."""
    torch.manual_seed(0)
    torch.compiler.reset()  # or a new shape would compile dynamically, and the ninth not at all
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch")
        contest, expected = case.prepare(), None
        for entrants, tolerance in ((contest.peers, _PEER_TOLERANCE), (contest.ours, contest.tolerance)):
            for name, run in entrants.items():
                for _ in range(PLAIN_RUNS + 1 if entrants is contest.ours else 0):
                    run()  # a plan is replayed after these
                leaves = tree_leaves(contest.comparable(warmed_up(run)))
                results = [leaf.detach().float() for leaf in leaves]
                expected = expected or results
                if contest.tolerance is not None and not _agree(results, expected, tolerance):
                    raise RuntimeError(
                        f"{case.op} {case.label}: {name or 'fused'} differs from the first peer"
                    )
    return contest


def measure(case: Case, setup: Setup, budget: float) -> list[dict[str, Any]]:
    """One result for each of our entrants. `budget` is the least number of seconds to time for."""
    contest, device = prepared(case), setup.device
    runs = {(side, name): run for side in ("ours", "peers") for name, run in getattr(contest, side).items()}
    times = median_seconds(runs, device, budget, contest.settling_seconds)
    peers = {name: times["peers", name] for name in contest.peers}
    fastest = min(peers, key=peers.__getitem__)
    floor = max(
        contest.bytes and contest.bytes / copy_bandwidth(device),
        contest.flops and contest.flops / convolution_rate(device, setup.dtype),
    )
    peer_peak = peak_bytes(contest.peers[fastest], device)
    return [
        {
            "op": case.op,
            "case": f"{case.label} {name}".strip(),
            "seconds": times["ours", name],
            "peer": fastest,
            "peer_seconds": peers,
            "ratio": peers[fastest] / times["ours", name],
            "peak_bytes": peak_bytes(run, device),
            "peer_peak_bytes": peer_peak,
            "floor_seconds": floor or None,
            "notes": contest.notes,
        }
        for name, run in contest.ours.items()
    ]
