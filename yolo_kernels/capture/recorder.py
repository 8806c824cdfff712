"""Lets a known function join the recording of a forward pass."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor


def deferred_call(
    function: Callable[..., list[Tensor]],
    inputs: Sequence[Tensor],
    state: Sequence[Tensor | None],
    constants: tuple[Hashable, ...],
    results: Sequence[tuple[Sequence[int], torch.dtype]],
) -> list[Tensor]:
    """`function(inputs, state, *constants)`, whose results have the given shapes and dtypes."""
    return function(inputs, state, *constants)
