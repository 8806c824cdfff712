"""Decides whether a function still does what upstream's does, and tells the user."""

import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from ....runtime.dispatch import isolated

EDITED = "its code differs from the versions that are known"

_told: set[str] = set()


def tell(part: str, verdict: str) -> None:
    """Once for each part and verdict, and from the first rank alone."""
    line = f"yolo_kernels: {part}: {verdict}"
    if line not in _told and os.environ.get("RANK", "0") in ("0", "-1"):
        print(line, file=sys.stderr, flush=True)
    _told.add(line)


def is_swapped(part: str, is_familiar: bool, trial: Callable[[], tuple[Any, Any]]) -> bool:
    """`trial` gives our results and the user's on fixed inputs. It runs only if the code looks familiar."""
    reason = None if is_familiar else EDITED
    if is_familiar:
        try:
            torch.testing.assert_close(*isolated(trial), rtol=1e-4, atol=2e-5)
        except Exception:  # whatever the user's code raised, it is not the code that we know
            reason = "its results differ from upstream's"
    tell(part, f"left as written, since {reason}" if reason else "swapped")
    return reason is None
