"""Max-pools of stride 1, concatenated with their input."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def pool(x: Tensor, kernel_sizes: Sequence[int], chained: bool) -> Tensor:
    """SPPF if `chained`, where each pool reads the one before it. Otherwise SPP, where each reads `x`."""
    maps = [x]
    for size in kernel_sizes:
        maps.append(F.max_pool2d(maps[-1] if chained else x, size, stride=1, padding=size // 2))
    return torch.cat(maps, 1)
