"""Every call that captures or replays a CUDA graph."""

import contextlib
import gc
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, cuda

from ..kernels.devices import is_capturing

Result = TypeVar("Result")

DEVICE_TYPE = "cuda"
EXCLUSIVE = threading.RLock()
"""A process may capture one graph at a time, and must not synchronise the device meanwhile."""


def can_capture(device: torch.device) -> bool:
    return (
        device.type == DEVICE_TYPE
        and os.environ.get("YOLO_KERNELS_GRAPHS") != "0"
        and not is_capturing(device)
    )


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """The collector might destroy some other graph, which is forbidden during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _unfilled() -> Iterator[None]:
    """Deterministic mode, which upstream turns on, would record a fill of every map that a kernel writes."""
    was_filling = torch._C._get_deterministic_fill_uninitialized_memory()
    torch._C._set_deterministic_fill_uninitialized_memory(False)
    try:
        yield
    finally:
        torch._C._set_deterministic_fill_uninitialized_memory(was_filling)


class Pool:
    """Graphs that take turns in the same memory, and the fixed tensors through which they are fed and read.

    Whatever one graph leaves there is lost when another runs.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._handle = cuda.graph_pool_handle()
        # Memory is reused only within a stream. It is the pool's own, as cuBLAS keeps a workspace for each.
        self._capturing_stream = cuda.Stream(device)
        self._latest_stream = cuda.current_stream(device)
        self._places: dict[tuple[str, int], list[Tensor]] = {}
        self._bytes = 0

    def fixed(self, role: str, likes: Sequence[Tensor]) -> list[Tensor]:
        """Uninitialised tensors like these. Those of one role and position share memory where they fit."""
        tensors = []
        for position, like in enumerate(likes):
            places = self._places.setdefault((role, position), [])
            if not places or len(places[-1]) < like.nbytes:
                places.append(torch.empty(like.nbytes, dtype=torch.uint8, device=self.device))
            strides = torch.empty_like(like, device="meta").stride()
            tensors.append(places[-1][: like.nbytes].view(like.dtype).as_strided(like.shape, strides))
        return tensors

    def capture(self, function: Callable[[], Result]) -> tuple[Any, Result]:
        """A graph of the work that `function` asks for, none of which is done yet, and what it returned."""
        kind = self.device.type
        # Autocast's cache would hand the graph a weight's old cast, which is then freed.
        uncached = torch.autocast(kind, enabled=torch.is_autocast_enabled(kind), cache_enabled=False)
        with EXCLUSIVE, _uncollected(), _unfilled(), cuda.device(self.device), uncached:
            cuda.empty_cache()
            before, graph = cuda.memory_reserved(self.device), cuda.CUDAGraph()
            # A failed capture does not restore the stream itself. In the default error mode, a data loader's
            # pinning thread or NCCL's watchdog would fail it.
            with (
                cuda.stream(self._capturing_stream),
                cuda.graph(graph, self._handle, self._capturing_stream, capture_error_mode="thread_local"),
            ):
                result = function()
            self._bytes += cuda.memory_reserved(self.device) - before
        return graph, result

    def leaves_room(self) -> bool:
        """Whether the same work would fit beside the graphs, whose memory nothing else can use."""
        return cuda.mem_get_info(self.device)[0] >= self._bytes

    def take_turn(self) -> None:
        """Make the current stream wait for the one that last used the pool."""
        stream = cuda.current_stream(self.device)
        if stream != self._latest_stream:
            stream.wait_stream(self._latest_stream)
            self._latest_stream = stream
            for places in self._places.values():
                for place in places:
                    place.record_stream(stream)
