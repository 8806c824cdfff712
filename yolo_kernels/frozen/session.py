"""A session whose plans may take the model's weights to be constant."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..capture.session import Session
from ..capture.stages import PlanStage, Values
from ..conv.arenas import WorkspacePool
from ..plan.frozen.frozen_plan import FrozenPlan
from ..runtime.torch_compat import version_of


class _Prepared(NamedTuple):
    plan: FrozenPlan
    params: list[Tensor]
    versions: list[int]


class FrozenSession(Session):
    """A plan runs on folded and packed weights if these are all the model's own tensors.

    It does not if the model computes a weight on each call, as a pruning mask does, or changes one in place.
    """

    def __init__(self, model: nn.Module, precision: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.precision = precision
        self.workspaces = WorkspacePool()
        self._own = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
        self._by_stage: dict[PlanStage, _Prepared | None] = {}
        self._by_structure: dict[Any, _Prepared] = {}
        self.note_start(model)  # a recording may start at any of its modules

    def owns(self, tensor: Tensor) -> bool:
        return id(tensor) in self._own

    def forget(self) -> None:
        super().forget()
        self._by_stage = {}

    def frozen_plan(self, stage: PlanStage, values: Values) -> FrozenPlan | None:
        params = [values[slot] for slot in stage.params]
        if stage not in self._by_stage:
            self._by_stage[stage] = self._prepare(stage, values, params)
        prepared = self._by_stage[stage]
        if prepared is None or not all(map(operator.is_, params, prepared.params)):
            return None
        return prepared.plan if list(map(version_of, params)) == prepared.versions else None

    def _prepare(self, stage: PlanStage, values: Values, params: list[Tensor]) -> _Prepared | None:
        """Each input size has stages of its own, but they share one set of packed weights."""
        if not all(map(self.owns, params)) or any(x.norm and x.norm.training for x in stage.layers):
            return None
        key = stage.structure, *map(id, params)
        if key not in self._by_structure:
            plan = FrozenPlan(stage.plan, [layer.params(values) for layer in stage.layers], self.precision)
            self._by_structure.setdefault(key, _Prepared(plan, params, list(map(version_of, params))))
        return self._by_structure[key]

    def run_constant(self, stage: PlanStage, values: Values) -> list[Tensor] | None:
        if (plan := self.frozen_plan(stage, values)) is None:
            return None
        with self.workspaces.lease() as workspace:
            return plan([values[slot] for slot in stage.inputs], workspace)
