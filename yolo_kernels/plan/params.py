"""The weights and settings that a plan is run with."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..runtime.normalization import NormActArgs
from .ir import Key


class ConvParams(NamedTuple):
    """A convolution's weight and bias, and what follows the convolution."""

    weight: Tensor
    bias: Tensor | None = None
    norm_act: NormActArgs = NormActArgs()


Params = Sequence[ConvParams | NormActArgs]
"""One entry for each call of `Builder.convolve` or `Builder.normalize`, in order."""

LEARNABLE = "weight", "bias", "norm_weight", "norm_bias"
RUNNING = "running_mean", "running_var", "num_batches_tracked"


def norm_act_of(entry: ConvParams | NormActArgs) -> NormActArgs:
    return entry.norm_act if isinstance(entry, ConvParams) else entry


def keys_of(params: Params) -> list[Key]:
    """The name of each tensor that `flatten` returns."""
    return [(name, index) for index in range(len(params)) for name in LEARNABLE + RUNNING]


def flatten(params: Params) -> tuple[list[Tensor | None], list[Any]]:
    """All the entries' tensors, and all their other settings. This runs on every call, so it is kept lean."""
    tensors: list[Tensor | None] = []
    settings: list[Any] = []
    for entry in params:
        weight, bias, args = entry if isinstance(entry, ConvParams) else (None, None, entry)
        mean, variance, gamma, beta, training, momentum, eps, act, slope, _, batches, group = args
        tensors += weight, bias, gamma, beta, mean, variance, batches
        settings += training, momentum, eps, act, slope, id(group)
    return tensors, settings
