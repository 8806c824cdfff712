"""Groups of arguments. The extension reads each by field name, into the struct of that name in csrc/."""

from typing import NamedTuple

from torch import Tensor

POOL_CHANNEL_BLOCK = 16  # the saved window positions have their channels rounded up to this
POOL_LARGEST_KERNEL = 15  # a position is an offset of four bits on each axis
MAX_LEVELS = 8


class Normalization(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    mean: Tensor | None
    variance: Tensor | None
    epsilon: float
    activation: int
    negative_slope: float


class RunningStatistics(NamedTuple):
    mean: Tensor | None
    variance: Tensor | None
    batches: Tensor | None
    momentum: float


class MatchRule(NamedTuple):
    images: int
    classes: int
    anchor_threshold: float
    classic: bool
