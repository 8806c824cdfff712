"""Runs a part's cases in a process of their own, and reports each as it ends."""

import functools
import os
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from .parts import Cases


class Listing(NamedTuple):
    """The worker's first message."""

    names: list[str]
    benchmark: dict[str, Any]
    """An empty record of `yolo-kernels bench` for this part."""


class Outcome(NamedTuple):
    """The worker's message after each case. With an `error`, the case failed."""

    rows: list[dict[str, Any]]
    error: str = ""
    is_poisoned: bool = False
    """CUDA is unusable after an illegal access, so the next case needs a new process."""


def _list_cases(part: Cases) -> tuple[dict[str, Callable[[], Any]], dict[str, Any]]:
    from yolo_kernels.bench import cases, measuring, record
    from yolo_kernels.bench.case import Setup

    from . import references

    model, batch, size, compiles_peers, all_shapes, seconds = part.workload
    setup = Setup(torch.device("cuda", 0), torch.float16, model, batch, size, compiles_peers, all_shapes)
    if not part.is_timed:
        return references.checks(part.families, setup), record.start(setup)
    torch.backends.cudnn.benchmark = True
    timings: dict[str, Callable[[], Any]] = {
        f"{case.op} {case.label}": functools.partial(measuring.measure, case, setup, seconds)
        for case in cases.select(setup, part.families)
    }
    return timings, record.start(setup)


def _is_poisoned() -> bool:
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def work(part: Cases, first: int, driver: Connection, list_cases: Any = _list_cases) -> None:
    """Runs the cases from number `first` on."""
    os.setsid()  # so that the driver can end this process together with its children
    os.environ["YOLO_KERNELS_STRICT"] = "1"  # a fallback would be recorded as if it were the kernel
    try:
        cases, benchmark = list_cases(part)
    except Exception:
        return driver.send(Outcome([], traceback.format_exc()))
    driver.send(Listing(list(cases), benchmark))
    for case in list(cases.values())[first:]:
        try:
            rows = case()
            torch.cuda.synchronize()  # or a kernel's error would be charged to the next case
            outcome = Outcome(rows if part.is_timed else [])
        except Exception:
            outcome = Outcome([], traceback.format_exc(), _is_poisoned())
        driver.send(outcome)
        if outcome.is_poisoned:
            return None
    return None
