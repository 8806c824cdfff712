"""`graphed`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..capture.wrapping import has_hooks
from ..families.yolov5.compute_loss import ComputeLoss
from ..ops.detection_loss import OP as LOSS_OP
from ..patching.switching import modules_of
from ..runtime.dispatch import is_traced
from ..runtime.target_checks import status_for
from .model_graphs import ModelGraphs, call_obstacle

Loss = Callable[[Any, Tensor], Any]

_HEADROOM = 1.5  # of rows, over the batch that outgrew the graphs
_ROW_MULTIPLE = 64


def _can_pad(targets: Any, images: Tensor) -> bool:
    """The loss explains what is wrong with any others."""
    return (
        not is_traced(targets)
        and targets.shape[1:] == (6,)
        and targets.device == images.device
        and not targets.requires_grad
    )


def _place(value: Any) -> Any:
    return (value.data_ptr(), value.shape, value.stride()) if isinstance(value, Tensor) else tuple(value)


class GraphedStep:
    """What `graphed` returns. A copy of it starts with no graphs."""

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        self.model, self.loss = model, loss
        self.obstacle: str | None = "it has not been called"
        """Why the latest call was not replayed from graphs, or None if it was."""
        self._graphs: ModelGraphs | None = None
        self._rows = _ROW_MULTIPLE
        self._read: list[Tensor] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphedStep, (self.model, self.loss)

    def __call__(self, images: Tensor, targets: Tensor) -> Any:
        model = self.model
        loss: Any = self.loss
        shared = model if type(model) is DistributedDataParallel and not has_hooks(model) else None
        inner = model if shared is None else shared.module
        self.obstacle = call_obstacle(inner, images)
        if self.obstacle:
            return self._eager(images, targets)

        # Only our loss is known to ignore padding, and only its kernels keep the host out.
        has_loss = type(loss) is ComputeLoss and LOSS_OP.kernels(images) is not None
        if has_loss and not _can_pad(targets, images):
            self.obstacle = "the targets are not plain rows beside the images"
            return self._eager(images, targets)
        graphs = self._current_graphs(inner, loss if has_loss else None, targets)
        self.obstacle = graphs.obstacle
        if self.obstacle:
            return self._eager(images, targets)

        function: Callable[..., Any] = inner
        inputs: tuple[Tensor, ...] = (images,)
        if has_loss:
            status_for(images.device).before_launch()
            function = functools.partial(loss.from_images, inner)
            inputs = images, F.pad(targets, (0, 0, 0, self._rows - len(targets)))
        # DDP's own work, on buffers and buckets, stays outside the graphs.
        if shared is not None:
            inputs, _ = shared._pre_forward(*inputs)
        results = graphs(function, *inputs)
        if shared is not None:
            results = shared._post_forward(results)
        self.obstacle = graphs.graphs.obstacle
        return results if has_loss else loss(results, targets)

    def _eager(self, images: Tensor, targets: Tensor) -> Any:
        if type(self.loss) is ComputeLoss:
            return self.loss.from_images(self.model, images, targets)
        return self.loss(self.model(images), targets)

    def _current_graphs(self, model: nn.Module, loss: Any, targets: Tensor) -> ModelGraphs:
        settings, read = None, []
        if loss is not None:
            if len(targets) > self._rows:
                self._rows = math.ceil(_HEADROOM * len(targets) / _ROW_MULTIPLE) * _ROW_MULTIPLE
            anchors, options, balance = loss.settings()
            settings = self._rows, loss.nc, options, _place(anchors), _place(balance)
            read = [value for value in (anchors, balance) if isinstance(value, Tensor)]
        if self._graphs is None or not self._graphs.is_current((model, settings)):
            self._graphs = ModelGraphs(model, (model, settings))
            self._read = [tensor.detach() for tensor in read]  # so that no other tensor gets their addresses
        return self._graphs


def graphed(model: nn.Module, loss: Loss) -> GraphedStep:
    """A function `step(images, targets)` that equals `loss(model(images), targets)`, from CUDA graphs.

    Call `backward` on its result as usual, which replays a second graph. Where graphs do not apply, as on a
    CPU, the step runs eagerly, and `step.obstacle` says why.

    Args:
        model: A detector, or DistributedDataParallel around one. A replay runs none of its Python code.
        loss: A `ComputeLoss` joins the graphs. Any other function of (predictions, targets) runs after them.
    """
    modules_of(model)
    if not callable(loss):
        raise TypeError(f"loss must be a ComputeLoss or a function, not {type(loss).__name__}")
    return GraphedStep(model, loss)
