"""Uninitialised tensors for kernels to fill.

In deterministic mode, which upstream's training turns on, `torch.empty` fills its result with NaN: one more
launch and one more pass over memory for every buffer. The setting that stops this is global, so these
functions leave it alone and use the allocator's entry point for compiled code, which never fills.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .devices import allocate

_REAL_TYPES = (Tensor, nn.Parameter)


def empty_strided(
    like: Tensor, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype | None = None
) -> Tensor:
    """A new tensor on the device of `like` and, by default, of its dtype."""
    if type(like) not in _REAL_TYPES:  # a fake tensor, for example
        return like.new_empty_strided(shape, strides, dtype=dtype)
    return allocate(tuple(shape), tuple(strides), dtype or like.dtype, like.device)


def empty(
    like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None, channels_last: bool = False
) -> Tensor:
    """A new dense tensor on the device of `like` and, by default, of its dtype."""
    if type(like) not in _REAL_TYPES:  # its sizes may be symbols, which cannot be a cache's key
        return empty_strided(like, shape, _dense_strides.__wrapped__(shape, channels_last), dtype)
    shape = tuple(shape)
    return allocate(shape, _dense_strides(shape, channels_last), dtype or like.dtype, like.device)


def empty_like(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """As `torch.empty_like`: dense, with the axes in the same order in memory."""
    if type(like) not in _REAL_TYPES:
        return torch.empty_like(like, dtype=dtype)
    shape = tuple(like.shape)
    return allocate(shape, _preserved_strides(shape, like.stride()), dtype or like.dtype, like.device)


def contiguous(x: Tensor) -> Tensor:
    """As `x.contiguous()`, which would fill the copy before writing it."""
    return x if x.is_contiguous() else empty(x, x.shape).copy_(x)


@functools.lru_cache(4096)
def _dense_strides(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    strides = [0] * len(shape)
    step: Any = 1  # a symbol for a fake tensor
    for axis in (1, 3, 2, 0) if channels_last else reversed(range(len(shape))):
        strides[axis], step = step, step * torch.sym_max(shape[axis], 1)
    return tuple(strides)


@functools.lru_cache(4096)
def _preserved_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """`strides` with any gaps closed. Broadcast axes go outermost."""
    dense, step = [0] * len(shape), 1
    for axis in sorted(
        range(len(shape)), key=lambda axis: (strides[axis] or math.inf, shape[axis] > 1, -axis)
    ):
        dense[axis], step = step, step * max(shape[axis], 1)
    has_gaps = any(size > 1 and new != old for size, new, old in zip(shape, dense, strides, strict=True))
    return tuple(dense) if has_gaps and 0 not in shape else strides
