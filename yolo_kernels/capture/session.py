"""What a patched model keeps from call to call."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from ..cuda_graphs.cache import GraphCache
from .reachable import may_reach_type_test
from .settings import Settings
from .snapshots import Snapshots
from .stages import PlanStage, Values
from .tree import Node

_MOST_NODES = 40_000  # YOLOv5s takes about 200 for each image size and mode


class _Registrations:
    """Counts the hooks and submodules that have been registered, on any model."""

    _modules = 0

    @classmethod
    def count(cls) -> int:
        return RemovableHandle.next_id + cls._modules

    @classmethod
    def note_module(cls, *_: object) -> None:
        if not is_dynamo_compiling():
            cls._modules += 1


nn.modules.module.register_module_module_registration_hook(_Registrations.note_module)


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
        """Advances before each call in which the model may run code that is new, and must be watched."""
        self._registrations: int | None = None
        self._has_type_test = False
        self._roots: dict[Hashable, Node] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()

    def note_start(self, model: nn.Module) -> None:
        """A branch may lead to a test of a tensor's type on any call, so with one all calls are watched."""
        has_changed = self._registrations != _Registrations.count()
        if has_changed and not self._has_type_test:
            self._has_type_test = may_reach_type_test(model)
        self.epoch += has_changed or self._has_type_test

    def root(self, settings: Settings) -> Node:
        if self.nodes > _MOST_NODES:
            self.forget()
        key = settings.has_grad, settings.autocast
        return self._roots.get(key) or self._roots.setdefault(key, Node())

    def forget(self) -> None:
        self.nodes, self._roots, self.graphs = 0, {}, GraphCache()
        self.known_code, self._snapshots = None, Snapshots()

    def note_end(self) -> None:
        self._registrations = _Registrations.count()  # those of the call itself put no code into the model

    def owns(self, tensor: Tensor) -> bool:
        """Whether no code outside the model can reach this tensor. See `freeze`."""
        return False

    def run_constant(self, stage: PlanStage, values: Values) -> list[Tensor] | None:
        return self._snapshots.run(stage, values)
