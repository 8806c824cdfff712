"""Keeps measured times on disk. It is only a cache: whatever cannot be read or written is measured again.

Each call has a file of its own, which is replaced whole. So processes that tune at once need no lock.
"""

import contextlib
import hashlib
import json
import math
import os
import tempfile
from collections.abc import Collection
from pathlib import Path

from .trials import Times

VERSION = 1


def _path(subject: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.environ.get("YOLO_KERNELS_CACHE") or os.path.join(home, "yolo_kernels")
    return Path(folder, "convolutions", f"{hashlib.sha256(subject.encode()).hexdigest()[:32]}.json")


def read(subject: str, names: Collection[str]) -> dict[str, Times] | None:
    """The times of exactly these candidates. `subject` holds all that they depend on."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError):
        record = json.loads(_path(subject).read_bytes())
        times = {name: Times(**record["times"][name]) for name in names}
        are_times = all(math.isfinite(seconds) and seconds >= 0 for own in times.values() for seconds in own)
        if record["version"] == VERSION and record["subject"] == subject and are_times:
            return times
    return None


def write(subject: str, times: dict[str, Times]) -> None:
    path = _path(subject)
    record = {
        "version": VERSION,
        "subject": subject,
        "times": {name: own._asdict() for name, own in times.items()},
    }
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_text(json.dumps(record, indent=1))
            draft.replace(path)
