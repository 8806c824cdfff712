"""All of a frozen detector but its head."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..capture.lowering import Schedule
from ..capture.recorder import Recorder
from ..capture.stages import PlanStage, Values
from ..capture.wrapping import forward_of, has_hooks
from ..conv.arenas import WorkspacePool
from ..cuda_graphs.cache import is_graphable
from ..families.yolov5 import head, is_stateless
from .session import FrozenSession

Result = TypeVar("Result")

_MOST_SHAPES = 64


class Trace(NamedTuple):
    """A recording that stands for every call on images of one shape. The images are its slot 0."""

    schedule: Schedule
    values: Values
    features: list[int]


def _is_stateless(module: nn.Module) -> bool:
    is_torchs = type(module).__module__.startswith("torch.nn.modules.") and "forward" not in vars(module)
    return not has_hooks(module) and (is_torchs or (forward_of(module) is not None and is_stateless(module)))


class Body:
    """Any detector's Python code runs on every call. That of an unedited one runs once for each shape."""

    def __init__(self, model: nn.Module, last: nn.Module, session: FrozenSession) -> None:
        self._model, self._last, self._session = model, last, session
        self._traces: dict[Any, Trace | None] = {}
        self._workspaces = WorkspacePool()
        kinds = {kind for module in model.modules() for kind in type(module).__mro__[:-1]}
        self._namespaces = [vars(owner) for owner in (F, *kinds)]
        self._code: list[Any] = []
        self._is_known = False

    def trace_for(self, x: Tensor) -> Trace | None:
        """None if the model's code must run."""
        code = [
            has_hooks(self._model),
            torch.cat,
            *itertools.chain(*(names.values() for names in self._namespaces)),
        ]
        if code != self._code:  # one of the model's classes or of PyTorch's functions has been replaced
            self._code, self._traces = code, {}
            self._is_known = all(map(_is_stateless, self._model.modules()))
        key = x.shape, x.stride()
        if self._is_known and key not in self._traces:
            traces = {} if len(self._traces) >= _MOST_SHAPES else self._traces
            self._traces = {**traces, key: self._trace(x)}
        return self._traces.get(key)

    def _trace(self, x: Tensor) -> Trace | None:
        with Recorder(self._session, x.device) as recording:
            features = self._features(x)
            held, values = recording.held(), recording.values
            is_whole = not (recording.schedules or recording.unrecorded) and values.get(0) is x
            slots = [slot for feature in features for slot, tensor in held.items() if tensor is feature]
            if not (is_whole and len(slots) == len(features)):
                return None
            node, values = recording.take_pending(list(held))
        del values[0]
        assert node.schedule is not None
        return Trace(node.schedule, values, slots) if all(map(self._session.owns, values.values())) else None

    def _features(self, x: Tensor) -> list[Tensor]:
        with head.redirected(self._last, list):
            return self._model(x)

    def run(self, x: Tensor, trace: Trace | None, finish: Callable[[Sequence[Tensor]], Result]) -> Result:
        """`finish(features)`, which must not keep them: their memory is used again."""
        if trace is None:
            with Recorder(self._session, x.device, is_graphable(x)) as recording:
                features = recording.computed(self._features(x))
            return finish(features)
        values, stages = {0: x, **trace.values}, trace.schedule.segments[0].stages
        if len(stages) == 1 and isinstance(stage := stages[0], PlanStage) and stage.inputs == [0]:
            plan = self._session.frozen_plan(stage, values)
            with self._workspaces.lease() as workspace:
                if plan is not None:
                    values.update(zip(stage.results, plan([x], workspace, lends=True), strict=True))
                    return finish([values[slot] for slot in trace.features])
        trace.schedule.run(values, self._session)
        return finish([values[slot] for slot in trace.features])
