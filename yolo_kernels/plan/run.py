"""Picks how to run a job."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .autograd import train
from .bind import BoundPlan
from .inference import infer


def run(job: BoundPlan, inputs: Sequence[Tensor], recompute: bool = False) -> list[Tensor]:
    """The plan's outputs, dense and channels-last."""
    tensors = (*inputs, *(tensor for unit in job.units for tensor in unit.parameters))
    needs_gradients = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
    if needs_gradients or any(unit.block.training for unit in job.units):
        return train(job, inputs, recompute)
    return infer(job, inputs)
