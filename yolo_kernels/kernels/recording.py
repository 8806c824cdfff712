"""The hook through which plan/replay/ sees the work that bypasses PyTorch: kernel calls and allocations."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

import torch

Result = TypeVar("Result")


class Listener(Protocol):
    """Each method does the work, and notes it."""

    def allocate(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor: ...

    def launch(self, launch: Any, pointers: tuple[Any, ...]) -> None:
        """A Triton `Launch`."""

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """An `atomic` function, such as one of the C++ extension."""


recording: ContextVar[Listener | None] = ContextVar("recording", default=None)


def atomic(function: Callable[..., Result]) -> Callable[..., Result]:
    """Has a function recorded as one call, so that whatever it decides inside is decided anew each time."""

    def call(*arguments: Any) -> Any:
        listener = recording.get()
        return function(*arguments) if listener is None else listener.call(function, arguments)

    return call


class _Recordable:
    """Stands in for a module of the C++ extension, whose functions cannot call the hook themselves."""

    def __init__(self, kernels: Any) -> None:
        self._kernels = kernels

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = vars(self)[name] = atomic(getattr(self._kernels, name))
        return function


recordable: Callable[[Any], Any] = functools.lru_cache(16)(_Recordable)
