"""The forward pass of a plan in training.

A convolution's output stays as it is, with its normalisation and activation pending, and whichever step
reads it applies them on the way. So that output is all that the backward pass needs to have kept.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..conv import operands as maps
from ..kernels.convolver import Operand, OutputGroup
from ..runtime.normalization import for_kernels
from ..runtime.pooling import empty_positions
from ..runtime.sync_batch_norm import MEASURE_ONLY, all_reduce_statistics
from .bind import BoundPlan
from .ir import Convolve, Input, Pool, Step
from .params import merged


class Kept(NamedTuple):
    """What a step keeps for the backward pass."""

    out: Tensor | None = None
    joined: Tensor | None = None
    rest: Sequence[Tensor | None] = ()
    """A pool's positions; or each unit's four tensors of normalisation, and then the weights."""


class Forward:
    """With `recompute`, nothing is kept that can be had again from the convolutions' outputs."""

    def __init__(self, job: BoundPlan, recompute: bool) -> None:
        self.job, self.recompute = job, recompute
        self.held: dict[int, Operand] = {}
        self.totals: dict[int, Tensor] = {}  # for each synchronised map, its values per channel on all ranks

    def run(self, index: int, tensors: Sequence[Any]) -> Kept:
        """`tensors` are the step's input, or its units' parameters."""
        step: Step = self.job.plan.steps[index]
        operands = [Operand(*self.held[map][:2], scale) for map, scale in step.sources]
        if isinstance(step, Convolve):
            kept = self._convolve(step, operands)
        elif isinstance(step, Input):
            kept = Kept(out := self.job.admit(tensors[0]))
            self.held[step.outputs[0]] = Operand(out)
        else:
            positions = empty_positions(operands[0].x, len(step.sizes)) if isinstance(step, Pool) else None
            out = self.job.derive(step, operands, positions)
            self.held[step.outputs[0]] = Operand(out)
            kept = Kept(None if self.recompute else out, None, [positions])
        for map in self.job.plan.last_reads[index]:
            del self.held[map]
        return kept

    def _convolve(self, step: Convolve, operands: list[Operand]) -> Kept:
        job, device = self.job, operands[0].x.device
        units = [job.units[unit] for unit in step.units]
        weights = [unit.weight for unit in units]
        weight = merged(weights, job.dtype)
        shares = [
            OutputGroup(own.shape[0], *for_kernels(block, own.shape[0], device, True)) for own, block in units
        ]
        group = units[0].block.process_group if units[0].block.training else None
        measured = shares if group is None else [shares[0]._replace(running=MEASURE_ONLY)]
        convolved, joined = job.convolver.convolve_with_stats(operands, weight, step.geometry, measured)
        if group is not None:
            self.totals[step.outputs[0]] = all_reduce_statistics(convolved, *shares[0][1:], group)

        parts = maps.split(convolved, [share.channels for share in shares])
        for map, part, share in zip(step.outputs, parts, shares, strict=True):
            self.held[map] = Operand(part, share.norm)
        if joined is not None and len(operands) == operands[0].scale == 1:
            self.held[step.sources[0].map] = Operand(joined)  # its later readers need not activate it again
        needs_joined = not self.recompute and any(own.requires_grad for own in weights)
        rest = [tensor for share in shares for tensor in share.norm[:4]]
        rest += weights if weights[0].dtype == job.dtype else [weight]
        return Kept(convolved, joined if needs_joined else None, rest)

    def take(self, map: int) -> Tensor:
        """An output of the plan, as a tensor of its own."""
        return maps.dense(self.held.pop(map).x).detach()
