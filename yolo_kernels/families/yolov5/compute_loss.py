"""Upstream's loss interface on the fused op."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ... import ops
from ...ops.detection_loss import default_balance
from ...patching.switching import modules_of
from ...runtime.dispatch import is_traced
from . import head_scoring

_REQUIRED = ("box", "obj", "cls", "obj_pw", "cls_pw", "fl_gamma", "anchor_t")


class ComputeLoss:
    """A model's loss: `loss, parts = ComputeLoss(model)(predictions, targets)`.

    The settings in `hyp`, the anchors, and the attributes `balance`, `gr` and `sort_obj_iou` are read on
    each call. See `ops.detection_loss` for the arguments and results.

    Args:
        model: A detector with a `hyp` dictionary, or a wrapper of one such as DistributedDataParallel.
        autobalance: Adapt `balance` to each level's objectness loss. It then becomes a tensor.
        iou: "iou", "giou", "diou" or "ciou". By default CIoU, and GIoU for the classic YOLOv3.
    """

    sort_obj_iou = False

    def __init__(self, model: nn.Module, autobalance: bool = False, *, iou: str | None = None) -> None:
        modules: list[Any] = [module for _, module in modules_of(model)]
        heads = [
            module for module in modules if all(hasattr(module, name) for name in ("anchors", "nl", "nc"))
        ]
        if len(heads) != 1:
            raise ValueError(f"the model must have one anchor-based Detect head, but has {len(heads)}")
        self.head = heads[0]
        self.hyp: dict[str, Any] = next((module.hyp for module in modules if hasattr(module, "hyp")), {})
        if lacking := [name for name in _REQUIRED if name not in self.hyp]:
            raise ValueError(f"model.hyp must be a dictionary of the loss's settings; it lacks {lacking}")
        self.nl, self.na, self.nc = self.head.nl, self.head.na, self.head.nc
        self.classic = getattr(self.head, "classic", False)
        self.iou = iou or ("giou" if self.classic else "ciou")
        self.balance: list[float] | Tensor = default_balance(self.nl)
        self.gr = 1.0
        self.autobalance = autobalance
        strides = self.head.stride.tolist() if autobalance else [16]
        if 16 not in strides:
            raise ValueError(f"autobalance needs a level of stride 16, but the strides are {strides}")
        self.ssi = strides.index(16)

    @property
    def anchors(self) -> Tensor:
        return self.head.anchors

    def __call__(self, p: Sequence[Tensor], targets: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(p, list | tuple):
            for logits in p:
                if isinstance(logits, Tensor) and logits.dim() == 5:
                    self._check_channels(logits.shape[4])
        return ops.detection_loss(p, targets, *self.settings())

    def from_images(
        self, model: Callable[..., Any], images: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`self(model(images), targets)`, in less time and memory: a patched head runs `ops.head_loss`.

        `model` may be wrapped in DistributedDataParallel. If anything could see the logits, such as a hook, a
        forward of your own or the compiler, they are computed as usual.
        """

        def score(features: Sequence[Tensor], weights: list[Tensor], biases: list[Tensor]) -> Any:
            self._check_channels(len(biases[0]) // self.na)
            return ops.head_loss(features, weights, biases, targets, *self.settings())

        if is_traced(images):
            output = model(images)
        else:
            with head_scoring.requested(model, score):
                output = model(images)
        if isinstance(output, head_scoring.Scored):
            return output.loss, output.parts
        is_decoded = isinstance(output, tuple) and isinstance(output[-1], list)
        return self(output[-1] if is_decoded else output, targets)

    def _check_channels(self, channels: int) -> None:
        if channels != 5 + self.nc:
            raise ValueError(f"the head has {self.nc} classes, but the logits have {channels} channels")

    def settings(self) -> tuple[Tensor, ops.LossOptions, Sequence[float] | Tensor]:
        """The anchors, options and balance that a call would use now."""
        fixed = ops.LossOptions(
            **{name: self.hyp[name] for name in _REQUIRED},
            label_smoothing=self.hyp.get("label_smoothing", 0.0),
            iou=self.iou,
            classic=self.classic,
        )
        return current_settings(self, fixed)


def current_settings(
    criterion: Any, fixed: ops.LossOptions
) -> tuple[Tensor, ops.LossOptions, Sequence[float] | Tensor]:
    """The anchors, options and balance, with what our criterion and upstream's both read on each call."""
    anchors, hyp = criterion.anchors, criterion.hyp
    options = fixed._replace(
        **{name: hyp[name] for name in ("box", "obj", "cls", "anchor_t")},
        gr=criterion.gr,
        sort_obj_iou=criterion.sort_obj_iou,
        autobalance_level=criterion.ssi if criterion.autobalance else -1,
    )
    if criterion.autobalance:
        balance = (
            criterion.balance if isinstance(criterion.balance, Tensor) else criterion.balance[: criterion.nl]
        )
        criterion.balance = torch.as_tensor(balance, dtype=torch.float32, device=anchors.device)
    return anchors, options, criterion.balance
