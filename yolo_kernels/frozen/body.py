"""All of a frozen detector but its head's last step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ..capture.lowering import Schedule
from ..capture.recorder import Recorder
from ..capture.stages import PlanStage, Values
from ..conv.arenas import Workspace
from ..cuda_graphs.cache import is_graphable
from ..families.family import Family
from ..patching.known_code import KnownBlock
from ..patching.shortcuts import known_code_of
from .session import FrozenSession

Result = TypeVar("Result")

_MOST_SHAPES = 64
_ANY_SHAPE = "any"


class Trace(NamedTuple):
    """A recording that stands for every call on images of one shape. The images are its slot 0."""

    schedule: Schedule
    values: Values
    features: list[int]

    def only_plan(self) -> PlanStage | None:
        """The stage that makes all the features from the images, if it is a plan and there is no other."""
        first, *others = (stage for segment in self.schedule.segments for stage in segment.stages)
        is_whole = not others and all(slot in first.results for slot in self.features)
        return first if is_whole and isinstance(first, PlanStage) else None


class _Lender:
    """Runs a trace's plans with their outputs in one workspace, since none of them reaches the user."""

    recompute: bool | None = None

    def __init__(self, session: FrozenSession, workspace: Workspace) -> None:
        self._session, self._workspace = session, workspace

    def run_constant(self, stage: PlanStage, values: Values) -> list[Tensor] | None:
        if (plan := self._session.frozen_plan(stage, values)) is None:
            return None
        return plan([values[slot] for slot in stage.inputs], self._workspace, lends=True)


class Body:
    """Any detector's Python code runs on every call. That of known blocks runs once for each shape,
    or just once if it is one plan and reads no size.

    With `may_round`, the features of an unedited one stay in the session's precision.
    """

    def __init__(
        self, model: nn.Module, family: Family, head: nn.Module, session: FrozenSession, may_round: bool
    ) -> None:
        self._may_round = may_round and session.precision != torch.float32
        self._model, self._family, self._head, self._session = model, family, head, session
        self._traces: dict[Any, Trace] = {}
        """By the images' shape and strides. The one under `_ANY_SHAPE` stands for all that have none."""
        self._layers = [*model.get_submodule("model").children()][:-1]
        self._layers += head.children()
        self._block: KnownBlock | None = None

    def trace_for(self, x: Tensor) -> Trace | None:
        """None if the model's code must run, as it must for the first images."""
        known = known_code_of(self._session)
        known.check_classes()
        if (block := known.block(self._layers, is_private=True)) is not self._block:
            self._block, self._traces = block, {}
        return self._traces.get((x.shape, x.stride())) or self._traces.get(_ANY_SHAPE)

    def _trace(self, recording: Recorder, x: Tensor, features: Sequence[Tensor]) -> Trace | None:
        """Take the recording's tape, if it alone makes the features from `x` and the model's own tensors."""
        held, values = recording.tape.held(), recording.tape.values
        slots = [slot for feature in features for slot, tensor in held.items() if tensor is feature]
        is_own = values.get(0) is x and all(self._session.owns(values[slot]) for slot in values if slot)
        if recording.schedules or not is_own or len(slots) != len(features):
            return None
        schedule, values = recording.take_schedule(held)
        del values[0]
        return Trace(schedule, values, slots)

    def _features(self, x: Tensor) -> list[Tensor]:
        with self._family.redirected(self._head, functools.partial(self._family.head_maps, self._head)):
            return self._model(x)

    def run(self, x: Tensor, trace: Trace | None, finish: Callable[[Sequence[Tensor]], Result]) -> Result:
        """`finish(features)`, which must not keep them: their memory is used again."""
        if trace is not None and trace is self._traces.get(_ANY_SHAPE):
            try:
                return self._replay(x, trace, finish)
            except ValueError:  # the maps do not line up, so PyTorch broadcasts them or raises its own error
                trace = None
        if trace is None:
            block, traces = self._block, self._traces
            self._session.note_start(self._model)
            with Recorder(self._session, x.device, is_graphable(x), is_known=block is not None) as recording:
                features = self._features(x)
                if block is not None and block.may_be_skipped(recording, 0):
                    trace = self._trace(recording, x, features)
                if trace is None:
                    features = recording.computed(features)
            if trace is None:
                return finish(features)
            if len(traces) >= _MOST_SHAPES:
                traces.clear()
            traces[x.shape, x.stride()] = trace
            if not self._session.reads_sizes and (stage := trace.only_plan()) and stage.inputs == [0]:
                traces.setdefault(_ANY_SHAPE, trace)
        return self._replay(x, trace, finish)

    def _replay(self, x: Tensor, trace: Trace, finish: Callable[[Sequence[Tensor]], Result]) -> Result:
        values = {0: x, **trace.values}
        with self._session.workspaces.lease() as workspace:
            stage = trace.only_plan() if self._may_round else None
            if stage is not None and (plan := self._session.frozen_plan(stage, values)) is not None:
                outputs = plan([values[slot] for slot in stage.inputs], workspace, lends=True, may_round=True)
                return finish([outputs[stage.results.index(slot)] for slot in trace.features])
            trace.schedule.run(values, _Lender(self._session, workspace))
            return finish([values[slot] for slot in trace.features])
