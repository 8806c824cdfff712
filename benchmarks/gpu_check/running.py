"""Runs one part, within its time, whatever its processes do."""

import contextlib
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from .parts import Cases, Command
from .worker import Listing, Outcome, work

ROOT = Path(__file__).parents[2]

Entry = dict[str, Any]
"""A part's or a case's entry in the record."""

_KEPT_LINES = 60


def _end_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def run_command(command: Command, deadline: float) -> Entry:
    """Keeps the output's totals, and its end if the program failed. `deadline` is a `time.monotonic()`."""
    if not shutil.which(command.arguments[0]):
        return {"verdict": "skipped", "summary": [f"{command.arguments[0]} is not on PATH"]}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with subprocess.Popen(
            command.arguments,
            cwd=ROOT,
            env=os.environ | dict(command.environment),
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as process:
            try:
                verdict = "failed" if process.wait(deadline - time.monotonic()) else "passed"
            except subprocess.TimeoutExpired:
                verdict = "timed out"
            finally:
                _end_group(process.pid)
        log.seek(0)
        lines = log.read().splitlines()
    totals = [line.strip("= ") for line in lines if re.search(r"\d+ (passed|failed)|[RK] SUMMARY", line)]
    output = {} if verdict == "passed" else {"output": "\n".join(lines[-_KEPT_LINES:])}
    return {"verdict": verdict, "summary": totals} | output


@contextlib.contextmanager
def _worker(target: Callable[..., None], part: Cases, first: int) -> Iterator[Callable[[float], Any]]:
    """Yields a function that waits for the worker's next message, until a deadline, or gives None."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=target, args=(part, first, theirs))
    process.start()
    theirs.close()

    def receive(deadline: float, connection: Connection = ours) -> Listing | Outcome | None:
        try:
            return connection.recv() if connection.poll(max(0, deadline - time.monotonic())) else None
        except EOFError:
            process.join(5)
            return Outcome([], f"The process ended with status {process.exitcode}\n", is_poisoned=True)

    try:
        yield receive
    finally:
        assert process.pid is not None
        _end_group(process.pid)
        process.kill()  # in case it had not yet made its group
        process.join()


def run_cases(
    part: Cases, deadline: float, target: Callable[..., None] = work
) -> Iterator[tuple[Entry, dict[str, Any] | None]]:
    """Yields each case's entry as it ends, with the part's benchmark record so far."""
    names: list[str] | None = None
    benchmark, done = None, 0
    while (names is None or done < len(names)) and time.monotonic() < deadline:
        with _worker(target, part, done) as receive:
            listing = receive(deadline)
            if not isinstance(listing, Listing):
                yield _entry("starting", listing, 0), benchmark
                break
            names, benchmark = listing.names, benchmark or listing.benchmark
            for name in names[done:]:
                start = time.monotonic()
                outcome = receive(min(deadline, start + part.case_seconds))
                benchmark["results"] += outcome.rows if outcome else []
                done += 1
                yield _entry(name, outcome, time.monotonic() - start), benchmark
                if outcome is None or outcome.is_poisoned:
                    break
    for name in (names or [])[done:]:
        yield {"name": name, "verdict": "not run"}, benchmark


def _entry(name: str, outcome: Outcome | None, seconds: float) -> Entry:
    verdict = "timed out" if outcome is None else "failed" if outcome.error else "passed"
    details = {"traceback": outcome.error} if outcome and outcome.error else {}
    return {"name": name, "verdict": verdict, "seconds": round(seconds, 1)} | details
