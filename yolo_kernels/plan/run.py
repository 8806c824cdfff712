"""Runs a bound plan."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime.torch_compat import is_checkpointing
from .autograd.chain import train
from .bind import BoundPlan
from .fusion import fuse_residuals, shared_buffers
from .ir import Key
from .passes.inference import Inference
from .precompile import precompile
from .replay import Replayer
from .steps import admit


def run(bound: BoundPlan, inputs: Sequence[Tensor], recompute: bool = False) -> list[Tensor]:
    """The plan's outputs: dense, channels-last, and sharing no memory with each other or the inputs.

    With `recompute`, nothing is saved that can be computed again from the convolutions' results.
    """
    schedule = bound.schedule
    # Both of `checkpoint`'s runs must save the same tensors, though the tuner may choose anew between them.
    recompute = recompute or (schedule.device.type == "cuda" and is_checkpointing())
    if (prepared := (precompile, torch.is_grad_enabled(), recompute)) not in schedule.cache:
        precompile(run, bound, inputs, recompute)
        schedule.cache[prepared] = True
    if schedule.takes_statistics or (schedule.learned and torch.is_grad_enabled()):
        return train(bound, inputs, recompute)
    if Inference not in schedule.cache:
        schedule.cache[Inference] = Replayer(schedule.device)
    tensors = bound.tensors | admit(bound, inputs)
    return [*schedule.cache[Inference]((), functools.partial(infer, bound), tensors).values()]


def infer(bound: BoundPlan, tensors: dict[Key, Tensor]) -> dict[Key, Tensor]:
    """The outputs in order, from the weights and the admitted inputs."""
    plan = fuse_residuals(bound.plan)
    return Inference(bound._replace(plan=plan), tensors.copy(), shared_buffers(plan)).run()
