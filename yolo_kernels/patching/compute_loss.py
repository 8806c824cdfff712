"""Upstream's loss interface on the fused op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..ops.detection_loss import default_balance
from .switching import modules_of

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
        anchors, hyp = self.anchors, self.hyp
        if isinstance(p, list | tuple) and all(
            isinstance(logits, Tensor) and logits.dim() == 5 for logits in p
        ):
            channels = {logits.shape[4] for logits in p} - {5 + self.nc}
            if channels:
                raise ValueError(
                    f"the head has {self.nc} classes, but the logits have {channels.pop()} channels"
                )
        if self.autobalance:
            self.balance = torch.as_tensor(self.balance, dtype=torch.float32, device=anchors.device)
        options = ops.LossOptions(
            **{name: hyp[name] for name in _REQUIRED},
            label_smoothing=hyp.get("label_smoothing", 0.0),
            gr=self.gr,
            iou=self.iou,
            sort_obj_iou=self.sort_obj_iou,
            classic=self.classic,
            autobalance_level=self.ssi if self.autobalance else -1,
        )
        return ops.detection_loss(p, targets, anchors, options, self.balance)
