"""Inference and a training step with fewer free cores than threads. The quiet rows are there to compare."""

import contextlib
import copy
import functools
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ... import freeze, patch
from ...kernels.precision import has_fast_bfloat16
from ..case import Case, Contest, Setup
from ..runtimes import ROUNDING_TOLERANCE, all_runtimes
from ..workload import skeleton
from .frozen import SETTLING_SECONDS, enliven
from .model import step_contest

_SAMPLE_SECONDS = 0.25  # at 640 px: a sample spans many of the scheduler's turns, so that every stall counts
_SPIN = "import os, sys\nprint(flush=True)\nwhile os.getppid() == int(sys.argv[1]): pass"


@contextlib.contextmanager
def beside_a_busy_process() -> Iterator[None]:
    """The process also ends if this one is killed."""
    with subprocess.Popen(
        [sys.executable, "-Ic", _SPIN, str(os.getpid())], stdout=subprocess.PIPE
    ) as process:
        try:
            assert process.stdout and process.stdout.readline()
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def on_one_core() -> Iterator[None]:
    """Every thread of this process, as when it has started more threads than its container has cores."""
    own = os.sched_getaffinity(0)
    before: dict[int, set[int]] = {}

    def bind(cores: Any) -> None:
        for thread in map(int, os.listdir("/proc/self/task")):
            with contextlib.suppress(ProcessLookupError):  # it has ended
                earlier = os.sched_getaffinity(thread)
                os.sched_setaffinity(thread, cores or before.get(thread, own))
                before[thread] = earlier

    bind({min(own)})
    try:
        yield
    finally:
        bind(None)


_CONDITIONS: dict[str, Any] = {
    "quiet": contextlib.nullcontext,
    "beside a busy process": beside_a_busy_process,
    "on one core": on_one_core,
}


_ALONE = "channels-last eager, one thread"  # which has no barrier to wait at
_IN_BFLOAT16 = "frozen, bfloat16"


def _variants() -> tuple[str, ...]:
    return ("frozen", _IN_BFLOAT16, "patched") if has_fast_bfloat16() else ("frozen", "patched")


@functools.lru_cache(1)
def _quiet_contest(setup: Setup) -> Contest:
    model = copy.deepcopy(skeleton(setup.model))
    images = torch.rand(1, model.yaml.get("ch", 3), setup.size, setup.size)
    enliven(model, images)
    model.eval().fuse().head.export = True
    stock, patched = copy.deepcopy(model).to(memory_format=torch.channels_last), patch(copy.deepcopy(model))

    @torch.no_grad()
    def alone() -> torch.Tensor:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return stock(images.contiguous(memory_format=torch.channels_last))[0]
        finally:
            torch.set_num_threads(threads)

    ours: dict[str, Any] = {
        "frozen": freeze(model),
        _IN_BFLOAT16: freeze(model, torch.bfloat16),
        "patched": torch.no_grad()(lambda x: patched(x)[0]),
    }
    found, share = all_runtimes(model, images, int8=False), (setup.size / 640) ** 2
    return Contest(
        ours={name: functools.partial(ours[name], images) for name in _variants()},
        peers={_ALONE: alone}
        | {name: functools.partial(run, images) for name, run in found.defaults.items()},
        approximate=found.tolerances() | {_IN_BFLOAT16: ROUNDING_TOLERANCE},
        comparable=lambda rows: rows.split([2, 2, rows.shape[2] - 4], 2),
        settling_seconds=SETTLING_SECONDS * share,
        sample_seconds=_SAMPLE_SECONDS * share,
    )


def _inference_contest(setup: Setup, during: Any) -> Contest:
    contest = replace(_quiet_contest(setup), during=during)
    if during is on_one_core:  # the runtimes bind their own threads, and would not stay there
        return replace(contest, peers={_ALONE: contest.peers[_ALONE]})
    return contest


def _step_contest(setup: Setup, during: Any) -> Contest:
    contest = step_contest(replace(setup, compile=False))
    return replace(contest, peers={"NHWC eager": contest.peers["NHWC eager"]}, during=during)


def busy(setup: Setup) -> Iterator[Case]:
    if setup.device.type != "cpu" or sys.platform != "linux":
        return
    setup = replace(setup, dtype=torch.float32)
    for name, during in _CONDITIONS.items():
        contest = functools.partial(_inference_contest, setup, during)
        yield Case("busy", f"{setup.model}, one image, {name},", contest, _variants())
    contest = functools.partial(_step_contest, setup, beside_a_busy_process)
    yield Case("busy", f"{setup.model}, float32, step on {setup.batch}, beside a busy process", contest)
