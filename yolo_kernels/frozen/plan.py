"""A plan whose weights never change, so that all the work on them is done once."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..conv import operands as maps
from ..conv.arenas import Workspace
from ..conv.cpu import CpuConv, PrepackedCpuConv
from ..kernels.convolver import ConvBackend
from ..ops.batch_norm_act import OP as BATCH_NORM
from ..plan.bind import BoundPlan, convolver_for, job_for
from ..plan.inference import Weights, infer, weights_of
from ..plan.ir import Convolve, Plan, shapes_of
from ..plan.params import ConvParams
from ..runtime.dispatch import is_traced
from .native_plan import NativePlan, can_run

_MOST_SHAPES = 64


class FrozenPlan:
    """It is called without autocast, from any number of threads."""

    def __init__(self, plan: Plan, units: Sequence[ConvParams]) -> None:
        self.plan, self.units = plan, units
        self._weights: dict[tuple[int, ...], Weights] = {}
        self._convolvers: dict[Any, ConvBackend] = {}
        self._runners: dict[Any, BoundPlan | NativePlan | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenPlan, (self.plan, self.units)

    def __call__(
        self, inputs: Sequence[Any], memory: Workspace | None = None, lends: bool = False
    ) -> list[Tensor] | None:
        """None where the layers must run instead. With `lends`, the outputs may be part of `memory`."""
        if not all(isinstance(x, Tensor) for x in inputs) or any(map(is_traced, inputs)):
            return None
        if (kernels := BATCH_NORM.kernels(inputs[0])) is None:
            return None
        key = kernels, *((x.shape, x.dtype, x.device) for x in inputs)
        if (runner := self._runners.get(key)) is None:
            if len(self._runners) >= _MOST_SHAPES:
                self._runners.clear()
            runner = self._runners[key] = self._runner(inputs)
        if isinstance(runner, NativePlan):
            memory = memory or Workspace()
            return runner(inputs, memory, memory if lends else Workspace())
        if runner and not isinstance(runner.convolver, CpuConv):
            runner = runner._replace(convolver=convolver_for(kernels))  # it takes the settings of this call
        return runner and infer(runner, inputs, self._weights_of)

    def _runner(self, inputs: Sequence[Tensor]) -> BoundPlan | NativePlan | None:
        if any(unit.block.training for unit in self.units):  # a BatchNorm that keeps no statistics
            return None
        if (job := job_for(self.plan, self.units, inputs)) is None:
            if all(x.dim() == 4 and x.numel() for x in inputs):  # says why, if the sizes do not fit
                shapes_of(
                    self.plan, tuple(x.shape for x in inputs), tuple(unit.weight.shape for unit in self.units)
                )
            return None
        if not isinstance(job.convolver, CpuConv):
            return job
        job = job._replace(convolver=self._convolvers.setdefault(job.kernels, PrepackedCpuConv(job.kernels)))
        return NativePlan(job, self._weights_of) if can_run(job) else job

    def _weights_of(self, job: BoundPlan, step: Convolve) -> Weights:
        if step.units not in self._weights:
            weight, norms = weights_of(job, step)
            weights = Weights(maps.dense(weight), norms)
            self._weights.setdefault(step.units, weights)  # another thread may be using its own by now
        return self._weights[step.units]
