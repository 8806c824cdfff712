"""Tells the user which parts of their program were swapped."""

import os
import sys

_told: dict[str, list[str]] = {}


def tell(part: str, verdict: str) -> None:
    """Print a part's verdict when it changes, from the first rank alone.

    A part that goes back and forth, such as a loss that only some batches can use, says so once.
    """
    told = _told.setdefault(part, [])
    if verdict in told:
        if verdict == told[-1] or len(set(told)) < len(told):
            return
        line = f"{verdict} (it varies from call to call; only new reasons will be reported)"
    else:
        line = verdict
    told.append(verdict)
    if os.environ.get("RANK", "0") in ("0", "-1"):
        print(f"yolo_kernels: {part}: {line}", file=sys.stderr, flush=True)
