"""What `ComputeLoss` gives for a model whose head has no anchors."""

from typing import Any

from torch import Tensor, nn

from ... import ops
from .logits import grids_of
from .recognition import is_detect
from .swaps.loss import target_rows

_EXTRA_OUTPUTS = {"nm": "masks", "kpt_shape": "keypoints", "ne": "angles"}


def anchor_free_heads(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if is_detect(module)]


class AlignedLoss:
    """`loss, parts = criterion(model(images), targets)`, on `ops.task_aligned_loss`.

    `targets` are rows of image, class and box, or one of the package's batches. `loss` has shape (1,), and is
    the sum of what the package's criterion returns. `parts` are the detached box, class and distance losses.

    Attributes:
        options: The op's settings. The gains and class weights come from the model, if it has any.
        one2many_gain: For a head with two branches, the weight of the first. The one-to-one branch has the
            rest, and gives `parts`. The package's trainer lowers it from 0.8 to 0.1 over a run.
    """

    def __init__(self, model: nn.Module, autobalance: bool = False, *, iou: str | None = None) -> None:
        if autobalance or iou not in (None, "ciou"):
            raise ValueError(
                "the loss of a head without anchors has no `autobalance`, and its `iou` is 'ciou'"
            )
        heads = anchor_free_heads(model)
        if len(heads) != 1:
            raise ValueError(f"the model must have one Detect head, but has {len(heads)}")
        for name, outputs in _EXTRA_OUTPUTS.items():
            if hasattr(heads[0], name):
                raise ValueError(
                    f"this loss would not train the head's {outputs}. Use the model's own `loss`"
                )
        self.strides: list[float] = heads[0].stride.tolist()
        settings, weights = (
            next((getattr(module, name) for module in model.modules() if hasattr(module, name)), None)
            for name in ("args", "class_weights")
        )
        settings = settings if isinstance(settings, dict) else getattr(settings, "__dict__", {})
        gains = {name: settings[name] for name in ("box", "cls", "dfl") if name in settings}
        self.options = ops.AlignedLossOptions(**gains, class_weights=weights)
        self.one2many_gain = 0.8

    def __call__(self, p: Any, targets: Tensor | dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        logits = p[1] if isinstance(p, tuple) else p  # in evaluation mode, the predictions come first
        if not isinstance(logits, dict):
            raise TypeError(f"p must be what the model returns, not {type(logits).__name__}")
        if "one2one" not in logits:
            return self._branch(logits, targets, self.options)
        many, _ = self._branch(logits["one2many"], targets, self.options)
        one, parts = self._branch(logits["one2one"], targets, self.options._replace(topk=7, topk2=1))
        return self.one2many_gain * many + (1 - self.one2many_gain) * one, parts

    def _branch(self, logits: Any, targets: Any, options: ops.AlignedLossOptions) -> tuple[Tensor, Tensor]:
        if not logits:
            raise ValueError("the model's `fuse` has removed a branch that the loss needs")
        boxes, weights = logits["boxes"], options.class_weights
        rows = target_rows(targets).to(boxes.device) if isinstance(targets, dict) else targets
        if weights is not None:
            options = options._replace(class_weights=weights.to(boxes.device))
        grids = grids_of(logits["feats"])
        loss, parts = ops.task_aligned_loss(boxes, logits["scores"], rows, grids, self.strides, options)
        return loss.sum(0, keepdim=True), parts

    def from_images(self, model: Any, images: Tensor, targets: Any) -> tuple[Tensor, Tensor]:
        return self(model(images), targets)
