"""Sends a worker's batches to the main process, in shared memory that is used again and again.

The page faults of fresh shared memory take longer than drawing the images. So a worker keeps its buffers, and
the first byte of each tells whether it is on loan. The main process clears that byte when the last tensor
that views the batch is freed. A program may therefore keep a batch for as long as it likes.
"""

import collections
import math
import os
import shutil
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .pictures import new_bytes

_FREE, _LENT, _ABANDONED = range(3)
_HEADER = 64  # bytes, so that the images start on a cache line
_MOST_BUFFERS = 8  # older ones are left to the program that holds them
_SHARED_FOLDER = "/dev/shm"


class _Forks:
    """A forked process may read a batch that its parent has freed, so such a batch is never given back."""

    count = 0

    @classmethod
    def note(cls) -> None:
        cls.count += 1


os.register_at_fork(before=_Forks.note)


class _Call:
    """Is unpickled as `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._recipe = function, arguments

    def __reduce__(self) -> Any:
        return self._recipe


def _has_room() -> bool:
    """Spare buffers must not fill a container's small allowance of shared memory."""
    if not os.path.isdir(_SHARED_FOLDER):
        return True
    usage = shutil.disk_usage(_SHARED_FOLDER)
    return usage.free > usage.used


def _images_in(memory: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return memory[_HEADER : _HEADER + math.prod(shape)].reshape(shape)


def _borrow(buffer: Tensor, shape: tuple[int, ...]) -> Tensor:
    memory = buffer.numpy()
    images = _images_in(memory, shape)
    weakref.finalize(images, _give_back, memory, _Forks.count).atexit = False
    return torch.from_numpy(images)  # its storage keeps `images` alive


def _give_back(memory: np.ndarray, forks: int) -> None:
    memory[0] = _FREE if forks == _Forks.count else _ABANDONED


class Sender:
    """One worker's buffers."""

    def __init__(self) -> None:
        self._lent: collections.deque[Tensor] = collections.deque(maxlen=_MOST_BUFFERS)
        self._buffer: Tensor | None = None

    def new_batch(self, *shape: int) -> Tensor:
        """The images to draw the next batch into."""
        size, self._buffer = _HEADER + math.prod(shape), None
        for _ in range(len(self._lent)):
            buffer = self._lent.popleft()
            if (state := buffer.numpy()[0]) == _LENT:
                self._lent.append(buffer)
            elif state == _FREE and len(buffer) >= size:
                self._buffer = buffer
        if not _has_room():
            self._lent.clear()
            self._buffer = None
            return new_bytes(*shape)
        if self._buffer is None:
            self._buffer = torch.from_numpy(np.zeros(size, np.uint8)).share_memory_()
        return torch.from_numpy(_images_in(self._buffer.numpy(), shape))

    def packed(self, value: Any, images: Tensor) -> Any:
        """What to send for one entry of the batch whose images came from `new_batch`.

        Labels go through the pipe, which is quicker than passing a file descriptor for each tensor.
        """
        if value is not images:
            return (
                _Call(torch.from_numpy, value.numpy())
                if type(value) is Tensor and _is_small(value)
                else value
            )
        if (buffer := self._buffer) is None:
            return images
        buffer.numpy()[0], self._buffer = _LENT, None
        self._lent.append(buffer)
        return _Call(_borrow, buffer, tuple(images.shape))


def _is_small(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and 0 < tensor.nbytes < 1 << 16 and not tensor.requires_grad
