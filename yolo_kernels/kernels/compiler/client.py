"""Hands kernels to the compiler's processes, and waits for them or not. It starts no thread."""

import contextlib
import functools
import multiprocessing
import os
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Collection
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from .progress import announce, progress_line
from .release import is_checked

if TYPE_CHECKING:
    from .variant import Variant

_MOST_PROCESSES = 32  # each takes some 150 MB of its own
_FEWEST_FOR_A_SERVER = 4  # kernels; fewer are compiled sooner than a new process imports torch
_POLL_SECONDS = 0.02


def _process_count() -> int:
    if (text := os.environ.get("YOLO_KERNELS_COMPILE_PROCESSES")) is not None:
        if not text.isdecimal():
            raise ValueError(f"YOLO_KERNELS_COMPILE_PROCESSES must be a whole number, not {text!r}")
        return int(text)
    if sys.platform != "linux" or not sys.executable or getattr(sys, "frozen", False):
        return 0
    return min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)


class CompilerPool:
    """Fills Triton's cache ahead of the launches.

    It only saves time. Whatever it leaves out or fails at is compiled by the kernel's first launch, which
    also reports any error. With no `processes`, that is every kernel.
    """

    def __init__(self, processes: int) -> None:
        self.processes = processes
        self._pending: set[str] = set()  # digests
        self._server: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._lock = threading.Lock()
        self._has_announced = False

    def compile(self, variants: Collection["Variant"]) -> None:
        """Compiles them before anything that waits in the background, and shows progress meanwhile."""
        missing = self._missing(variants)
        self._collect()
        if self._server or len(missing) >= _FEWEST_FOR_A_SERVER:
            self._submit(missing, is_urgent=True)
            self._wait_for({variant.digest for variant in missing})
        elif missing:  # the cache is cold, so more will follow, and the server can start up meanwhile
            with self._lock, contextlib.suppress(OSError):
                self._server = self._server or self._start_server()

    def compile_in_background(self, variants: Collection["Variant"]) -> None:
        missing = [variant for variant in self._missing(variants) if variant.digest not in self._pending]
        if missing and not self._has_announced:
            self._has_announced = True
            announce("compiling GPU kernels in the background; convolutions run on cuDNN meanwhile")
        self._submit(missing, is_urgent=False)

    def has_finished(self, variants: Collection["Variant"]) -> bool:
        self._collect()
        return not self._pending or self._pending.isdisjoint(variant.digest for variant in variants)

    def wait(self) -> None:
        """Returns when all that has been submitted so far is compiled."""
        self._wait_for(set(self._pending))

    def close(self) -> None:
        """Lets go of the server, which then ends."""
        if self._server:
            self._server[1].close()
        self._server, self._pending = None, set()

    def _missing(self, variants: Collection["Variant"]) -> list["Variant"]:
        return [variant for variant in variants if not variant.is_cached()] if self.processes else []

    def _submit(self, variants: list["Variant"], is_urgent: bool) -> None:
        self._collect()
        with self._lock:
            try:
                for variant in variants:
                    self._server = self._server or self._start_server()
                    self._pending.add(variant.digest)
                    self._server[1].send((variant, is_urgent))
            except OSError as error:
                self._give_up(str(error))

    def _start_server(self) -> tuple["subprocess.Popen[bytes]", Connection]:
        ours, theirs = multiprocessing.Pipe()
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.server", str(theirs.fileno()), str(self.processes)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that Ctrl-C interrupts the user's program alone
            )
        return process, ours

    def _collect(self) -> None:
        """Notes which kernels are done, without blocking."""
        with self._lock:
            if not self._server:
                return
            process, connection = self._server
            try:
                while connection.poll():
                    self._pending.discard(connection.recv())
            except (EOFError, OSError):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(1)
                if self._pending:
                    self._give_up("the compiler's process ended early")
                self.close()

    def _give_up(self, cause: str) -> None:
        self.close()
        self.processes = 0
        warnings.warn(f"yolo_kernels is compiling its kernels one at a time, because {cause}.", stacklevel=2)

    def _wait_for(self, digests: set[str]) -> None:
        if not digests:
            return
        with progress_line(f"compiling {len(digests)} GPU kernels, {self.processes} at a time") as show:
            while left := len(digests & self._pending):
                show(len(digests) - left)
                time.sleep(_POLL_SECONDS)
                self._collect()
            show(len(digests))


@functools.cache
def pool() -> CompilerPool:
    """This process's pool."""
    processes = _process_count()
    return CompilerPool(processes if is_checked() else 0)


def _forget_after_fork() -> None:
    """A data loader's worker must neither read the parent's replies nor keep the parent's server alive."""
    if pool.cache_info().currsize:
        pool().close()
        pool.cache_clear()


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_forget_after_fork)
