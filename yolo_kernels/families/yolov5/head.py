"""Runs a Detect on `ops.decode` in evaluation, and without its copy of the logits in training.

The switch sits on the class's `_call_impl`, one step outside `forward`. Upstream's Segment keeps a reference
to `Detect.forward`, and could no longer be pickled if that were replaced.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ...capture.wrapping import SWITCH, has_hooks, is_switched_on
from ...kernels.arguments import MAX_LEVELS
from ...ops.decode import decode_and_copy
from ...reference.head_loss import by_anchor
from ...runtime.dispatch import is_traced
from . import head_scoring
from .head_recognition import is_detect, reads_classic

COPIES_LOGITS = "_yolo_kernels_copies_logits"  # on a head whose callers may `view` its training logits


def obstacle(head: Any) -> str | None:
    """Why a recognised head does not run the decode kernel."""
    reason = _obstacle_in_any_mode(head)
    if reason is None and head.training:
        return "it decodes only in evaluation mode, and fuses with the loss only in `from_images`"
    return reason


def _obstacle_in_any_mode(head: Any) -> str | None:
    if has_hooks(head):
        return "it has hooks"
    if head.no != 5 + head.nc or head.nc < 1:
        return "its channels are not a box, an objectness and classes"
    anchors, stride = head.anchors, head.stride
    if not (isinstance(stride, Tensor) and stride.is_floating_point() and stride.device == anchors.device):
        return "its strides are not a floating-point tensor beside its anchors"
    if not head.nl == len(head.m) == len(anchors) == len(stride) <= MAX_LEVELS:
        return f"it lacks one convolution, stride and set of anchors per level, or has over {MAX_LEVELS}"
    if anchors.shape[1:] != (head.na, 2):
        return f"its anchors are not {head.na} widths and heights per level"
    outputs = head.na * head.no
    for conv in head.m:
        if type(conv) is nn.Conv2d and any(
            p.shape[0] != outputs for p in (conv.weight, conv.bias) if p is not None
        ):
            return f"one of its convolutions does not have {outputs} outputs"
    return None


def logit_views(head: Any, features: Sequence[Tensor]) -> list[Tensor]:
    """Each level's (batch, anchors, height, width, 5 + nc) logits, left where the convolution put them."""
    return [by_anchor(conv(x), head.na) for conv, x in zip(head.m, features, strict=True)]


def _is_fusable(head: Any, features: Any) -> bool:
    if type(features) not in (list, tuple) or not features or is_traced(features[0]):
        return False
    is_known = is_switched_on(head) and is_detect(head)
    return is_known and _obstacle_in_any_mode(head) is None and len(features) == head.nl


def _refresh_grids(head: Any, levels: list[Tensor]) -> None:
    """Upstream's head caches its grids. A later trace needs them cached, or its two checking runs differ."""
    for level, grid in enumerate(vars(head).get("grid", ())):
        height, width = levels[level].shape[2:4]
        if grid.shape[2:4] != (height, width):
            head.grid[level], head.anchor_grid[level] = head._make_grid(width, height, level)


def _call(head: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 1 or not _is_fusable(head, args[0]):
        return nn.Module._call_impl(head, *args, **kwargs)
    if scored := head_scoring.score(head, args[0]):
        return scored
    levels = logit_views(head, args[0])
    if head.training:
        return [x.contiguous() for x in levels] if COPIES_LOGITS in vars(head) else levels
    classic = reads_classic(type(head).forward) and head.classic
    _refresh_grids(head, levels)
    decoded, logits = decode_and_copy(levels, head.anchors, head.stride, classic, copy=not head.export)
    return (decoded,) if head.export else (decoded, logits)


def is_head(module: nn.Module) -> bool:
    return type(module)._call_impl in (nn.Module._call_impl, _call) and is_detect(module)


def switch_on(head: nn.Module) -> None:
    kind: Any = type(head)
    kind._call_impl = _call
    vars(head)[SWITCH] = True
