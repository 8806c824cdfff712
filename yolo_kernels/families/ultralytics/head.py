"""Detect, with all its convolutions in the model's recording.

As written, it reshapes each level's output at once, which ends the recording six times or twelve. Here the
levels are joined and decoded by deferred calls.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from ... import ops
from ...capture import recorder
from ...capture.wrapping import SWITCH, Function, has_hooks, is_switched_on, wrap
from ...kernels.devices import constant
from ...reference.decode_distances import joined
from .. import redirection
from ..fingerprints import Unpatched
from ..swapping import Declined, is_called_plainly, require, running
from ..verdicts import tell
from . import scope, versions
from .logits import Levels, grids_of
from .recognition import base_named, has_known_loop, is_detect, is_known_head

_IS_TORCH_UNPATCHED = Unpatched("torch.nn.Conv2d.forward", "torch.nn.functional.conv2d")


def _intercept(head: nn.Module) -> None:
    wrap(base_named(head, "nn.modules.head", "Detect"), "forward", _forward, is_on=_is_intercepted)


def _is_intercepted(head: nn.Module) -> bool:
    is_compiling = torch.compiler.is_dynamo_compiling()
    return not is_compiling and (is_switched_on(head) or redirection.target_of(head) is not None)


def switch_on(head: nn.Module) -> None:
    _intercept(head)
    vars(head)[SWITCH] = True


def redirected(head: nn.Module, target: redirection.Target) -> AbstractContextManager[None]:
    _intercept(head)
    return redirection.redirected(head, target)


def last_head(model: Any) -> nn.Module | None:
    """The known head whose output `model(images)` returns untouched, if there is one."""
    if not (has_known_loop(model) and is_called_plainly(model)):
        return None
    if type(layers := model.model) is not nn.Sequential or not len(layers):
        return None
    *body, last = layers
    is_plain = is_known_head(last) and is_called_plainly(last) and not last.export
    return last if is_plain and not any(layer is last for layer in body) else None


def bins_of(head: Any) -> Tensor | None:
    """The distance that each of a side's logits stands for. None if the head predicts distances directly."""
    dfl = head.dfl
    require(is_called_plainly(dfl), "its DFL layer has hooks")
    if type(dfl) is nn.Identity and head.reg_max == 1 and "forward" not in vars(dfl):
        return None
    require(versions.HEAD.match(running(dfl, "forward")), "its DFL layer is not a known version")
    conv = dfl.conv
    require(
        type(conv) is nn.Conv2d
        and not (has_hooks(conv) or "forward" in vars(conv))
        and (conv.weight.shape, conv.bias, dfl.c1) == ((1, head.reg_max, 1, 1), None, head.reg_max)
        and (conv.stride, conv.padding) == ((1, 1), (0, 0))
        and _IS_TORCH_UNPATCHED(),
        "the convolution of its DFL layer has hooks, or was edited",
    )
    return conv.weight


def _check(head: Any) -> None:
    """Raises `Declined` unless the head, as it is at this moment, is one that we reproduce."""
    require(is_known_head(head), "its code, or code that it calls, is not a known version of Detect")
    require(not head.export, "it is set up for export")
    strides = head.stride
    is_constant = type(strides) is Tensor and strides.shape == (head.nl,) and not strides.requires_grad
    require(is_constant, "its strides are not a constant for each level")
    bins_of(head)


def obstacle(head: nn.Module) -> str | None:
    """Why a head would run as written."""
    try:
        _check(head)
    except Declined as reason:
        return str(reason)
    return None


def strides_on(head: Any, device: torch.device) -> Tensor:
    return head.stride if head.stride.device == device else constant(tuple(head.stride.tolist()), device)


def _run_branch(head: Any, name: str, features: Sequence[Tensor]) -> Levels | None:
    """None if the package's `fuse` has removed this branch."""
    layers = getattr(head, name)
    if layers["box_head"] is None or layers["cls_head"] is None:
        return None
    boxes, scores = (
        [layers[key][i](features[i]) for i in range(head.nl)] for key in ("box_head", "cls_head")
    )
    return Levels(boxes, scores)


def _detached(features: Sequence[Tensor]) -> list[Tensor]:
    """A deferred tensor's own `detach` would first copy it to stock's layout."""
    recording = recorder.current()
    return [x.detach() for x in (features if recording is None else recording.computed(features))]


def _deciding_branch(head: Any) -> str:
    return "one2one" if head.end2end else "one2many"


def deciding_maps(head: Any, features: Sequence[Tensor]) -> list[Tensor]:
    """The `Levels` of the branch that gives the predictions, in one list."""
    levels = _run_branch(head, _deciding_branch(head), features)
    assert levels is not None
    return [*levels.boxes, *levels.scores]


def run_branches(head: Any, features: Sequence[Tensor]) -> dict[str, Levels | None]:
    """In training, the one-to-one branch sends no gradient to the body."""
    branches = {"one2many": _run_branch(head, "one2many", features)}
    if head._modules.get("one2one_cv2") is not None:
        branches["one2one"] = _run_branch(head, "one2one", _detached(features) if head.training else features)
    return branches


def as_returned(branches: dict[str, Any]) -> Any:
    """A head with one branch does not name it."""
    return branches if "one2one" in branches else branches["one2many"]


def _forward(forward: Function, head: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    features: Any = args[0] if len(args) == 1 and not kwargs else None
    if features is not None and (target := redirection.target_of(head)) is not None:
        return target(features)
    is_list = type(features) is list and len(features) == head.nl
    if not (is_list and recorder.current() and all(map(recorder.is_plain, features))):
        return forward(head, *args, **kwargs)
    reason = obstacle(head)
    if scope.is_on():
        tell("head", "swapped" if reason is None else f"left as written, since {reason}")
    return _fused(head, features) if reason is None else forward(head, features)


def _fused(head: Any, features: list[Tensor]) -> Any:
    branches = run_branches(head, features)
    logits = {name: _logits(head, levels, features) for name, levels in branches.items()}
    del branches  # a map that is still held would be written out, and in stock's layout
    if head.training:
        if logits.get("one2one"):
            logits["one2one"]["feats"] = [x.detach() for x in features]
        return as_returned(logits)
    deciding = logits[_deciding_branch(head)]
    boxes, scores = deciding["boxes"], deciding["scores"]
    dtype = torch.promote_types(scores.dtype, features[0].dtype)
    (predictions,) = recorder.deferred_call(
        _decode,
        [boxes, scores],
        [strides_on(head, boxes.device), bins_of(head)],
        (grids_of(features), bool(head.end2end or head.xyxy), dtype),
        [((len(boxes), 4 + head.nc, boxes.shape[2]), dtype)],
    )
    return head.postprocess(predictions.mT) if head.end2end else predictions, as_returned(logits)


def _logits(head: Any, levels: Levels | None, features: Sequence[Tensor]) -> dict[str, Any]:
    if levels is None:
        return {}
    logits: dict[str, Any] = {}
    for key, maps, channels in (
        ("boxes", levels.boxes, 4 * head.reg_max),
        ("scores", levels.scores, head.nc),
    ):
        shape = len(features[0]), channels, sum(x.shape[1:].numel() for x in maps) // channels
        (logits[key],) = recorder.deferred_call(_join, maps, [], (channels,), [(shape, maps[0].dtype)])
    return logits | {"feats": features}


def _join(maps: Sequence[Tensor], _: Any, channels: int) -> list[Tensor]:
    """The head regroups the values if a layer was replaced by one with other channels than `nc` says."""
    return [joined([x if x.shape[1] == channels else x.reshape(len(x), channels, -1) for x in maps])]


def _decode(
    inputs: Sequence[Tensor], state: Sequence[Any], grids: Any, as_corners: bool, dtype: torch.dtype
) -> list[Tensor]:
    (boxes, scores), (strides, bins) = inputs, state
    return [ops.decode_distances(boxes, scores, grids, strides, bins, as_corners, dtype)]


def prepare(module: nn.Module) -> None:
    if is_detect(module):
        switch_on(module)
