"""The rewrites of a plan that only inference can use, since it keeps nothing for a backward pass."""

from dataclasses import replace

from .ir import Plan, Source
from .steps import Add, Convolve, NormActStep


def fuse_residuals(plan: Plan) -> Plan:
    """The plan with `x + convolve(y)` as one step, wherever nothing else reads the convolution."""
    if fuse_residuals not in plan.cache:
        places = {step: place for place, step in enumerate(plan.steps)}
        steps = dict(zip(plan.steps, plan.steps, strict=True))
        for step in plan.steps:
            if isinstance(step, Add):
                residual, last = step.reads
                producer = plan.producers[last]
                is_private = producer.outputs == (last,) and plan.readers[last] == [step]
                is_ready = places[plan.producers[residual]] < places[producer]
                if isinstance(producer, Convolve) and is_private and is_ready:
                    steps[producer] = replace(producer, residual=residual, outputs=step.outputs)
                    del steps[step]
        plan.cache[fuse_residuals] = replace(plan, steps=tuple(steps.values()))
    return plan.cache[fuse_residuals]


def shared_buffers(plan: Plan) -> dict[int, tuple[Source, ...]]:
    """The tensors that are written straight into a concatenation, each with all of that concatenation."""
    if shared_buffers not in plan.cache:
        buffers: dict[int, tuple[Source, ...]] = {}
        free = {output for step in plan.steps if isinstance(step, NormActStep) for output in step.outputs}
        for step in plan.steps:
            members = {source.tensor_id for source in step.sources if source.scale == 1} & free
            if step.concatenates and len(members) == len(step.sources) > 1:
                buffers |= dict.fromkeys(members, step.sources)
                free -= members
        plan.cache[shared_buffers] = buffers
    return plan.cache[shared_buffers]
