"""Checks of targets and anchors.

Kernels skip a bad row and leave its number and cause in a word of host memory. On the CPU that raises at
once. A GPU writes the word, which is pinned, when it gets there, and the next call raises: nothing waits.
"""

import functools
import threading

import torch
from torch import Tensor

from ..kernels.arguments import MAX_LEVELS
from ..reference.build_targets import FAULTS, NEIGHBOUR_SHIFTS, first_fault
from .checks import check_floating
from .dispatch import KERNEL_DTYPES

INDEX_LIMIT = 2**31 - 2**20  # kernels number slots and cells in int32, and may step past the last


def check_shapes(targets: Tensor, anchors: Tensor, levels: int, device: torch.device | None) -> None:
    check_floating("targets", targets, device)
    check_floating("anchors", anchors, targets.device)
    rows, sizes = targets.shape, anchors.shape
    if len(rows) != 2 or rows[1] != 6:
        raise ValueError(f"targets must be (rows, 6): image, class, x, y, w, h; not {tuple(rows)}")
    if not 1 <= levels <= MAX_LEVELS:
        raise ValueError(f"there must be 1 to {MAX_LEVELS} levels, not {levels}")
    if len(sizes) != 3 or sizes[0] != levels or sizes[1] < 1 or sizes[2] != 2:
        raise ValueError(f"anchors must be ({levels}, anchors per level, 2), not {tuple(sizes)}")
    if len(NEIGHBOUR_SHIFTS) * levels * sizes[1] * rows[0] > INDEX_LIMIT:
        raise ValueError(f"{rows[0]} targets could make more than {INDEX_LIMIT} matches")


def readable(tensor: Tensor) -> Tensor:
    """Matching is in float32, so wider inputs lose nothing by being narrowed first."""
    return tensor if tensor.dtype in KERNEL_DTYPES else tensor.float()


def _error(row: int, cause: int, targets: Tensor | None) -> ValueError:
    if targets is None:
        return ValueError(f"row {row} of an earlier call's targets was bad, and was skipped: {FAULTS[cause]}")
    values = ", ".join(f"{value:g}" for value in targets[row].tolist())
    return ValueError(f"row {row} of the targets is bad: {FAULTS[cause]} (the row is {values})")


def check_rows(targets: Tensor, images: int, classes: int) -> None:
    """What the kernels check, for the reference."""
    if fault := first_fault(targets, images, classes):
        raise _error(*fault, targets)


class Status:
    """The word that kernels report into: zero, or row * 256 + 1 + the position of the cause in `FAULTS`."""

    def __init__(self, deferred: bool) -> None:
        self.deferred = deferred
        self.tensor = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=deferred)
        self._word = self.tensor.numpy().data

    def before_launch(self) -> None:
        self._raise(None)

    def after_launch(self, targets: Tensor) -> None:
        if not self.deferred:
            self._raise(targets)

    def _raise(self, targets: Tensor | None) -> None:
        if word := self._word[0]:
            self._word[0] = 0
            raise _error(word >> 8, (word & 255) - 1, targets)


class _PerThread(threading.local):
    status: Status | None = None


_cpu = _PerThread()


@functools.cache
def _gpu_status(device: torch.device) -> Status:
    return Status(deferred=True)


def status_for(device: torch.device) -> Status:
    if device.type == "cuda":
        return _gpu_status(device)
    if _cpu.status is None:
        _cpu.status = Status(deferred=False)
    return _cpu.status
