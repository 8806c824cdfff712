"""Boxes from a frozen model whose head is not a known version, if it returns predictions in a usual form."""

from typing import Any

from torch import Tensor

from ..families.ultralytics.selection import as_rows
from ..frozen.model import Frozen
from ..ops.nms import non_max_suppression


class CustomHead:
    """Gives such a model the `nc` and `detect` of one with a known head. `sample` is a batch of images.

    The predictions come first in its output. They are YOLOv5's (batch, rows, 5 + nc), or YOLOv8's
    (batch, 4 + nc, rows). If a batch of mask prototypes is second, each row ends with their coefficients.
    """

    def __init__(self, model: Frozen, sample: Tensor) -> None:
        self._model, self.nc = model, model.nc or len(model.names or ())
        predictions, self._masks = self._run(sample)
        shape = tuple(predictions.shape) if isinstance(predictions, Tensor) else ()
        if len(shape) == 3 and not self.nc:
            raise ValueError("the model does not tell how many classes it has. Set its `nc` or `names`")
        channels = self.nc + self._masks
        # With one class, finished boxes have six columns too. Their last is the class number, 0.
        self._has_objectness = shape[2:] == (5 + channels,) and (
            channels > 1 or bool(predictions[..., 5].any())
        )
        if not (self._has_objectness or (len(shape) == 3 and shape[1] == 4 + channels)):
            returned = f"a tensor of the shape {shape}" if shape else f"a {type(predictions).__name__}"
            raise ValueError(
                f"the model is not a detector: it returns {returned}, and not (batch, rows, 5 + classes) or "
                "(batch, 4 + classes, rows) predictions. Call `yk.freeze(model)` on a batch of images instead"
            )

    def _run(self, images: Tensor) -> tuple[Any, int]:
        """The predictions, and how many mask coefficients they have."""
        output = self._model(images)
        first, *rest = output if isinstance(output, tuple | list) and output else [output]
        has_masks = rest and isinstance(rest[0], Tensor) and rest[0].dim() == 4
        return first, rest[0].shape[1] if has_masks else 0

    def detect(self, images: Tensor, **settings: Any) -> list[Tensor]:
        predictions = self._run(images)[0]
        rows = predictions if self._has_objectness else as_rows(predictions.mT)
        return non_max_suppression(rows, nm=self._masks, **settings)
