"""Runs a plan with constant statistics and no gradients. Each convolution writes finished values."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from ..conv import operands as maps
from ..kernels.arguments import Normalization
from ..kernels.convolver import Operand, Result, new_map
from ..runtime.normalization import for_kernels
from .bind import BoundPlan
from .ir import Add, Convolve, Input, Plan, Source
from .params import merged


class Placement(NamedTuple):
    """How a plan's maps share memory in inference."""

    plan: Plan
    """Without the sums that a convolution makes itself, as one that reads its residual after its sources."""
    residuals: frozenset[int]
    """The outputs of those convolutions."""
    groups: dict[int, tuple[int, ...]]
    """The maps that are slices of a concatenation, each with all of its slices."""


class Weights(NamedTuple):
    """What a convolution step needs of its units."""

    weight: Tensor
    norms: list[Normalization]


@functools.lru_cache(256)
def place(plan: Plan) -> Placement:
    steps, residuals = dict(enumerate(plan.steps)), set()
    for index, step in enumerate(plan.steps):
        if isinstance(step, Add):
            residual, last = step.sources
            at = plan.producers[last.map]
            producer = plan.steps[at]
            is_private = producer.outputs == (last.map,) and plan.readers[last.map] == [index]
            if isinstance(producer, Convolve) and is_private and plan.producers[residual.map] < at:
                steps[at] = producer._replace(sources=(*producer.sources, residual), outputs=step.outputs)
                residuals.add(step.outputs[0])
                del steps[index]
    plan = Plan(tuple(steps.values()))

    groups: dict[int, tuple[int, ...]] = {}
    free = {map for step in plan.steps if isinstance(step, Convolve) for map in step.outputs}
    for step in plan.steps:
        if isinstance(step, Convolve):
            sources = step.sources[:-1] if step.outputs[0] in residuals else step.sources
            if len(sources) > 1 and all(scale == 1 and map in free for map, scale in sources):
                group = tuple(source.map for source in sources)
                groups |= dict.fromkeys(group, group)
                free -= set(group)
    return Placement(plan, frozenset(residuals), groups)


def weights_of(job: BoundPlan, step: Convolve) -> Weights:
    units = [job.units[unit] for unit in step.units]
    norms = [for_kernels(block, weight.shape[0], weight.device)[0] for weight, block in units]
    return Weights(merged([unit.weight for unit in units], job.dtype), norms)


def infer(
    job: BoundPlan, inputs: Sequence[Tensor], weights: Callable[[BoundPlan, Convolve], Weights] = weights_of
) -> list[Tensor]:
    plan, residuals, groups = place(job.plan)
    held: dict[int, Tensor] = {}
    concatenations: dict[tuple[Source, ...], Tensor] = {}

    def destination(map: int, like: Tensor) -> Tensor:
        if map not in groups:
            held[map] = new_map(like, job.shapes[map])
        elif map not in held:
            group = groups[map]
            widths, (images, _, *size) = [job.shapes[member][1] for member in group], job.shapes[map]
            whole = new_map(like, (images, sum(widths), *size))
            held.update(zip(group, maps.split(whole, widths), strict=True))
            concatenations[tuple(Source(member) for member in group)] = whole
        return held[map]

    for step, finished in zip(plan.steps, plan.last_reads, strict=True):
        operands = [Operand(held[map], None, scale) for map, scale in step.sources]
        if isinstance(step, Input):
            held[step.outputs[0]] = job.admit(inputs[step.position])
        elif isinstance(step, Convolve):
            residual = operands.pop().x if step.outputs[0] in residuals else None
            if step.sources[: len(operands)] in concatenations:
                operands = [Operand(concatenations.pop(step.sources[: len(operands)]))]
            weight, norms = weights(job, step)
            outs = [destination(map, operands[0].x) for map in step.outputs]
            results = [Result(out, norm, residual) for out, norm in zip(outs, norms, strict=True)]
            job.convolver.convolve(operands, weight, step.geometry, results)
        else:
            held[step.outputs[0]] = job.derive(step, operands)
        for map in finished:
            del held[map]
    return [maps.dense(held[map]) for map in plan.outputs]
