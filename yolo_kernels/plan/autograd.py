"""Puts a plan into autograd's graph, as a chain of Functions that each cover a few steps.

Maps and their gradients pass between the links outside autograd, which sees only an empty token that puts
them in order. One Function would do, but a chain frees activations, and hands gradients to DDP, as it goes.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.checks import check_first_order
from ..runtime.layout import conform
from ..runtime.saving import save, saved
from .backward import Backward
from .bind import BoundPlan
from .forward import Forward, Kept
from .ir import Convolve, Input, Output

_STEPS_PER_LINK = 6


class Chain:
    """What the links of one forward pass share. It holds no map once that pass is over."""

    def __init__(self, job: BoundPlan, recompute: bool) -> None:
        self.job, self.forward = job, Forward(job, recompute)
        self.links: list[weakref.ref[Any]] = []
        self.passes: dict[int, tuple[Backward, dict[int, Kept]]] = {}
        self.needs: set[int] = set()
        self.arities: list[int] = []

    def backward(self) -> tuple[Backward, dict[int, Kept]]:
        """The backward pass that is running, and what it has unpacked. `retain_graph` allows several."""
        task = torch._C._current_graph_task_id()
        if task not in self.passes:
            unpacked: dict[int, Kept] = {}
            links = self.links

            def kept(index: int) -> Kept:
                if index not in unpacked:
                    unpacked.update(_unpack(links[index // _STEPS_PER_LINK]()))
                return unpacked[index]

            self.passes[task] = Backward(self.job, self.needs, self.forward.totals, kept), unpacked
            torch.autograd.Variable._execution_engine.queue_callback(lambda: self.passes.__delitem__(task))
        return self.passes[task]


def _unpack(ctx: Any) -> dict[int, Kept]:
    """A saved-tensor hook may hand tensors back in another layout."""
    tensors, result = iter(saved(ctx)), {}
    for index, length in zip(ctx.steps, ctx.lengths, strict=True):
        out, joined, *rest = (next(tensors) for _ in range(length))
        out, joined = (x if x is None else conform(x, True) for x in (out, joined))
        result[index] = Kept(out, joined, rest)
    return result


class Link(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, token: Tensor | None, call: tuple[Chain, range, Sequence[Any], set[int]], *_: Tensor | None
    ) -> tuple[Tensor, ...]:
        ctx.chain, ctx.steps, tensors, keeping = call
        chain, outputs, ctx.lengths = ctx.chain, {}, []
        flat: list[Tensor | None] = []
        for index in ctx.steps:
            step, kept = chain.job.plan.steps[index], chain.forward.run(index, tensors[index])
            if index not in keeping:
                kept = Kept(rest=kept.rest if step.outputs[0] in chain.needs else ())
            out, joined, rest = kept
            flat += out, joined, *rest
            ctx.lengths.append(2 + len(rest))
            if isinstance(step, Output):
                outputs[step.outputs[0]] = chain.forward.take(step.outputs[0])
        save(ctx, *flat)
        chain.links.append(weakref.ref(ctx))
        ctx.outputs, ctx.device = list(outputs), chain.job.units[0].weight.device
        ctx.mark_non_differentiable(*(out for map, out in outputs.items() if map not in chain.needs))
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=ctx.device), *outputs.values()

    @staticmethod
    def backward(ctx: Any, _: Tensor | None, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        check_first_order("fused network")
        backward, unpacked = ctx.chain.backward()
        for map, gradient in zip(ctx.outputs, grad_outputs, strict=True):
            if gradient is not None:
                backward.contribute(map, gradient)
        gradients: list[Tensor | None] = []
        for index in reversed(ctx.steps):
            gradients[:0] = backward.run(index) or [None] * ctx.chain.arities[index]
        for index in ctx.steps:
            unpacked.pop(index, None)
        token = torch.empty(0, device=ctx.device) if ctx.steps[0] else None
        wanted = zip(gradients, ctx.needs_input_grad[2:], strict=True)
        return token, None, *(gradient if is_needed else None for gradient, is_needed in wanted)


def train(job: BoundPlan, inputs: Sequence[Tensor], recompute: bool) -> list[Tensor]:
    steps, chain = job.plan.steps, Chain(job, recompute)
    tensors: list[Sequence[Tensor | None]] = []
    for step in steps:
        own: Sequence[Tensor | None] = [inputs[step.position]] if isinstance(step, Input) else []
        if isinstance(step, Convolve):
            own = [tensor for unit in step.units for tensor in job.units[unit].parameters]
        tensors.append(own)
        if any(x is not None and x.requires_grad for x in own) or any(
            map in chain.needs for map, _ in step.sources
        ):
            chain.needs.update(step.outputs)
    chain.arities = [len(own) for own in tensors]

    # Only convolutions read maps in the backward pass: their own outputs, and what makes up their operands.
    keeping: set[int] = set()
    for index, step in reversed(list(enumerate(steps))):
        if step.outputs[0] in chain.needs if isinstance(step, Convolve) else recompute and index in keeping:
            keeping.update([index], (job.plan.producers[source.map] for source in step.sources))

    # Links with nothing to learn must be in the graph too, since it is the graph that keeps their maps.
    token, outputs = torch.empty(0, device=inputs[0].device, requires_grad=bool(chain.needs)), []
    for start in range(0, len(steps), _STEPS_PER_LINK):
        span = range(start, min(start + _STEPS_PER_LINK, len(steps)))
        flat = (tensor for index in span for tensor in tensors[index])
        token, *new = Link.apply(token, (chain, span, tensors, keeping), *flat)
        outputs += new
    chain.forward.held.clear()
    return outputs
