"""`freeze`."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..capture import entry
from ..capture.copying import copy_of, without_wrappers
from ..capture.recorder import frozen_sessions
from ..capture.wrapping import modules_of
from ..cuda_graphs.cache import GraphCache, is_graphable
from ..families import registry
from ..families.yolov5 import hub
from ..kernels.precision import PRECISIONS, cpu_precision
from ..ops.nms import OP as NMS
from ..ops.nms import non_max_suppression
from ..patching.switching import patch
from ..runtime.checks import check_feature_map
from ..runtime.dispatch import KERNEL_DTYPES
from ..runtime.nms_arguments import Classes, box_limit, chosen_classes, fraction
from .autoshape import FrozenAutoShape
from .body import Body
from .session import FrozenSession

_VERSION = 2  # of a saved frozen model. Version 1 has no dtype


class Frozen:
    """A model's snapshot for inference. See `freeze`.

    `dtype` is that of the images it works on and of its results. `precision` is that of its convolutions.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype | None = None) -> None:
        """Takes a model in evaluation mode that nothing else holds, in float32 if there is a `dtype`."""
        self._model, self._graphs, self._wanted_dtype = patch(model), GraphCache(), dtype
        self._session = FrozenSession(model, dtype or torch.float32)
        frozen_sessions.add(self._session)
        for module in model.modules():  # a wrapper that takes no tensor leaves the recording to its children
            vars(module)[entry.SESSION] = self._session
        tensors = (module.weight for module in model.modules() if isinstance(module, nn.Conv2d))
        first = next(tensors, next(model.parameters(), torch.empty(0)))
        self.device, self.dtype = first.device, first.dtype

        found = registry.last_head(model)
        self._returns_decoded, self._parts = found is not None, None
        if found is not None and (frozen_head := found[0].freeze_head(found[1])) is not None:
            may_round = getattr(frozen_head, "takes_16_bit_features", False)
            self._parts = Body(model, *found, self._session, may_round), frozen_head
        heads: list[Any] = [m for m in model.modules() if hasattr(m, "anchors") and hasattr(m, "nc")]
        self._head: Any = heads[0] if len(heads) == 1 else None
        stride = getattr(self._head or model, "stride", None)
        self.stride: Any = stride.clone() if isinstance(stride, Tensor) else stride
        self.nc: Any = getattr(self._head or model, "nc", None)
        self.names = next((module.names for module in model.modules() if hasattr(module, "names")), None)
        config = config if isinstance(config := getattr(model, "yaml", None), dict) else {}
        self.channels: int = config.get("ch") or config.get("channels") or 3

    @property
    def has_known_head(self) -> bool:
        """Whether `detect` works."""
        return self._head is not None and registry.is_stateless(self._head)

    @property
    def precision(self) -> torch.dtype:
        if self._wanted_dtype is None or self.device.type != "cpu":
            return self._wanted_dtype or self.dtype
        return cpu_precision(NMS.select(torch.empty(0, device="cpu")).cpu_conv, self._wanted_dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._wanted_dtype is None:  # earlier releases can read it
            return restore, (1, self._model)
        return restore, (_VERSION, self._model, self._wanted_dtype)

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """What the model returns. For a detector, only the (batch, rows, 5 + nc) predictions."""
        if self._parts is not None and not (args or kwargs) and self._has_kernels(x):
            frozen_head = self._parts[1]
            return self._run_parts(x, lambda features: [frozen_head.decoded(features)], "decoded")[0]
        output = self._run_model(x, *args, **kwargs)
        return output[0] if self._returns_decoded else output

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
        """Each image's (boxes, 6) detections. The arguments and results are `non_max_suppression`'s.

        A segmentation model's boxes are followed by their mask coefficients.
        """
        if not self.has_known_head:
            raise ValueError(
                "detect needs a model with one known head. If yours returns YOLOv5's predictions, call "
                "`yk.non_max_suppression(frozen(x))`"
            )
        options: dict[str, Any] = {
            "conf_thres": fraction("conf_thres", conf_thres),
            "iou_thres": fraction("iou_thres", iou_thres),
            "classes": chosen_classes(classes, self.nc),
            "agnostic": bool(agnostic),
            "multi_label": bool(multi_label),
            "max_det": box_limit(max_det),
        }
        if self._parts is None or not self._has_kernels(x):
            if detections := registry.detections(self._head):
                return detections(self._head, self._run_model(x), options)
            masks = getattr(self._head, "nm", 0)
            return non_max_suppression(self._predictions(x, 5 + self.nc + masks), nm=masks, **options)
        frozen_head = self._parts[1]
        # The reference waits for the device, and so does NMS without a limit.
        key = tuple(options.values()) if NMS.kernels(x) is not None and max_det is not None else None
        found = self._run_parts(x, lambda features: list(frozen_head.boxes(features, options)), key)
        return ops.PaddedBoxes(*found).unpadded()

    def candidates(self, x: Tensor, conf_thres: float | None) -> Tensor:
        """As `self(x)`, but perhaps without the rows that NMS would drop for their objectness."""
        if self._parts is None or not (self._has_kernels(x) and x.is_cpu):
            return self(x)
        frozen_head = self._parts[1]
        return self._run_parts(x, lambda features: [frozen_head.decoded(features, conf_thres)], None)[0]

    def _predictions(self, x: Any, channels: int) -> Tensor:
        output = self._run_model(x)
        rows = output[0] if isinstance(output, tuple | list) else output
        if not (isinstance(rows, Tensor) and rows.dim() == 3 and rows.shape[2] == channels):
            raise ValueError(
                f"detect needs the model to return its head's (batch, rows, {channels}) predictions first"
            )
        return rows

    def _has_kernels(self, x: Any) -> bool:
        check_feature_map("x", x)
        if x.device != self.device:
            raise ValueError(f"x is on {x.device}, but the model was frozen on {self.device}")
        found = registry.last_head(self._model)  # a class may have been patched since the snapshot
        is_unchanged = found is not None and found[0].head_obstacle(found[1]) is None
        return self.dtype in KERNEL_DTYPES and entry.can_record(x) and is_unchanged

    def _run_model(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(self.device.type, enabled=False), torch.no_grad():
            return self._model(
                x.to(self.dtype) if isinstance(x, Tensor) and x.is_floating_point() else x, *args, **kwargs
            )

    def _run_parts(
        self, x: Tensor, finish: Callable[[Sequence[Tensor]], list[Tensor]], key: Hashable
    ) -> list[Tensor]:
        """With a `key` that stands for `finish`, the whole call may be one CUDA graph."""
        assert self._parts is not None
        body = self._parts[0]
        try:
            with torch.autocast(self.device.type, enabled=False), torch.no_grad(), entry.apart():
                trace = body.trace_for(x := x.detach().to(self.dtype))
                if trace is None or key is None or not is_graphable(x):
                    return body.run(x, trace, finish)
                run = functools.partial(body.run, trace=trace, finish=finish)
                return self._graphs(lambda inputs, _: run(inputs[0]), [x], [], (key, trace.schedule), 0)
        except RuntimeError as error:
            stride = int(self.stride.max()) if isinstance(self.stride, Tensor) else 0
            if stride and any(side % stride for side in x.shape[2:]):
                raise ValueError(
                    f"the images' sides must be multiples of the model's stride, {stride}"
                ) from error
            raise


def restore(version: int, model: nn.Module, dtype: torch.dtype | None = None, *_: Any) -> Any:
    """What loads a saved frozen model. Saved files name this function, so it stays where it is."""
    if version > _VERSION:
        raise ValueError(
            f"this frozen model has format {version}, but this release reads {_VERSION}. Upgrade"
        )
    return freeze(model, dtype)


@torch.inference_mode(False)
@torch.no_grad()
def freeze(model: nn.Module, dtype: torch.dtype | None = None) -> Any:
    """A snapshot of a model for inference, on its device and in its dtype, at any input size.

    `frozen(x)` gives what the model gives in evaluation mode; for a detector, its decoded predictions alone.
    `frozen.detect(x, conf_thres=...)` gives the boxes of each image. Later changes to `model` do not reach
    the snapshot, any number of threads may call it at once, and `torch.save` saves it.

    For `torch.hub`'s AutoShape, the result stands in for that: the same inputs, settings and `Detections`.

    With `dtype=torch.bfloat16` or `torch.float16`, the convolutions run in 16 bits, with no calibration.
    Images, all other operators and the decoded boxes are then float32. A CPU that has no faster instructions
    for that dtype computes in float32, and `frozen.precision` says which it is.
    """
    if dtype is not None and dtype not in PRECISIONS:
        raise ValueError(f"dtype must be None or one of {', '.join(map(str, PRECISIONS))}, not {dtype!r}")
    modules_of(model)
    hub.check_backend(model)
    snapshot = copy_of(without_wrappers(registry.network_in(model)))
    snapshot.eval()  # an overridden `train` often returns nothing
    if dtype is not None:
        snapshot.float()
    make = functools.partial(Frozen, dtype=dtype)
    snapshot.requires_grad_(False)
    return FrozenAutoShape(snapshot, make) if hub.is_autoshape(snapshot) else make(snapshot)
