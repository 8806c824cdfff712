"""Runs a case: warms its entrants up, compares their results, and then times them."""

import functools
import math
import warnings
from typing import Any

import torch
from torch import Tensor

from ..conv.autotune.backend import settle
from ..plan.replay import PLAIN_RUNS
from ..runtime.torch_compat import tree_leaves
from .case import Case, Contest, Run, Setup
from .memory import peak_bytes
from .timing import time_in_turns

_GRAPH_WARM_UP = 4  # calls, after which our CUDA graphs and the compiler's are replayed
_PEER_TOLERANCE = 0.1  # enough to show the same work: channels-last BatchNorm drifts on large maps


def median_seconds(
    runs: dict[Any, Run], device: torch.device, budget: float, settling: float = 0
) -> dict[Any, float]:
    timings = time_in_turns(runs, device, budget, settling)
    return {name: timings.median(name) for name in runs}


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


def relative_error(result: Tensor, exact: Tensor) -> float:
    """The norm of the difference over the norm of `exact`. Another shape or a NaN makes it infinite."""
    if result.shape != exact.shape:
        return math.inf
    difference = (result - exact).norm()
    return (difference / exact.norm()).nan_to_num(math.inf, math.inf).item() if difference != 0 else 0.0


def warmed_up(run: Run) -> Any:
    """The result of a call in its steady state: on a GPU, with its convolutions tuned and its graphs made."""
    if torch.cuda.is_initialized():
        for _ in range(_GRAPH_WARM_UP):
            settle(run)
    return run()


def warm_up(run: Run) -> None:
    """Calls one of our entrants until its next call is in its steady state, in which plans are replayed."""
    for _ in range(PLAIN_RUNS):
        run()
    warmed_up(run)


def _entrants(contest: Contest) -> dict[tuple[str, str], Run]:
    sides = {"peers": contest.peers, "beside": contest.beside, "ours": contest.ours}
    return {(side, name): run for side, runs in sides.items() for name, run in runs.items()}


def _compared(case: Case) -> tuple[Contest, dict[tuple[str, str], float]]:
    """The case's entrants, warmed up and found to agree, and each one's error."""
    torch.manual_seed(0)
    torch.compiler.reset()  # or a new shape would compile dynamically, and the ninth not at all

    def results_of(run: Run) -> list[Tensor]:
        return [leaf.detach().float() for leaf in tree_leaves(contest.comparable(warmed_up(run)))]

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch")
        contest, errors = case.prepare(), {}
        expected = results_of(contest.exact) if contest.exact else None
        for (side, name), run in _entrants(contest).items():
            if side == "ours":
                warm_up(run)
            results = results_of(run)
            expected = expected or results
            if contest.tolerance is None:
                continue
            pairs = zip(results, expected, strict=True)
            errors[side, name] = error = max((relative_error(*pair) for pair in pairs), default=0.0)
            allowed = contest.approximate.get(name, contest.tolerance if side == "ours" else _PEER_TOLERANCE)
            if error > allowed:
                raise RuntimeError(
                    f"{case.op} {case.label}: {name or 'fused'} differs from the exact results "
                    f"by {error:.3g} of their norm, where {allowed:.3g} is allowed"
                )
    return contest, errors


def prepared(case: Case) -> Contest:
    """The case's entrants, warmed up and found to agree."""
    return _compared(case)[0]


def measure(case: Case, setup: Setup, budget: float) -> list[dict[str, Any]]:
    """One result for each of our entrants. `budget` is the least number of seconds to time for."""
    (contest, errors), device = _compared(case), setup.device
    with contest.during():
        times = time_in_turns(
            _entrants(contest), device, budget, contest.settling_seconds, contest.sample_seconds
        )
    if contest.during is not Contest.during:
        times = times._replace(was_busy=False)  # the case has set the machine's load itself
    peers = {name: times.median(("peers", name)) for name in contest.peers}
    fastest = min(peers, key=peers.__getitem__)
    floor = max(
        contest.bytes and contest.bytes / copy_bandwidth(device),
        contest.flops and contest.flops / convolution_rate(device, setup.dtype),
    )
    errors = errors if contest.approximate else {}
    common = {
        "peer": fastest,
        "peer_seconds": peers,
        "beside_seconds": {name: times.median(("beside", name)) for name in contest.beside},
        "peer_errors": {name: error for (side, name), error in errors.items() if side != "ours"},
        "peer_peak_bytes": peak_bytes(contest.peers[fastest], device),
        "floor_seconds": floor or None,
        "notes": contest.notes,
    }
    rows = []
    for name, run in contest.ours.items():
        ratio = times.ratio(("peers", fastest), ("ours", name))
        own = {
            "op": case.op,
            "case": f"{case.label} {name}".strip(),
            "title": "",
            "seconds": times.median(("ours", name)),
            "ratio": ratio.value,
            "spread": ratio.spread,
            "is_noisy": ratio.is_noisy,
            "error": errors.get(("ours", name)),
            "peak_bytes": peak_bytes(run, device),
        }
        rows.append(own | common)
    return rows
