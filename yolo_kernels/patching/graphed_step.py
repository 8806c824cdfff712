"""`graphed`."""

import math
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..capture import entry
from ..capture.recorder import Recorder
from ..cuda_graphs.cache import is_graphable
from ..families.yolov5.compute_loss import ComputeLoss
from ..runtime.dispatch import is_traced
from ..runtime.target_checks import status_for
from .switching import patch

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


class GraphedStep:
    """What `graphed` returns."""

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        self.model, self.loss = model, loss
        self.obstacle: str | None = "it has not been called"
        """Why the latest call was not replayed from graphs, or None if it was."""
        self._rows = _ROW_MULTIPLE

    def __call__(self, images: Tensor, targets: Tensor) -> Any:
        self.obstacle = "graphs are off, or the images are not a plain tensor on a GPU"
        with entry.using(graphs_training=True, listeners=(*entry.Options.listeners, self._note)):
            if type(self.loss) is not ComputeLoss:  # only ours is known to ignore padding
                return self.loss(self.model(images), targets)
            if is_graphable(images) and _can_pad(targets, images):
                status_for(images.device).before_launch()  # a replay runs none of the loss's Python code
                targets = self._padded(targets)
            return self.loss.from_images(self.model, images, targets)

    def _note(self, _: nn.Module, recording: Recorder) -> None:
        if recording.uses_graphs:
            self.obstacle = recording.graph_obstacle()

    def _padded(self, targets: Tensor) -> Tensor:
        """With rows of zeros up to a fixed number, so that one graph serves every batch."""
        if len(targets) > self._rows:
            self._rows = math.ceil(_HEADROOM * len(targets) / _ROW_MULTIPLE) * _ROW_MULTIPLE
        return F.pad(targets, (0, 0, 0, self._rows - len(targets)))


def graphed(model: nn.Module, loss: Loss) -> GraphedStep:
    """A function `step(images, targets)` that equals `loss(model(images), targets)`, from CUDA graphs.

    Call `backward` on its result as usual, which replays a second graph. Where graphs do not apply, as on a
    CPU, the step runs eagerly, and `step.obstacle` says why.

    Args:
        model: Any model, or DistributedDataParallel around one. It is patched in place.
        loss: A `ComputeLoss` joins the graphs. Any other function of (predictions, targets) runs after them.
    """
    if not callable(loss):
        raise TypeError(f"loss must be a ComputeLoss or a function, not {type(loss).__name__}")
    return GraphedStep(patch(model), loss)
