"""CPU memory that is reused between calls, since faulting in fresh pages costs as much as a small layer."""

import contextlib
import math
import mmap
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.devices import allocate

_CPU = torch.device("cpu")
_SLAB_FLOATS = 8 << 20
ALIGNMENT = 16  # floats: a cache line


def _on_huge_pages(size: int) -> Tensor:
    """A float32 vector. Only the pages that are written take up memory."""
    pages = mmap.mmap(-1, 4 * size, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # not every system has them
        pages.madvise(mmap.MADV_HUGEPAGE)
    with torch.inference_mode(False):
        return torch.frombuffer(pages, dtype=torch.float32)


class WeightArena:
    """Packs long-lived vectors side by side on huge pages. Most are too small to fill one alone."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, device="cpu")

    def take(self, size: int) -> Tensor:
        if len(self._rest) < size:
            self._rest = _on_huge_pages(max(size, _SLAB_FLOATS))
        taken, self._rest = self._rest[:size], self._rest[size + -size % ALIGNMENT :]
        return taken


class Workspace:
    """One call's buffers. Each grows to the largest size that was asked of it."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, Tensor] = {}

    def take(self, name: Hashable, shape: Sequence[int], channels_last: bool = False) -> Tensor:
        """A dense float32 tensor, which lasts until `name` is next taken."""
        size = math.prod(shape)
        if name not in self._buffers or self._buffers[name].numel() < size:
            self._buffers.pop(name, None)
            with torch.inference_mode(False):
                self._buffers[name] = allocate((size,), (1,), torch.float32, _CPU)
        if not channels_last:
            return self._buffers[name][:size].view(shape)
        images, channels, height, width = shape
        return self._buffers[name][:size].view(images, height, width, channels).permute(0, 3, 1, 2)


class WorkspacePool:
    """A `Workspace` for each of the calls that run at once. A copy starts empty."""

    def __init__(self) -> None:
        self._idle: list[Workspace] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkspacePool, ()

    @contextlib.contextmanager
    def lease(self) -> Iterator[Workspace]:
        try:
            memory = self._idle.pop()
        except IndexError:
            memory = Workspace()
        try:
            yield memory
        finally:
            self._idle.append(memory)
