"""Runs a Detect in evaluation mode on `ops.decode`.

The switch sits on the class's `_call_impl`, one step outside `forward`. Upstream's Segment keeps a reference
to `Detect.forward`, and could no longer be pickled if that were replaced.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ..kernels.arguments import MAX_LEVELS
from ..ops.decode import decode_and_copy
from ..ops.dispatch import is_traced
from .head_recognition import is_detect, reads_classic
from .wrapping import SWITCH, has_hooks, is_switched_on


def obstacle(head: Any) -> str | None:
    """Why a recognised head must run as written."""
    if head.training:
        return "it decodes only in evaluation mode"
    if has_hooks(head):
        return "it has hooks"
    if head.no != 5 + head.nc or head.nc < 1:
        return "its channels are not a box, an objectness and classes"
    anchors, stride = head.anchors, head.stride
    if not (isinstance(stride, Tensor) and stride.is_floating_point() and stride.device == anchors.device):
        return "its strides are not a floating-point tensor beside its anchors"
    if not head.nl == len(head.m) == len(anchors) == len(stride) <= MAX_LEVELS:
        return f"it lacks one convolution, stride and set of anchors per level, or has over {MAX_LEVELS}"
    return None


def logit_views(head: Any, features: Sequence[Tensor]) -> list[Tensor]:
    """Each level's (batch, anchors, height, width, 5 + nc) logits, left where the convolution put them."""
    maps = (conv(x) for conv, x in zip(head.m, features, strict=True))
    return [x.unflatten(1, (head.na, head.no)).permute(0, 1, 3, 4, 2) for x in maps]


def _is_fusable(head: Any, features: Any) -> bool:
    if type(features) not in (list, tuple) or not features or is_traced(features[0]):
        return False
    return is_switched_on(head) and is_detect(head) and obstacle(head) is None and len(features) == head.nl


def _refresh_grids(head: Any, levels: list[Tensor]) -> None:
    """Upstream's head caches its grids. A later trace needs them cached, or its two checking runs differ."""
    for level, grid in enumerate(vars(head).get("grid", ())):
        height, width = levels[level].shape[2:4]
        if grid.shape[2:4] != (height, width):
            head.grid[level], head.anchor_grid[level] = head._make_grid(width, height, level)


def _call(head: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 1 or not _is_fusable(head, args[0]):
        return nn.Module._call_impl(head, *args, **kwargs)
    classic = reads_classic(type(head).forward) and head.classic
    levels = logit_views(head, args[0])
    _refresh_grids(head, levels)
    decoded, logits = decode_and_copy(levels, head.anchors, head.stride, classic, copy=not head.export)
    return (decoded,) if head.export else (decoded, logits)


def is_head(module: nn.Module) -> bool:
    return type(module)._call_impl in (nn.Module._call_impl, _call) and is_detect(module)


def switch_on(head: nn.Module) -> None:
    kind: Any = type(head)
    kind._call_impl = _call
    vars(head)[SWITCH] = True
