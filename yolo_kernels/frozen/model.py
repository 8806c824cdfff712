"""`freeze`."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from ..capture.wrapping import forward_of, has_hooks
from ..conv.arenas import WorkspacePool
from ..cuda_graphs.inference import Graphs
from ..families.yolov5 import head
from ..families.yolov5.head_recognition import reads_classic
from ..families.yolov5.head_scoring import is_pointwise, only_runs_the_layers
from ..kernels.convolver import POINTWISE
from ..models.folding import fold
from ..ops.nms import OP as NMS
from ..patching import detector
from ..patching.blocks import is_foldable
from ..patching.stages import Stage, run_stages
from ..patching.switching import modules_of, patch
from ..plan.ir import Builder
from ..plan.params import ConvParams
from ..reference.head_loss import by_anchor
from ..runtime.checks import check_feature_map
from ..runtime.nms_arguments import Classes, chosen_classes, fraction, whole_number
from ..runtime.normalization import NormActArgs
from .head import Predictor
from .plan import FrozenPlan

_NMS_OPTIONS = "conf_thres", "iou_thres", "classes", "agnostic", "multi_label", "max_det"
_LOGIT_ALIGNMENT = 8  # channels: the usual 255 would rule out wide loads and stores


class Frozen:
    """A detector's snapshot for inference. See `freeze`."""

    def __init__(self, model: Any) -> None:
        """Takes a patched model that nothing else holds."""
        traced = detector.traced(model)
        *self._body, last = traced.stages
        self._is_all_known = traced.may_change_layout  # other code might fail a capture
        self._head_layer = last.layers[0]
        self._head: Any = self._head_layer.module
        self._classic = reads_classic(type(self._head).forward) and self._head.classic
        self._programs: dict[Any, FrozenPlan] = {
            stage.plan: _program_of(stage) for stage in self._body if stage.plan
        }
        self._convolutions = _convolutions_of(self._head)
        self._predictor = _predictor_of(self._head, self._classic)
        self._graphs, self._memories = Graphs(), WorkspacePool()
        first = next(module for module in model.modules() if isinstance(module, nn.Conv2d)).weight
        self.device, self.dtype = first.device, first.dtype
        self.stride: Tensor = self._head.stride.clone()
        self.nc: int = self._head.nc
        self.names = getattr(model, "names", None)

    def __call__(self, x: Tensor) -> Tensor:
        """The decoded (batch, rows, 5 + nc) predictions for (batch, channels, height, width) images."""
        self._check(x)
        with torch.autocast(x.device.type, enabled=False), torch.no_grad():
            return self._graphs(self._decoded, x, key="decoded") if self._is_all_known else self._decoded(x)

    def detect(
        self,
        x: Tensor,
        conf_thres: float = 0.25,
        iou_thres: float = 0.45,
        classes: Classes = None,
        agnostic: bool = False,
        multi_label: bool = False,
        max_det: int = 300,
    ) -> list[Tensor]:
        """Each image's (boxes, 6) detections. The arguments and results are `non_max_suppression`'s."""
        self._check(x)
        settings = (
            *(fraction("conf_thres", conf_thres), fraction("iou_thres", iou_thres)),
            *(chosen_classes(classes, self.nc), bool(agnostic), bool(multi_label)),
            whole_number("max_det", max_det),
        )
        find = functools.partial(self._boxes, settings)
        with torch.autocast(x.device.type, enabled=False), torch.no_grad():
            # The reference waits for the device.
            can_be_captured = self._is_all_known and NMS.kernels(x) is not None
            return (self._graphs(find, x, key=settings) if can_be_captured else find(x)).unpadded()

    def _check(self, x: Tensor) -> None:
        check_feature_map("x", x)
        if x.device != self.device:
            raise ValueError(f"x is on {x.device}, but the model was frozen on {self.device}")

    def _decoded(self, x: Tensor) -> Tensor:
        if isinstance(predicted := self._predicted(x), Tensor):
            return predicted
        return ops.decode(predicted, self._head.anchors, self._head.stride, self._classic)

    def _boxes(self, settings: tuple[Any, ...], x: Tensor) -> ops.PaddedBoxes:
        options = dict(zip(_NMS_OPTIONS, settings, strict=True))
        if isinstance(predicted := self._predicted(x, options["conf_thres"]), Tensor):
            return ops.nms(predicted, **options)
        anchors, strides = self._head.anchors, self._head.stride
        return ops.nms_from_logits(predicted, anchors, strides, classic=self._classic, **options)

    def _predicted(self, x: Tensor, threshold: float | None = None) -> Tensor | list[Tensor]:
        """What the predictor gives, if it can run, and otherwise each level's logits."""

        def run_head(features: Sequence[Tensor]) -> Tensor | list[Tensor]:
            decoded = self._predictor(features, threshold) if self._predictor else None
            return self._logits(features) if decoded is None else decoded

        return self._run(x, run_head)

    def _run(self, x: Tensor, run_head: Callable[[Sequence[Tensor]], Any]) -> Any:
        def run_plan(stage: Stage, inputs: list[Any]) -> list[Tensor] | None:
            # Any layer but a plain head, or a hook on one, might keep what it is given.
            lends = stage is self._body[-1] and self._predictor is not None
            return self._programs[stage.plan](inputs, memory, lends)

        stages = [*self._body, Stage([self._head_layer._replace(module=run_head)])]
        with self._memories.lease() as memory:
            return run_stages(stages, x.to(self.dtype), run_plan)

    def _logits(self, features: Sequence[Tensor]) -> list[Tensor]:
        if self._convolutions is None or (maps := self._convolutions(features)) is None:
            return head.logit_views(self._head, features)
        return [by_anchor(x[:, : self._head.na * self._head.no], self._head.na) for x in maps]


def _program_of(stage: Stage) -> FrozenPlan:
    assert stage.plan is not None
    return FrozenPlan(stage.plan, stage.units())


def _predictor_of(last: Any, classic: bool) -> Predictor | None:
    if not all(map(is_pointwise, last.m)):
        return None
    weights, biases = [conv.weight for conv in last.m], [conv.bias for conv in last.m]
    return Predictor(weights, biases, last.anchors, last.stride, classic)


def _convolutions_of(last: Any) -> FrozenPlan | None:
    """The head's convolutions."""
    if not all(map(is_pointwise, last.m)):
        return None
    builder, units, logits = Builder(), [], []
    for conv in last.m:
        logits.append(builder.convolve(builder.input(), POINTWISE))
        padding = 0, -len(conv.weight) % _LOGIT_ALIGNMENT
        block = NormActArgs(None, None, None, F.pad(conv.bias, padding), False, 0.0, 0.0, "none", 0.0)
        units.append(ConvParams(F.pad(conv.weight, (0, 0) * 3 + padding), block))
    return FrozenPlan(builder.finish(logits), units)


def _only_detector(model: nn.Module) -> nn.Module:
    found = [module for _, module in modules_of(model) if detector.is_detector(module)]
    if len(found) != 1:
        raise ValueError(f"freeze needs one YOLOv5 or YOLOv3 detector, but the model holds {len(found)}")
    forward = forward_of(found[0])
    if forward is None or has_hooks(found[0]) or not only_runs_the_layers(forward):
        raise ValueError(
            "freeze runs a detector's layers, but this one has hooks or does more in its forward"
        )
    return found[0]


@torch.inference_mode(False)
@torch.no_grad()
def freeze(model: nn.Module) -> Frozen:
    """A snapshot of a detector for inference, on its device and in its dtype, at any input size.

    `frozen(x)` gives the decoded predictions, and `frozen.detect(x, conf_thres=...)` the boxes of each image.
    Later changes to `model` do not reach it, and any number of threads may call it at once.

    Args:
        model: A YOLOv5 or YOLOv3 detector, or a wrapper of one such as DistributedDataParallel.

    Raises:
        ValueError: It holds no detector, or several, or one that does not end in a standard Detect.
    """
    model = patch(copy.deepcopy(_only_detector(model))).eval().requires_grad_(False)
    model.zero_grad()
    block: Any
    for block in list(model.modules()):
        if is_foldable(block):
            fold(block)
            block.conv.to(memory_format=torch.channels_last)
    stages = detector.traced(model).stages
    last = stages[-1].layers[-1].module if stages else None
    if last is None or not head.is_head(last):
        raise ValueError(f"freeze needs a detector that ends in a standard Detect, not {type(last).__name__}")
    if reason := head.obstacle(last):
        raise ValueError(f"the Detect cannot be frozen, since {reason}")
    return Frozen(model)
