"""Keeps what was computed from some CPU weights, such as their packed form, until one of them changes.

Nothing but its values shows that a weight has changed: an update through `.data` or NumPy moves no version
counter. So every call hashes every bit of the weights, which takes about 0.5 ms for YOLOv5s.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..kernels.interfaces import CpuConvKernels

Value = TypeVar("Value")

_REPAYING_CALLS = 3  # a value that serves fewer has cost more time than it saved
_MOST_LOSSES = 2


class _Hasher(NamedTuple):
    kernels: CpuConvKernels
    addresses: list[int]
    digest: Callable[[], list[int]] | None
    """None if a weight has gaps in its memory."""


@dataclass
class _State(Generic[Value]):
    """The weights from one change to the next."""

    digest: list[int]
    losses: int
    """How many states in a row, just before this one, did not last for `_REPAYING_CALLS`."""
    calls: int = 0
    value: Value | None = None
    finalizer: Any = None

    def drop_value(self) -> None:
        self.value = None


def _is_dense(weight: Tensor) -> bool:
    return weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last)


class WeightCache(Generic[Value]):
    """One value, for weights whose shapes, strides and dtypes are the same on every call.

    It does not keep the weights alive, and lets the value go when the first one's memory is freed, as by
    `model.half()`. A value is replaced and never changed, so other threads may still be using the old one.
    """

    def __init__(self) -> None:
        self._hasher: _Hasher | None = None
        self._state: _State[Value] | None = None

    def get(
        self, kernels: CpuConvKernels, weights: Sequence[Tensor], make: Callable[[], Value]
    ) -> Value | None:
        """What `make()` gave for weights with these bits. Its result must not refer to their memory.

        None if the caller should work from the weights themselves. That is so while they change on almost
        every call, as those of a teacher that is an EMA of its student do.
        """
        hasher, addresses = self._hasher, [*map(Tensor.data_ptr, weights)]
        if hasher is None or hasher.kernels is not kernels or hasher.addresses != addresses:
            bound = kernels.bind_hash(weights) if all(map(_is_dense, weights)) else None
            hasher = self._hasher = _Hasher(kernels, addresses, bound)
        if hasher.digest is None:
            return None
        state, digest = self._state, hasher.digest()
        if state is None or state.digest != digest:
            losses = state.losses + 1 if state and state.calls < _REPAYING_CALLS else 0
            state = self._state = _State(digest, losses)
        state.calls += 1
        value = state.value
        if value is None and (state.losses <= _MOST_LOSSES or state.calls > _REPAYING_CALLS):
            value = state.value = make()
            state.finalizer = weakref.ref(weights[0].untyped_storage(), _weakly(state.drop_value))
        return value


_by_memory: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, WeightCache[Any]]] = (
    weakref.WeakKeyDictionary()
)


def cached(
    kernels: CpuConvKernels, weights: Sequence[Tensor], key: Hashable, make: Callable[[], Value]
) -> Value | None:
    """`WeightCache.get` for a caller that keeps no state. `key` stands for all else that `make` reads."""
    forms = [(weight.shape, weight.stride(), weight.dtype) for weight in weights]
    caches = _by_memory.setdefault(weights[0].untyped_storage(), {})
    cache = caches.setdefault((key, weights[0].storage_offset(), *forms), WeightCache())
    return cache.get(kernels, weights, make)


def _weakly(method: Callable[[], None]) -> Callable[[Any], None]:
    """A weak reference's callback that does not keep the method's object alive."""
    reference = weakref.WeakMethod(method)

    def call(_: Any) -> None:
        if (alive := reference()) is not None:
            alive()

    return call
