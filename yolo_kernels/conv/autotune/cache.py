"""Keeps measured times on disk. It is only a cache: whatever cannot be read or written is measured again.

Each kind of call has a file of its own, which is replaced whole, so processes that tune at once need no lock.
"""

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Collection
from pathlib import Path

from ...files import writing
from .trials import Times

VERSION = 1


def _path(subject: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.environ.get("YOLO_KERNELS_CACHE") or os.path.join(home, "yolo_kernels")
    return Path(folder, "convolutions", f"{hashlib.sha256(subject.encode()).hexdigest()[:32]}.json")


def read(subject: str, names: Collection[str]) -> dict[str, Times] | None:
    """The times of these candidates, if all are there. `subject` spells out all that they depend on."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError):
        record = json.loads(_path(subject).read_bytes())
        times = {name: Times(**record["times"][name]) for name in names}
        are_times = all(math.isfinite(seconds) and seconds >= 0 for own in times.values() for seconds in own)
        if record["version"] == VERSION and record["subject"] == subject and are_times:
            return times
    return None


def write(subject: str, times: dict[str, Times]) -> None:
    record = {
        "version": VERSION,
        "subject": subject,
        "times": {name: own._asdict() for name, own in times.items()},
    }
    with contextlib.suppress(OSError), writing(_path(subject), "w") as file:
        json.dump(record, file, indent=1)
