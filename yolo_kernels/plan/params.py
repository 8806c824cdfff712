"""The weights of a plan."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.normalization import NormActArgs


class ConvParams(NamedTuple):
    """One block's convolution weight, and what follows the convolution."""

    weight: Tensor
    block: NormActArgs

    @property
    def parameters(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        return self.weight, self.block.weight, self.block.bias


def merged(weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """One weight for the units of a step. A cast also makes it channels-last, at no extra cost."""
    weight = torch.cat(list(weights)) if len(weights) > 1 else weights[0]
    return weight if weight.dtype == dtype else weight.to(dtype, memory_format=torch.channels_last)
