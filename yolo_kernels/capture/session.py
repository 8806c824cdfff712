"""What a patched model keeps from call to call."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..cuda_graphs.cache import GraphCache
from .settings import Settings
from .snapshots import Snapshots
from .stages import PlanStage, Values
from .tree import Node

_MOST_NODES = 40_000  # YOLOv5s takes about 200 for each image size and mode


class Session:
    """Its recordings, with their plans and CUDA graphs. It does not refer back to the model.

    A copy or a pickle of the model gets an empty dictionary in its place, and so holds nothing of ours.
    """

    def __init__(self) -> None:
        self.recompute: bool | None = None
        self.graphs = GraphCache()
        self._snapshots = Snapshots()
        self.known_code: Any = None
        """See patching/shortcuts.py."""
        self.reads_sizes = False
        """Whether the model's code has ever asked for a tensor's size, or named one to resize a map to."""
        self.nodes = 0
        self.epoch = 0
        """Advances when a hook is registered anywhere, as the model may then run code that is new."""
        self._hooks_seen = RemovableHandle.next_id
        self._roots: dict[Hashable, Node] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()

    def root(self, settings: Settings) -> Node:
        if self.nodes > _MOST_NODES:
            self.forget()
        self.epoch += self._hooks_seen != RemovableHandle.next_id
        key = settings.has_grad, settings.autocast
        return self._roots.get(key) or self._roots.setdefault(key, Node())

    def forget(self) -> None:
        self.nodes, self._roots, self.graphs = 0, {}, GraphCache()
        self.known_code, self._snapshots = None, Snapshots()

    def note_end(self) -> None:
        self._hooks_seen = RemovableHandle.next_id  # those of the call itself were on tensors

    def owns(self, tensor: Tensor) -> bool:
        """Whether no code outside the model can reach this tensor. See `freeze`."""
        return False

    def run_constant(self, stage: PlanStage, values: Values) -> list[Tensor] | None:
        return self._snapshots.run(stage, values)
