"""Tells the user which parts of their program were swapped."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

_told: dict[str, list[str]] = {}


def tell(part: str, verdict: str) -> None:
    """Print a part's verdict when it changes, from the first rank alone.

    A part that goes back and forth, such as a loss that only some batches can use, says so once.
    """
    told = _told.setdefault(part, [])
    if verdict in told:
        if verdict == told[-1] or len(set(told)) < len(told):
            return
        line = f"{verdict} (again: it varies, and from now on only new verdicts are printed)"
    else:
        line = verdict
    told.append(verdict)
    if os.environ.get("RANK", "0") in ("0", "-1"):
        print(f"yolo_kernels: {part}: {line}", file=sys.stderr, flush=True)


def telling(function: Callable[..., Any], part: str, verdict: str) -> Callable[..., Any]:
    """`function`, with a verdict that is printed when it is first used."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        tell(part, verdict)
        return function(*args, **kwargs)

    return wrapper
