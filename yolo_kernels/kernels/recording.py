"""The hook through which plan/replay/ sees the work that bypasses PyTorch: kernel calls and allocations."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol

import torch


class Listener(Protocol):
    """Each method does the work, and notes it."""

    def allocate(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor: ...

    def launch(self, launch: Any, pointers: tuple[Any, ...]) -> None:
        """A Triton `Launch`."""

    def call(self, kernel: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """A function of the C++ extension."""


recording: ContextVar[Listener | None] = ContextVar("recording", default=None)


def _call(kernel: Callable[..., Any], *arguments: Any) -> Any:
    listener = recording.get()
    return kernel(*arguments) if listener is None else listener.call(kernel, arguments)


class Recordable:
    """Stands in for a module of the C++ extension, whose functions cannot call the hook themselves."""

    def __init__(self, kernels: Any) -> None:
        self._kernels = kernels

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = vars(self)[name] = functools.partial(_call, getattr(self._kernels, name))
        return function
