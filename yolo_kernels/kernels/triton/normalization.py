"""How a `Normalization` reaches a kernel: its settings go into the plan, and its vectors are pointers."""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...reference.batch_norm_act import ACTIVATIONS
from ..arguments import Normalization


class Settings(NamedTuple):
    epsilon: float
    activation: str
    negative_slope: float


IDENTITY = Settings(0.0, "none", 0.0)


@functools.lru_cache(256)
def _settings(epsilon: float, activation: int, negative_slope: float) -> Settings:
    name = ACTIVATIONS[activation]
    return Settings(float(epsilon), name, float(negative_slope) if name == "leaky_relu" else 0.0)


def settings_of(norm: Normalization) -> Settings:
    return _settings(norm.epsilon, norm.activation, norm.negative_slope)


def is_folded(norm: Normalization) -> bool:
    """Whether only a bias is left, as after `model.fuse()`."""
    return norm.weight is None and norm.mean is None and norm.variance is None


def vectors_of(norm: Normalization, folded: bool = False) -> tuple[Tensor | None, ...]:
    """Weight, bias, mean and variance.

    Triton compiles a kernel for each pattern of missing pointers. So that a model and its fused copy share
    theirs, a `folded` norm passes its bias four times, and the kernel ignores three (see `only_shift_if`).
    """
    return (norm.bias,) * 4 if folded else (norm.weight, norm.bias, norm.mean, norm.variance)


@triton.jit
def only_shift_if(folded, centre, scale, shift):
    return tl.where(folded != 0, 0.0, centre), tl.where(folded != 0, 1.0, scale), shift
