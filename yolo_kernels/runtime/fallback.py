"""Tells the user when work takes a slower path than it should."""

import os
import warnings
from collections.abc import Hashable

_reported: set[Hashable] = set()


def report_fallback(action: str, problem: str, key: Hashable = None) -> None:
    """Warn once that "yolo_kernels is {action}, because {problem}", or raise under YOLO_KERNELS_STRICT=1.

    Calls with equal `key`s share one warning. By default, each problem has its own.
    """
    if os.environ.get("YOLO_KERNELS_STRICT") == "1":
        raise RuntimeError(f"YOLO_KERNELS_STRICT forbids {action}, but {problem}.")
    if (key := problem if key is None else key) not in _reported:
        _reported.add(key)
        warnings.warn(f"yolo_kernels is {action}, because {problem}.", stacklevel=2)
