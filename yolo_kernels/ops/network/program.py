"""A plan whose weights never change, so that all the work on them is done once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..batch_norm_act import OP as BATCH_NORM
from .inference import Weights, infer, weights_of
from .job import Job, convolver_for, job_for
from .plan import Convolve, Plan
from .units import Unit

_MOST_SHAPES = 64


class Program:
    """It is called without autocast, from any number of threads."""

    def __init__(self, plan: Plan, units: Sequence[Unit]) -> None:
        self.plan, self.units = plan, units
        self._weights: dict[tuple[int, ...], Weights] = {}
        self._jobs: dict[Any, Job | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self.plan, self.units)

    def __call__(self, inputs: Sequence[Any]) -> list[Tensor] | None:
        """None where `job_for` declines."""
        if (
            not all(isinstance(x, Tensor) for x in inputs)
            or (kernels := BATCH_NORM.kernels(inputs[0])) is None
        ):
            return None
        key = kernels, *((x.shape, x.dtype, x.device) for x in inputs)
        if (job := self._jobs.get(key)) is None:
            if len(self._jobs) >= _MOST_SHAPES:
                self._jobs.clear()
            job = self._jobs[key] = job_for(self.plan, self.units, inputs)
        return job and infer(job._replace(convolver=convolver_for(kernels)), inputs, self._weights_of)

    def _weights_of(self, job: Job, step: Convolve) -> Weights:
        if step.units not in self._weights:
            weight, norms = weights_of(job, step)
            self._weights[step.units] = Weights(weight.contiguous(memory_format=torch.channels_last), norms)
        return self._weights[step.units]
