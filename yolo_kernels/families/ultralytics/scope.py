"""Tells whether the work that is under way on this thread should be fused.

The package's loss and NMS are shared by all its models. After `patch(a)`, they must be swapped during
`a.val()`, and not during `b.val()`.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

from torch import nn


class Scope(threading.local):
    is_on = False
    """`accelerate` changes this default, on the class."""
    patch: Callable[[nn.Module], nn.Module] | None = None
    """Patches a network that a patched `YOLO` object builds or loads for its work."""


current = Scope()


def is_on() -> bool:
    return current.is_on


@contextlib.contextmanager
def entered(is_on: bool, patch: Callable[[nn.Module], nn.Module] | None = None) -> Iterator[None]:
    previous = vars(current).copy()
    current.is_on, current.patch = is_on, patch
    try:
        yield
    finally:
        vars(current).clear()
        vars(current).update(previous)
