"""What `patch` and `freeze` need to know of a family of models, beyond the operators that they record."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from ..ops import PaddedBoxes


class FrozenHead(Protocol):
    """A head with constant weights. It takes the family's `head_maps`, in any layout."""

    def decoded(self, features: Sequence[Tensor], threshold: float | None = None) -> Tensor:
        """Rows whose objectness is not above `threshold` may be left out, and rows of zeros added."""

    def boxes(self, features: Sequence[Tensor], options: dict[str, Any]) -> PaddedBoxes:
        """`options` are those of `ops.nms`."""


Detections = Callable[[nn.Module, Any, dict[str, Any]], list[Tensor]]


class Family(NamedTuple):
    is_stateless: Callable[[nn.Module], bool]
    """Whether a module's own `forward` is a known version, which does the same on every call."""
    is_head: Callable[[nn.Module], bool]
    prepare: Callable[[nn.Module], None]
    """`patch` calls it on each module that is not PyTorch's own. It switches a head on."""
    last_head: Callable[[nn.Module], nn.Module | None]
    """The known head whose output a model returns untouched."""
    redirected: Callable[[nn.Module, Callable[[Sequence[Tensor]], Any]], AbstractContextManager[None]]
    """A context in which a head returns a function of its features."""
    head_obstacle: Callable[[nn.Module], str | None]
    """Why a head would run as written."""
    freeze_head: Callable[[nn.Module], FrozenHead | None]
    head_maps: Callable[[nn.Module, Sequence[Tensor]], list[Tensor]] = lambda _, features: list(features)
    """Runs those of a head's layers that join the frozen body's plan. By default there are none."""
    detections: Detections | None = None
    """The boxes for a head, its model's output and the options of `ops.nms`. None for YOLOv5's rows."""
