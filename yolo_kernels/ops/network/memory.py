"""Memory that outlasts a call, since fresh pages cost a CPU as much as a small layer does."""

import contextlib
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor


class Memory:
    """One call's buffers. Each grows to the largest size that was asked of it."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, Tensor] = {}

    def take(self, name: Hashable, shape: Sequence[int]) -> Tensor:
        """A contiguous float32 tensor, which lasts until `name` is next taken."""
        size = math.prod(shape)
        if name not in self._buffers or self._buffers[name].numel() < size:
            self._buffers.pop(name, None)
            with torch.inference_mode(False):
                self._buffers[name] = torch.empty(size, dtype=torch.float32, device="cpu")
        return self._buffers[name][:size].view(shape)


class Memories:
    """A `Memory` for each of the calls that run at once. A copy starts empty."""

    def __init__(self) -> None:
        self._idle: list[Memory] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Memories, ()

    @contextlib.contextmanager
    def lease(self) -> Iterator[Memory]:
        try:
            memory = self._idle.pop()
        except IndexError:
            memory = Memory()
        try:
            yield memory
        finally:
            self._idle.append(memory)
