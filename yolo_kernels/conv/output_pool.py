"""Makes CPU tensors for the caller to keep, and uses one's memory again once nothing refers to it.

The allocator would return a large result to the system, and the next would pay for every page anew.
"""

import math
import sys
import threading
from collections.abc import Sequence

import torch
from torch import Tensor, UntypedStorage

from ..runtime.torch_compat import storage_use_count

_MOST_STORAGES = 2  # in `y = model(x)` in a loop, one result is still held while the next is made


def _references(storages: list[UntypedStorage], index: int) -> tuple[int, int]:
    """Those of tensors, with their views and NumPy arrays, and those to the storage's own Python object."""
    return storage_use_count(storages[index]), sys.getrefcount(storages[index])


_UNUSED = _references([UntypedStorage(4, device="cpu")], 0)


class OutputPool:
    """Its tensors own ordinary storages, which may be resized, or shared with another process."""

    def __init__(self) -> None:
        self._storages: list[UntypedStorage] = []
        self._lock = threading.Lock()

    def take(self, shape: Sequence[int]) -> Tensor:
        """A contiguous float32 tensor."""
        size, storages = 4 * math.prod(shape), self._storages
        with self._lock:
            for index in range(len(storages)):
                fits = storages[index].nbytes() == size and not storages[index].is_shared()
                if fits and _references(storages, index) == _UNUSED:
                    storages.append(storages.pop(index))
                    break
            else:
                storages.append(UntypedStorage(size, device="cpu"))
                del storages[:-_MOST_STORAGES]
            return torch.empty(0, dtype=torch.float32, device="cpu").set_(storages[-1], 0, shape, ())
