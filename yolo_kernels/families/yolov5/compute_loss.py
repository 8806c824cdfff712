"""Upstream's loss interface on the fused op."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ... import ops
from ...capture.recorder import deferred_call
from ...capture.wrapping import has_hooks, is_switched_on
from ...ops.detection_loss import default_balance
from ...runtime.dispatch import KERNEL_DTYPES, is_traced
from ..ultralytics.compute_loss import AlignedLoss, anchor_free_heads
from . import head

_REQUIRED = ("box", "obj", "cls", "obj_pw", "cls_pw", "fl_gamma", "anchor_t")

# Upstream's criterion has these, and the fused op has no place for them. Each with what to do instead.
_UNSUPPORTED = {
    "BCEcls": "Set `hyp['cls_pw']` or `hyp['fl_gamma']`",
    "BCEobj": "Set `hyp['obj_pw']` or `hyp['fl_gamma']`",
    "cp": "Set `hyp['label_smoothing']`",
    "cn": "Set `hyp['label_smoothing']`",
    "build_targets": "Set `hyp['anchor_t']`, or write a loss around `yolo_kernels.ops.build_targets`",
}


def _unsupported(name: str) -> AttributeError:
    return AttributeError(
        f"`{name}` would have no effect on yolo_kernels.ComputeLoss. {_UNSUPPORTED[name]}, "
        "or use upstream's ComputeLoss with `yolo_kernels.accelerate()`"
    )


class ComputeLoss:
    """A model's loss: `loss, parts = ComputeLoss(model)(predictions, targets)`.

    The settings in `hyp`, the anchors, and the attributes `balance`, `gr` and `sort_obj_iou` are read on
    each call. Setting upstream's `BCEcls`, `BCEobj`, `cp`, `cn` or `build_targets` raises AttributeError.
    See `ops.detection_loss` for the arguments and results.

    For a model of the `ultralytics` package, whose head has no anchors, this gives an `AlignedLoss`.

    Args:
        model: A detector with a `hyp` dictionary, or a wrapper of one such as DistributedDataParallel.
        autobalance: Adapt `balance` to each level's objectness loss. It then becomes a tensor.
        iou: "iou", "giou", "diou" or "ciou". By default CIoU, and GIoU for the classic YOLOv3.
    """

    sort_obj_iou = False
    _anchors: Tensor | None = None

    def __new__(cls, model: Any = None, *args: Any, **kwargs: Any) -> Any:
        if cls is ComputeLoss and isinstance(model, nn.Module) and anchor_free_heads(model):
            return AlignedLoss(model, *args, **kwargs)
        return super().__new__(cls)

    def __init__(self, model: nn.Module, autobalance: bool = False, *, iou: str | None = None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        modules: list[Any] = list(model.modules())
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

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _UNSUPPORTED:
            raise _unsupported(name)
        super().__setattr__(name, value)

    @property
    def anchors(self) -> Tensor:
        """The head's, unless others have been set."""
        return self.head.anchors if self._anchors is None else self._anchors

    @anchors.setter
    def anchors(self, anchors: Tensor) -> None:
        self._anchors = anchors

    def __call__(self, p: Sequence[Tensor], targets: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(p, (list, tuple)):
            for logits in p:
                if isinstance(logits, Tensor) and logits.dim() == 5:
                    self._check_channels(logits.shape[4])
        return ops.detection_loss(p, targets, *self.settings())

    def from_images(
        self, model: Callable[..., Any], images: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`self(model(images), targets)`, in less time and memory: a patched head runs `ops.head_loss`.

        `model` may be wrapped in DistributedDataParallel. If anything could see the logits, such as a hook, a
        `forward` or `__call__` of your own, or the compiler, they are computed as usual.
        """
        is_plain = not is_traced(images) and not is_traced(targets) and type(self).__call__ is _FUSABLE_CALL
        last = _switched_head(model) if is_plain else None
        if last is None or (params := head.describe(last)) is None:
            return self(_logits_in(model(images)), targets)

        def score(features: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
            # The loss is then the model's output, so DistributedDataParallel finds every parameter from it.
            if head.logits_dtype(features, params.weights) in KERNEL_DTYPES:
                anchors, options, balance = self.settings()
                lasting, numbers = (balance, ()) if isinstance(balance, Tensor) else (None, tuple(balance))
                if not any(isinstance(value, Tensor) for value in (*options, *numbers)):
                    self._check_channels(last.no)
                    state = [*params.weights, *params.biases, anchors, lasting]
                    results = [((1,), torch.float32), ((3,), torch.float32)]
                    loss, parts = deferred_call(
                        _head_loss, [*features, targets], state, (options, numbers), results
                    )
                    return loss, parts
            return self(_logits_in(last.forward(features)), targets)

        with head.redirected(last, score):
            return model(images)

    def _check_channels(self, channels: int) -> None:
        if channels != 5 + self.nc:
            raise ValueError(f"the head has {self.nc} classes, but the logits have {channels} channels")

    def settings(self) -> tuple[Tensor, ops.LossOptions, Sequence[float] | Tensor]:
        """The anchors, options and balance that a call would use now."""
        for name in _UNSUPPORTED:
            if hasattr(self, name):  # a subclass has defined it
                raise _unsupported(name)
        anchors = self.anchors
        if anchors.shape[:2] != (self.nl, self.na):
            raise ValueError(
                f"`nl` and `na` are {self.nl} and {self.na}, but the anchors are {tuple(anchors.shape)}"
            )
        options = ops.LossOptions(
            **{name: self.hyp[name] for name in _REQUIRED},
            label_smoothing=self.hyp.get("label_smoothing", 0.0),
            gr=min(self.gr, 1.0),  # upstream ignores a larger one
            iou=self.iou,
            sort_obj_iou=self.sort_obj_iou,
            classic=self.classic,
            autobalance_level=self.ssi if self.autobalance else -1,
        )
        if self.autobalance:
            balance = self.balance if isinstance(self.balance, Tensor) else self.balance[: self.nl]
            self.balance = torch.as_tensor(balance, dtype=torch.float32, device=anchors.device)
        return anchors, options, self.balance


_FUSABLE_CALL = ComputeLoss.__call__


def _switched_head(model: Any) -> Any:
    if type(model) is nn.parallel.DistributedDataParallel and not has_hooks(model):
        model = model.module
    last = head.last_head(model) if isinstance(model, nn.Module) else None
    return last if last is not None and is_switched_on(last) else None


def _logits_in(output: Any) -> Any:
    """A model in evaluation mode returns (decoded, logits)."""
    return output[-1] if isinstance(output, tuple) and isinstance(output[-1], list) else output


def _head_loss(
    inputs: Sequence[Tensor], state: Sequence[Any], options: ops.LossOptions, numbers: tuple[float, ...]
) -> list[Tensor]:
    *features, targets = inputs
    *parameters, anchors, balance = state
    weights, biases = parameters[: len(features)], parameters[len(features) :]
    balance = numbers if balance is None else balance
    return list(ops.head_loss(features, weights, biases, targets, anchors, options, balance))
