"""All of a frozen detector but its head."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from ..capture.lowering import Schedule
from ..capture.recorder import Recorder
from ..capture.stages import PlanStage, Values
from ..cuda_graphs.cache import is_graphable
from ..families.family import Family
from ..patching.known_code import KnownBlock
from ..patching.shortcuts import known_code_of
from .session import FrozenSession

Result = TypeVar("Result")

_MOST_SHAPES = 64


class Trace(NamedTuple):
    """A recording that stands for every call on images of one shape. The images are its slot 0."""

    schedule: Schedule
    values: Values
    features: list[int]


class Body:
    """Any detector's Python code runs on every call. That of an unedited one runs once for each shape."""

    def __init__(self, model: nn.Module, family: Family, head: nn.Module, session: FrozenSession) -> None:
        self._model, self._family, self._head, self._session = model, family, head, session
        self._traces: dict[Any, Trace | None] = {}
        self._layers = [*model.get_submodule("model").children()][:-1]
        self._block: KnownBlock | None = None

    def trace_for(self, x: Tensor) -> Trace | None:
        """None if the model's code must run."""
        known = known_code_of(self._session)
        known.check_classes()
        if (block := known.block(self._layers, is_private=True)) is not self._block:
            self._block, self._traces = block, {}
        key = x.shape, x.stride()
        if block is not None and key not in self._traces:
            traces = {} if len(self._traces) >= _MOST_SHAPES else self._traces
            self._traces = {**traces, key: self._trace(x)}
        return self._traces.get(key)

    def _trace(self, x: Tensor) -> Trace | None:
        with Recorder(self._session, x.device) as recording:
            features = self._features(x)
            held, values = recording.tape.held(), recording.tape.values
            is_whole = not (recording.schedules or recording.unrecorded) and values.get(0) is x
            slots = [slot for feature in features for slot, tensor in held.items() if tensor is feature]
            if not (is_whole and len(slots) == len(features)):
                return None
            schedule, values = recording.take_schedule(held)
        del values[0]
        return Trace(schedule, values, slots) if all(map(self._session.owns, values.values())) else None

    def _features(self, x: Tensor) -> list[Tensor]:
        with self._family.redirected(self._head, list):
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
            with self._session.workspaces.lease() as workspace:
                if plan is not None:
                    values.update(zip(stage.results, plan([x], workspace, lends=True), strict=True))
                    return finish([values[slot] for slot in trace.features])
        trace.schedule.run(values, self._session)
        return finish([values[slot] for slot in trace.features])
