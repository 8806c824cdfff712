"""Lowers recorded operators to segments, each a row of stages that can be one CUDA graph."""

import functools
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from ..kernels.convolver import Geometry
from .fusion import Group, Layer, Pyramid, fuse
from .operators import Channels, Known, Norm, Operator
from .spec import Spec
from .stages import PLANNED_KINDS, Executor, LoneStage, PlanStage, Values, last_reads

_LEAST_GRAPHED_LAYERS = 4  # a graph copies its inputs and outputs, which fewer layers would not repay


class Segment:
    """A pure function of some slots. `state` are those that last from call to call, such as weights."""

    def __init__(
        self,
        groups: Sequence[Group],
        specs: Sequence[Spec],
        wanted: Collection[int],
        lasting: Collection[int],
        held: Collection[int],
    ) -> None:
        self.stages: list[PlanStage | LoneStage] = []
        rows = _rows(groups, held)
        for index, row in enumerate(rows):
            if any(isinstance(group.kind, Layer | Pyramid) for group in row):
                later = {slot for rest in rows[index + 1 :] for group in rest for slot in group.sources}
                self.stages.append(PlanStage(row, specs, later.union(wanted)))
            else:
                self.stages += [LoneStage(group, specs) for group in row]
        made = [slot for group in groups for slot in group.results]
        read = dict.fromkeys(slot for stage in self.stages for slot in stage.sources)
        self.sources = [slot for slot in read if slot not in made]
        self.results = [slot for slot in made if slot in wanted]
        self.inputs = [slot for slot in self.sources if slot not in lasting]
        self.state = [slot for slot in self.sources if slot in lasting]
        layers = sum(isinstance(group.kind, Layer) for group in groups)
        is_local = not any(
            isinstance(op.kind, Norm) and op.kind.process_group for g in groups for op in g.operators
        )
        self.may_be_graphed = (
            bool(self.inputs and self.results) and is_local and layers >= _LEAST_GRAPHED_LAYERS
        )
        self._finished = last_reads(self.stages, self.results)

    def compute(self, executor: Executor, inputs: Sequence[Tensor], state: Sequence[Any]) -> list[Tensor]:
        values = dict(zip(self.inputs, inputs, strict=True))
        values.update(zip(self.state, state, strict=True))
        for stage, finished in zip(self.stages, self._finished, strict=True):
            stage.run(values, executor)
            for slot in finished:
                del values[slot]
        return [values[slot] for slot in self.results]


def _is_held_view(group: Group, held: Collection[int]) -> bool:
    return isinstance(group.kind, Channels) and any(slot in held for slot in group.results)


def _rows(groups: Sequence[Group], held: Collection[int]) -> list[list[Group]]:
    """The longest rows of groups that one plan can take, and each other group alone.

    A convolution joins an earlier row that convolves the same map. So with attention inside a C3, `cv1` and
    `cv2` are still one GEMM, and their input is never written out.
    """
    rows: list[list[Group]] = []
    row: list[Group] | None = None
    makers: dict[int, list[Group]] = {}
    convolvers: dict[tuple[int, Geometry], list[Group]] = {}
    readers = Counter(slot for group in groups for slot in group.sources)
    for group in groups:
        kind, home = group.kind, None
        if isinstance(kind, Layer) and kind.conv is not None:
            is_movable = all(slot not in makers and readers[slot] == 1 for slot in kind.param_slots())
            is_local = kind.norm is None or kind.norm.process_group is None
            home = convolvers.get((kind.x, kind.conv.geometry)) if is_movable and is_local else None
            if makers.get(kind.conv.weight) is row:  # a plan cannot use one of its own maps as a weight
                row = None
        if not isinstance(kind, PLANNED_KINDS) or _is_held_view(group, held):
            rows.append(home := [])
            row = None
        elif home is None:
            if row is None:
                rows.append(row := [])
            home = row
        home.append(group)
        makers |= dict.fromkeys(group.results, home)
        if isinstance(kind, Layer) and kind.conv is not None:
            convolvers[kind.x, kind.conv.geometry] = home
    return rows


def _cut(groups: Sequence[Group], watched: Collection[int]) -> list[list[Group]]:
    """Cut before each reader of a watched slot, so that autograd sees that slot between two nodes.

    The user's code still holds these tensors. It may yet ask for their gradients, as Grad-CAM does.
    """
    rows: list[list[Group]] = []
    made: set[int] = set()
    for group in groups:
        if not rows or made.intersection(group.sources) or _is_held_view(rows[-1][-1], watched):
            rows.append([])
            made.clear()
        rows[-1].append(group)
        made.update(slot for slot in group.results if slot in watched)
    return rows


class Schedule:
    """How to compute the `held` slots of a recording. `parameters` are the slots of `nn.Parameter`s."""

    def __init__(
        self,
        operators: Sequence[Operator],
        specs: Sequence[Spec],
        held: Collection[int],
        parameters: Collection[int],
    ) -> None:
        lasting = set(parameters)
        for kind in (operator.kind for operator in operators):
            if isinstance(kind, Norm):
                lasting.update(
                    s for s in (kind.running_mean, kind.running_var, kind.counter) if s is not None
                )
            elif isinstance(kind, Known):
                lasting.update(kind.state)
        rows = _cut(fuse(operators, specs, held), {slot for slot in held if specs[slot].requires_grad})
        self.segments: list[Segment] = []
        wanted = set(held)
        for row in reversed(rows):
            self.segments.insert(0, Segment(row, specs, wanted, lasting, held))
            wanted.update(self.segments[0].sources)
        self._finished = last_reads(self.segments, held)

    def run(self, values: Values, executor: Executor, graphs: Any = None, position: int = 0) -> None:
        """Adds the held slots to `values`. `position` counts the segments of this pass that came before."""
        for index, (segment, finished) in enumerate(
            zip(self.segments, self._finished, strict=True), position
        ):
            inputs, state = (
                [values[slot] for slot in segment.inputs],
                [values[slot] for slot in segment.state],
            )
            if graphs is not None and segment.may_be_graphed:
                function = functools.partial(segment.compute, executor)
                outputs = graphs(function, inputs, state, (segment, executor.recompute), index)
            else:
                outputs = segment.compute(executor, inputs, state)
            values.update(zip(segment.results, outputs, strict=True))
            for slot in finished:
                del values[slot]
