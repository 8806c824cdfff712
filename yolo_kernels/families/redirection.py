"""Makes a head return some function of its features, so that a model's own code can run up to the head."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

Target = Callable[[Sequence[Tensor]], Any]


class _Redirection(threading.local):
    head: nn.Module | None = None
    target: Target | None = None


_current = _Redirection()


@contextlib.contextmanager
def redirected(head: nn.Module, target: Target) -> Iterator[None]:
    """Here, on this thread, `target_of(head)` is `target`. A family's wrapper of the head asks for it."""
    previous = _current.head, _current.target
    _current.head, _current.target = head, target
    try:
        yield
    finally:
        _current.head, _current.target = previous


def target_of(head: nn.Module) -> Target | None:
    return _current.target if _current.head is head else None
