"""Tells the user, on standard error, that kernels are being compiled. Under DDP, only rank 0 does."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator

import torch.distributed as dist


def _write(text: str) -> None:
    is_distributed = dist.is_available() and dist.is_initialized()
    is_first_rank = dist.get_rank() == 0 if is_distributed else os.environ.get("RANK", "0") in ("0", "-1")
    if is_first_rank and sys.stderr is not None:
        print(text, end="", file=sys.stderr, flush=True)


def announce(text: str) -> None:
    _write(f"yolo_kernels: {text}\n")


@contextlib.contextmanager
def progress_line(title: str) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the number done. A terminal's line is redrawn, and a log gets one line."""
    if sys.stderr is None or not sys.stderr.isatty():
        announce(title)
        yield lambda done: None
        return
    start, shown = time.monotonic(), ""

    def show(done: int) -> None:
        nonlocal shown
        if (line := f"\ryolo_kernels: {title}: {done} done in {time.monotonic() - start:.0f} s") != shown:
            _write(shown := line)

    try:
        yield show
    finally:
        _write("\n")
