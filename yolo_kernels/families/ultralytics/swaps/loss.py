"""Runs the package's `v8DetectionLoss.loss` on the fused op. Its instances stay the package's.

The end-to-end loss of YOLOv10 and 26 holds two of them, and weights their results as written. Every setting
is read on every call, since a callback may change any of them at any time.
"""

import functools
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .... import ops
from ....capture import recorder
from ....capture.wrapping import Function, is_switched_on, wrap
from ....ops.task_aligned_loss import MOST_CLAIMS, OP
from ....runtime.anchor_free import MOST_BINS
from ....runtime.dispatch import is_traced
from ...fingerprints import Unpatched
from ...swapping import Declined, is_called_plainly, require, require_kernel, require_numbers, running, swap
from ...verdicts import tell
from .. import head, scope, versions
from ..logits import LazyLogits, Levels, grids_of
from ..recognition import base_named, is_model, reached

_EPSILON = 1e-9  # the op's, where it normalises the class targets
_IS_TORCH_UNPATCHED = Unpatched(
    *(f"torch.nn.BCEWithLogitsLoss.{name}" for name in ("__call__", "_call_impl", "forward")),
    "torch.nn.functional.binary_cross_entropy_with_logits",
    "torch.binary_cross_entropy_with_logits",
)


def _require_known(part: Any, entry: str, title: str) -> None:
    require(versions.LOSS.match(*reached(part, entry)), f"the code of {title} is not a known version")


def _check_parts(criterion: Any) -> None:
    _require_known(criterion, "loss", "its methods")
    for part, title in ((criterion.assigner, "its assigner"), (criterion.bbox_loss, "its box loss")):
        require(is_called_plainly(part), f"{title} has hooks, or was replaced")
        _require_known(part, "forward", title)
    bins, dfl, bce = criterion.reg_max, criterion.bbox_loss.dfl_loss, criterion.bce
    if dfl is not None:
        require("__call__" not in vars(dfl), "its distance loss was replaced")
        _require_known(dfl, "__call__", "its distance loss")
    require(
        bool(criterion.use_dfl) == (bins > 1) == (dfl is not None)
        and (dfl is None or dfl.reg_max == bins)
        and not criterion.proj.requires_grad
        and criterion.proj.tolist() == [*range(bins)],
        "its distance bins were edited",
    )
    is_plain = type(bce) is nn.BCEWithLogitsLoss and "forward" not in vars(bce) and is_called_plainly(bce)
    require(is_plain and _IS_TORCH_UNPATCHED(), "its BCE module has hooks, or was replaced")
    require(
        bce.weight is None and bce.pos_weight is None and bce.reduction == "none",
        "its BCE module has weights or another reduction",
    )


def is_known(criterion: Any) -> bool:
    """Whether a `v8DetectionLoss` and its parts are known versions, with no edits."""
    try:
        _check_parts(criterion)
    except (Declined, AttributeError):
        return False
    return True


def _options(criterion: Any) -> ops.AlignedLossOptions:
    assigner, hyp, weights = criterion.assigner, criterion.hyp, criterion.class_weights
    require_numbers(hyp.box, hyp.cls, hyp.dfl, assigner.alpha, assigner.beta, assigner.stride_val)
    require(
        criterion.reg_max <= MOST_BINS and max(assigner.topk, assigner.topk2) <= MOST_CLAIMS,
        "it has more bins, or anchors for each target, than the kernel takes",
    )
    require(assigner.eps == _EPSILON, f"its assigner's `eps` is not {_EPSILON}")
    require(
        weights is None or (weights.shape[-1:] == (weights.numel(),) and not weights.requires_grad),
        "its class weights are learnable, or are not one for each class",
    )
    return ops.AlignedLossOptions(
        box=hyp.box,
        cls=hyp.cls,
        dfl=hyp.dfl,
        topk=assigner.topk,
        topk2=assigner.topk2,
        alpha=assigner.alpha,
        beta=assigner.beta,
        class_weights=weights,
        grown_side=assigner.stride_val,
    )


def target_rows(batch: dict[str, Tensor]) -> Tensor:
    """The labels in one of the package's batches, as our rows of image, class and box."""
    return torch.cat([batch["batch_idx"].view(-1, 1), batch["cls"].view(-1, 1), batch["bboxes"]], 1)


def _check_targets(targets: Tensor, images: int, classes: int) -> None:
    """The package gives other rows a meaning of its own. On a GPU this waits, as it does many times."""
    indices, sizes = targets[:, :2], targets[:, 4:]
    is_usual = torch.stack(
        [
            ((indices >= 0) & (indices.frac() == 0)).all(),
            (indices[:, 0] < images).all() & (indices[:, 1] < classes).all(),
            (indices[:, 0].diff() >= 0).all(),
            targets.isfinite().all() & (sizes > 0).all() & (targets[:, 2:4] >= 0).all(),
        ]
    )
    require(
        not targets.requires_grad and is_usual.all(),
        "a label is empty, out of range or learnable, or the labels are not in the order of their images",
    )


def loss(_: Any, __: Any, criterion: Any, preds: Any, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
    _check_parts(criterion)
    boxes: Any
    scores: Any
    if type(preds) is LazyLogits:
        boxes, scores = preds.levels
        grids, first = grids_of(boxes), Levels(boxes[:1], scores[:1])
    else:
        require(type(preds["feats"]) is list, "its features are not a list of maps")
        boxes, scores, grids = preds["boxes"], preds["scores"], grids_of(preds["feats"])
        first = Levels([boxes], [scores])
    (box_logits,), (class_logits,) = first
    require_kernel(OP, box_logits, class_logits)
    images, classes = class_logits.shape[:2]
    require(
        (box_logits.shape[1], classes) == (4 * criterion.reg_max, criterion.assigner.num_classes),
        "the logits do not have its number of bins or classes",
    )
    options, targets = _options(criterion), target_rows(batch)
    require(sum(height * width for height, width in grids) >= options.topk, "it has too few anchors")
    _check_targets(targets, images, classes)
    total, parts = ops.task_aligned_loss(
        boxes, scores, targets.to(box_logits.device), grids, criterion.stride.tolist(), options
    )
    # The package's loss stays finite for some infinite logits.
    require(total.isfinite().all(), "the fused loss was not finite")
    return total, dict(zip(criterion.loss_names, parts.unbind(), strict=True))


def _branches_of(criterion: Any) -> list[Any]:
    return [criterion.one2many, criterion.one2one] if hasattr(criterion, "one2one") else [criterion]


def _takes_lazy_logits(model: Any) -> bool:
    """Whether nothing but known code would see what the model's head returns."""
    if not versions.LOSS_CALLER.match(running(model, "loss")):
        return False
    if getattr(model, "criterion", None) is None:
        model.criterion = model.init_criterion()
    criterion = model.criterion
    if "__call__" in getattr(criterion, "__dict__", ()):
        return False
    if not versions.LOSS_CALLER.match(running(criterion, "__call__")):
        return False
    return all(
        versions.LOSS_CALLER.match(running(branch, "parse_output")) and is_known(branch)
        for branch in _branches_of(criterion)
    )


def _lazy_logits(last: nn.Module, features: Sequence[Tensor]) -> Any:
    """What the head returns in training, with each level left as its convolution wrote it."""
    branches = head.run_branches(last, features)
    recording = recorder.current()

    def lazy(levels: Levels | None) -> dict[str, Any]:
        if levels is None:
            return {}
        return LazyLogits(levels if recording is None else Levels(*map(recording.computed, levels)))

    return head.as_returned({name: lazy(levels) for name, levels in branches.items()})


def _model_loss(method: Function, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A patched model's `loss(batch, preds=None)`."""
    with scope.entered(True, scope.current.patch):
        images = args[0].get("img") if len(args) == 1 and not kwargs and type(args[0]) is dict else None
        last = head.last_head(model) if isinstance(images, Tensor) and not is_traced(images) else None
        is_fused = last is not None and last.training and is_switched_on(last) and not head.obstacle(last)
        if last is not None and is_fused and _takes_lazy_logits(model):
            with head.redirected(last, functools.partial(_lazy_logits, last)):
                args = args[0], model.forward(images)
        result = method(model, *args, **kwargs)
    branches = _branches_of(getattr(model, "criterion", None))
    if getattr(getattr(type(branches[0]), "loss", None), "__qualname__", "") != "v8DetectionLoss.loss":
        tell("loss", f"left as written, since it is a {type(branches[0]).__name__}")
    return result


def _is_patched(model: nn.Module) -> bool:
    return not torch.compiler.is_dynamo_compiling() and is_switched_on(model)


def prepare(module: nn.Module) -> None:
    """A network that is patched gets the fused loss too."""
    if is_model(module) and (losses := sys.modules.get("ultralytics.utils.loss")):
        install(losses)
        wrap(base_named(module, "nn.tasks", "BaseModel"), "loss", _model_loss, is_on=_is_patched)


def install(module: ModuleType) -> None:
    swap(module.v8DetectionLoss, "loss", "loss", versions.LOSS, loss, is_on=scope.is_on)
