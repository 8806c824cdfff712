"""The memory that graphs run in, which torch's allocator may take back whenever none is being launched.

Torch keeps a graph's memory in a private pool for as long as the graph lives, so a model that trains from
graphs can run out of memory in validation. Our graphs use ordinary blocks of the caching allocator, allocated
on a stream of their own and freed again. The allocator gives a stream's free blocks to no other stream, so
they keep their addresses and contents. But it returns them to the device before it reports a lack of
memory, and on `empty_cache()`. Each replay therefore first allocates those blocks again, to check that they
are still there and to hold them during the launch. If they are gone, so are the graphs.
"""

import collections
import contextlib
import gc
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import cuda

from ..kernels.devices import is_capturing
from ..runtime import torch_compat as compat
from .recording import EXCLUSIVE, new_stream, record

Result = TypeVar("Result")

DEVICE_TYPE = "cuda" if compat.SUPPORTS_GRAPHS else None
_LARGEST_SMALL_BLOCK = 1 << 20  # the allocator serves larger requests from other segments

_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()
_spare_streams: dict[torch.device, list[cuda.Stream]] = collections.defaultdict(list)


def can_capture(device: torch.device) -> bool:
    return (
        device.type == DEVICE_TYPE
        and os.environ.get("YOLO_KERNELS_GRAPHS") != "0"
        and not is_capturing(device)
    )


class MemoryLost(Exception):
    """The allocator has taken back the memory of a pool's graphs."""


class Pool:
    """Graphs that take turns in the same memory. Whatever one leaves there is lost when another runs.

    Every method needs `lock` to be held.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.lock = device, threading.RLock()
        self.generation = 0
        """Graphs that were captured in an earlier generation must not be replayed."""
        self._stream: Any = None
        self._latest_stream: cuda.Stream | None = None
        self._sizes: list[int] = []
        self._addresses: list[int] = []
        self._frees = 0

    @property
    def is_usable(self) -> bool:
        """Whether torch's allocator is the one that this module describes."""
        return cuda.get_allocator_backend() == "native" and not os.environ.get(
            "PYTORCH_NO_CUDA_MEMORY_CACHING"
        )

    def random_state(self) -> Any:
        """A value that changes whenever random numbers are drawn on the device."""
        return cuda.default_generators[self.device.index].get_offset()

    def clear(self) -> None:
        self.generation += 1
        self._sizes, self._addresses = [], []

    @contextlib.contextmanager
    def _taken(self) -> Iterator[list[int]]:
        """Allocates the pool's blocks for a while, and gives their addresses. Memory may run out partway."""
        (allocate, free), stream = compat.raw_allocator(), self._stream.cuda_stream
        addresses: list[int] = []
        try:
            with cuda.device(self.device.index), contextlib.suppress(torch.OutOfMemoryError):
                for size in self._sizes:
                    addresses.append(allocate(size, stream))
            yield addresses
        finally:
            for address in addresses:
                free(address)

    @contextlib.contextmanager
    def _held(self) -> Iterator[None]:
        """Holds the pool's memory for a while, or clears the pool and raises `MemoryLost`."""
        # Addresses alone prove nothing, since the device may hand out the same ones again.
        if compat.device_frees(self.device.index) == self._frees:
            with self._taken() as addresses:
                if addresses == self._addresses and compat.device_frees(self.device.index) == self._frees:
                    yield
                    return
        self.clear()
        raise MemoryLost

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """The context in which to feed, launch and read a graph, on any stream."""
        stream = cuda.current_stream(self.device.index)
        with self._held():
            if stream != self._latest_stream:
                stream.wait_stream(self._stream)
                self._latest_stream = stream
            try:
                yield
            finally:
                self._stream.wait_stream(stream)  # for the next stream, and for the allocator, to wait on

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """The context of calls to `capture`, whose tensors must all be dropped before it ends."""
        with EXCLUSIVE:
            if self._stream is None:
                spare = _spare_streams[self.device]
                self._stream = spare.pop() if spare else new_stream(self.device)
                weakref.finalize(self, spare.append, self._stream)
                _pools.add(self)
            with contextlib.suppress(MemoryLost), self._held():
                pass
            if not self._sizes:
                self._empty_cache()
            # The collector might destroy some other graph, which is forbidden during a capture.
            was_collecting = gc.isenabled()
            gc.disable()
            try:
                yield
                gc.collect(0)  # cycles that were made meanwhile may hold tensors
                self._find_blocks()
            except BaseException:
                self.clear()
                raise
            finally:
                if was_collecting:
                    gc.enable()

    def capture(self, function: Callable[[], Result]) -> tuple[Any, Result]:
        return record(function, self._stream)

    def _empty_cache(self) -> None:
        """Makes room, which the allocator cannot do during a capture, while sparing the other pools."""
        spared = [self]
        with contextlib.ExitStack() as stack:
            for pool in list(_pools):
                if pool._sizes and pool.lock.acquire(blocking=False):
                    stack.callback(pool.lock.release)
                    with contextlib.suppress(MemoryLost):
                        stack.enter_context(pool._held())
                        spared.append(pool)
            cuda.empty_cache()
            for pool in spared:
                pool._frees = compat.device_frees(pool.device.index)

    def _find_blocks(self) -> None:
        """Lists requests that take exactly the stream's free blocks from a best-fit allocator."""
        starts, sizes = set(), []
        for segment in cuda.memory_snapshot():
            if (segment["device"], segment["stream"]) != (self.device.index, self._stream.cuda_stream):
                continue
            for block in segment["blocks"]:
                size, is_small = block["size"], segment["segment_type"] == "small"
                # What is too small to ask for is the remainder beside a live block, which holds it already.
                if block["state"] == "inactive" and (is_small or size > _LARGEST_SMALL_BLOCK):
                    starts.add(block["address"])
                    pieces, size = divmod(size, _LARGEST_SMALL_BLOCK) if is_small else (0, size)
                    sizes += [_LARGEST_SMALL_BLOCK] * pieces + [size] * (size > 0)
        self._sizes = sorted(sizes, reverse=True)
        with self._taken() as self._addresses:
            if not starts.issubset(self._addresses):  # as when the allocator is set to round requests up
                raise MemoryLost
