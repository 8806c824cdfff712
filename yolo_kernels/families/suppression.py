"""What the swaps of every family's `non_max_suppression` have in common."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .fingerprints import Role
from .swapping import require, swap, update_importers

_NAME = "non_max_suppression"


def rounded_down(threshold: float) -> float:
    """torchvision's CPU kernel compares a float32 IoU with the threshold in float64, and ours in float32.

    So an IoU of 3 / 5, which is 0.60000002, is above 0.6 for upstream.
    """
    nearest = np.float32(threshold)
    return float(np.nextafter(nearest, np.float32(0)) if float(nearest) > threshold else nearest)


def require_span(found: Sequence[Tensor], class_offset: float) -> None:
    """Upstream keeps classes apart by shifting their boxes, which fails for boxes further apart than that."""
    if any(map(len, found)):
        low, high = torch.cat(list(found))[:, :4].aminmax()
        require(high - low < class_offset, f"its boxes span over {class_offset} pixels")


def swap_nms(module: ModuleType, role: Role[Any], adapter: Callable[..., Any], **options: Any) -> None:
    """Swap it in every module that has imported it. `options` are those of `swap`."""
    swap(module, _NAME, "NMS", role, adapter, **options)
    update_importers(module, _NAME)
