"""Checks of targets and anchors.

A kernel skips a bad row, and writes its number and the cause to a status word in host memory. On the CPU the
same call raises. A GPU writes to the pinned word whenever it gets there, so the next call raises, and the
host never waits.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..kernels.devices import launch
from ..reference.build_targets import FAULTS, NEIGHBOUR_SHIFTS, first_fault
from .checks import ArgumentError, check_floating
from .dispatch import KERNEL_DTYPES

INDEX_LIMIT = 2**31 - 2**20  # kernels number slots and cells in int32, and may step past the last


def check_target_shape(targets: Tensor, device: torch.device) -> None:
    check_floating("targets", targets, device)
    shape = targets.shape
    if len(shape) != 2 or shape[1] != 6:
        raise ArgumentError(f"targets must be (rows, 6): image, class, x, y, w, h; not {tuple(shape)}")
    if shape[0] > INDEX_LIMIT:
        raise ArgumentError(f"targets must have no more than {INDEX_LIMIT} rows, not {shape[0]}")


def check_targets(targets: Tensor, anchors: Tensor) -> None:
    """Check the shape of `targets`, given anchors that have passed `check_anchors`."""
    check_target_shape(targets, anchors.device)
    if len(NEIGHBOUR_SHIFTS) * (anchors.numel() // 2) * targets.shape[0] > INDEX_LIMIT:
        raise ArgumentError(f"{targets.shape[0]} targets could make more than {INDEX_LIMIT} matches")


def readable(tensor: Tensor) -> Tensor:
    """`tensor` in a dtype that kernels read. They compute in float32, so float64 is narrowed to that."""
    return tensor if tensor.dtype in KERNEL_DTYPES else tensor.float()


def _error(row: int, cause: int, targets: Tensor | None) -> ValueError:
    if targets is None:
        return ValueError(f"row {row} of an earlier call's targets was bad, and was skipped: {FAULTS[cause]}")
    values = ", ".join(f"{value:g}" for value in targets[row].tolist())
    return ArgumentError(f"row {row} of the targets is bad: {FAULTS[cause]} (the row is {values})")


def check_rows(targets: Tensor, images: int, classes: int) -> None:
    """The check that the kernels make on each row, for calls that take the reference."""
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


def launch_checked(kernel: Callable[..., None], targets: Tensor, *arguments: Any) -> None:
    """Launch `kernel(*arguments, status)`, and raise if it, or an earlier one on a GPU, met a bad row."""
    device = targets.device
    status = status_for(device)
    status.before_launch()
    launch(kernel, device, *arguments, status.tensor)
    status.after_launch(targets)
