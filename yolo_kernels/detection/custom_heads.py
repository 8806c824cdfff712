"""Boxes from a frozen model whose head is not a known version, if it returns predictions in a usual form."""

from typing import Any

from torch import Tensor

from ..families.ultralytics.selection import as_rows
from ..frozen.model import Frozen
from ..ops.nms import non_max_suppression


class CustomHead:
    """Gives such a model the `nc` and `detect` of one with a known head. `sample` is a batch of images.

    The predictions come first in its output. They are YOLOv5's (batch, rows, 5 + nc), or YOLOv8's
    (batch, 4 + nc, rows). Rows may end with mask coefficients or keypoints, which the second output shows.
    """

    def __init__(self, model: Frozen, sample: Tensor) -> None:
        names: Any = model.names or ()
        self._model, self.nc = model, model.nc or len(names)
        predictions, self._extras = self._run(sample)
        shape = tuple(predictions.shape) if isinstance(predictions, Tensor) else ()
        if len(shape) == 3 and not self.nc:
            raise ValueError("the model does not tell how many classes it has. Set its `nc` or `names`")
        channels = self.nc + self._extras
        # With one class, finished boxes have six columns too. Their last is the class number, 0.
        self._has_objectness = shape[2:] == (5 + channels,) and (
            self.nc > 1 or bool(predictions[..., 5].any())
        )
        if not (self._has_objectness or (len(shape) == 3 and shape[1] == 4 + channels)):
            returned = f"a tensor of the shape {shape}" if shape else f"a {type(predictions).__name__}"
            raise ValueError(
                f"the model is not a detector of upright boxes: it returns {returned}, and not "
                "(batch, rows, 5 + classes) or (batch, 4 + classes, rows). Call `yk.freeze(model)` instead"
            )

    def _run(self, images: Tensor) -> tuple[Any, int]:
        """The predictions, and how many values each has after its class scores."""
        first, second = self._model(images), None
        while isinstance(first, tuple | list) and first:
            first, second = first[0], first[1] if len(first) > 1 else None
        if isinstance(second, dict) and isinstance(second.get("kpts"), Tensor):
            return first, second["kpts"].shape[1]
        are_prototypes = isinstance(second, Tensor) and second.dim() == 4
        return first, second.shape[1] if are_prototypes else 0  # type: ignore[union-attr]

    def detect(self, images: Tensor, **settings: Any) -> list[Tensor]:
        predictions = self._run(images)[0]
        rows = predictions if self._has_objectness else as_rows(predictions.mT)
        return non_max_suppression(rows, nm=self._extras, **settings)
