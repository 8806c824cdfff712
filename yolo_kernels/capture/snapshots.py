"""Lets a patched model in evaluation on a CPU run as a frozen one does, until one of its weights changes."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..conv.arenas import WorkspacePool
from ..conv.weight_cache import WeightCache
from ..cuda_graphs.pool import can_capture
from ..ops.batch_norm_act import OP as BATCH_NORM
from ..plan.bind import autocast_dtype
from ..plan.frozen.frozen_plan import FrozenPlan
from .stages import PlanStage, Values


class _Entry(NamedTuple):
    cache: WeightCache[FrozenPlan]
    is_learned: bool
    precision: torch.dtype


def _suits(stage: PlanStage, values: Values, precision: torch.dtype) -> bool:
    """A weight that is no parameter was computed, as under a pruning mask, perhaps from the input."""
    inputs, params = ([values[slot] for slot in slots] for slots in (stage.inputs, stage.params))
    return (
        bool(params)
        and precision in (torch.float32, torch.bfloat16)
        and all(x.is_cpu and x.layout == torch.strided and x.numel() for x in (*inputs, *params))
        and all(x.dtype in (torch.float32, precision) for x in inputs)
        and all(x.dtype == torch.float32 for x in params)
        and not any(layer.norm and layer.norm.training for layer in stage.layers)
        and all(type(values[layer.conv.weight]) is nn.Parameter for layer in stage.layers if layer.conv)
    )


class Snapshots:
    """A `FrozenPlan` for each of a model's stages. Stages that differ only in the input's size share one."""

    def __init__(self) -> None:
        self._workspaces = WorkspacePool()
        self._by_stage: dict[PlanStage, _Entry | None] = {}
        self._by_structure: dict[Hashable, WeightCache[FrozenPlan]] = {}

    def run(self, stage: PlanStage, values: Values) -> list[Tensor] | None:
        """The stage's outputs, or None if it must run on the model's own weights."""
        if stage not in self._by_stage:
            self._by_stage[stage] = self._entry(stage, values)
        if (entry := self._by_stage[stage]) is None:
            return None
        inputs = [values[slot] for slot in stage.inputs]
        if torch.is_grad_enabled() and (entry.is_learned or any(x.requires_grad for x in inputs)):
            return None
        # A graph's replay would skip the hash. Only the tests' stand-in for CUDA graphs runs on a CPU.
        if (kernels := BATCH_NORM.select(inputs[0]).cpu_conv) is None or can_capture(inputs[0].device):
            return None
        plan = entry.cache.get(
            kernels,
            [values[slot] for slot in stage.params],
            lambda: FrozenPlan(stage.plan, [layer.params(values) for layer in stage.layers], entry.precision),
        )
        if plan is None:
            return None
        with self._workspaces.lease() as workspace:
            if autocast_dtype(inputs[0]) is None:
                return plan(inputs, workspace)
            with torch.autocast("cpu", enabled=False):
                return plan([x.float() for x in inputs], workspace, may_round=True)

    def _entry(self, stage: PlanStage, values: Values) -> _Entry | None:
        """A stage belongs to one recording, which fixes its tensors' forms and the autocast setting."""
        params = [values[slot] for slot in stage.params]
        convolves = any(layer.conv for layer in stage.layers)  # autocast casts nothing else that a plan has
        precision = (convolves and autocast_dtype(values[stage.inputs[0]])) or torch.float32
        if not _suits(stage, values, precision):
            return None
        key = stage.structure, precision, id(params[0]), *((x.shape, x.stride()) for x in params)
        cache = self._by_structure.setdefault(key, WeightCache())
        return _Entry(cache, any(x.requires_grad for x in params), precision)
