"""Puts a plan into autograd's graph, as a chain of Functions that each cover one link of a few steps.

Feature maps and their gradients pass between the links outside autograd, which sees only an empty token that
puts them in order. One Function would do, but a chain frees activations, and hands gradients to DDP, as it
goes.
"""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.allocation import empty, empty_like
from ...runtime.higher_order import needs_reference
from ...runtime.saving import save, saved
from ...runtime.torch_compat import (
    backward_keeps_graph,
    call_after_backward,
    current_backward_id,
    increment_versions,
    version_of,
)
from ..bind import BoundPlan
from ..ir import Key, Step
from ..passes.backward import Backward
from ..passes.forward import Forward
from ..steps import admit
from .higher_order import ReferenceBackward
from .links import Link, Training, contributing, plan_training

_CARRIED = "gradient", "weight_sum", "bias_sum", "recomputed"


@dataclass
class BackwardState:
    """What the links share during one backward pass. `retain_graph` allows several."""

    carried: dict[Key, Tensor] = field(default_factory=dict)
    """What later links have left for earlier ones."""
    reached: list[Step] = field(default_factory=list)
    """The plan's outputs that have had a gradient."""
    reference: ReferenceBackward | None = None
    """Set once the pass has gone over to plain PyTorch."""


class Spared(NamedTuple):
    """The steps of a link that a backward pass did not reach, with what they saved.

    Two heads may read one input, and each run backward on its own. Autograd frees all that a link has saved
    after the first pass, whereas PyTorch's own operators would keep what belongs to the other head.
    """

    steps: Collection[Step]
    tensors: dict[Key, Tensor]


class Call:
    """One call of a plan. It holds no feature map once its forward pass is over."""

    def __init__(self, bound: BoundPlan, training: Training, inputs: dict[Key, Tensor]) -> None:
        self.bound, self.training, self.live = bound, training, inputs
        self.token = empty(next(iter(inputs.values())), (0,), torch.float32)
        self._weights = [bound.tensors[key] for key in training.learned if key in bound.tensors]
        self._versions = [*map(version_of, self._weights)]
        self._states: dict[int, BackwardState] = {}

    def forward(self, link: Link) -> dict[Key, Tensor]:
        """Run a link. Returns every tensor that is known after it."""
        tensors = self.bound.tensors | self.live
        made = link.forward(tuple(self.live), functools.partial(self._forward, link), tensors)
        self.live = {key: x for key, x in (self.live | made).items() if key in link.keeps}
        tensors |= made
        return tensors

    def _forward(self, link: Link, given: dict[Key, Tensor]) -> dict[Key, Tensor]:
        run = Forward(self.bound, given.copy(), self.training.needs)
        for step in link.steps:
            step.forward(run)
        wanted = link.keeps.union(link.saves, (step.result for step in link.outputs))
        return {key: x for key, x in run.tensors.items() if key in wanted and key not in given}

    def backward(self, ctx: Any, grad_outputs: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The gradients of a link's arguments."""
        link, state = ctx.link, self._state()
        for step, gradient in zip(link.outputs, grad_outputs, strict=True):
            if gradient is not None:
                state.carried["gradient", step.outputs[0]] = gradient
                state.reached.append(step)
        if state.reference is None and needs_reference(*grad_outputs):
            if [*map(version_of, self._weights)] != self._versions:
                raise RuntimeError(
                    "a weight has been modified by an inplace operation since the forward pass"
                )
            state.reference = ReferenceBackward(self.bound, self.training, _unpack)
        is_reached = not link.gradients.isdisjoint(state.carried)
        if state.reference:
            return state.reference.run(ctx, state.carried) if is_reached else [None] * len(link.arguments)
        tensors = self._saved(ctx, state)
        if not is_reached:
            return [None] * len(link.arguments)

        # Autograd, hooks and the caller may all have changed layouts. `saved` has checked the rest.
        tensors = tensors | state.carried
        signature = *tensors, *map(Tensor.stride, tensors.values())
        made = link.backward(signature, functools.partial(self._backward, link), tensors)
        gradients = [made.pop(("delivered", key), None) for key in link.arguments]
        state.carried = made
        return gradients

    def _saved(self, ctx: Any, state: BackwardState) -> dict[Key, Tensor]:
        """What a link saved, or at least the part of it that this pass needs."""
        if len(state.reached) == self.training.gradient_outputs:
            return _unpack(ctx)
        link, used = ctx.link, contributing(self.bound.plan, state.reached)
        running = {step for step in link.step_saves if not used.isdisjoint(step.outputs)}
        if ctx.spared and running.issubset(ctx.spared.steps):
            return ctx.spared.tensors
        if backward_keeps_graph():
            return _unpack(ctx) if running else {}
        needs = self.training.needs
        steps = [own for own in link.step_saves if any(x in needs and x not in used for x in own.outputs)]
        try:
            tensors = _unpack(ctx)
        except RuntimeError:  # a tensor has been changed, which matters only to a pass that needs it
            if running:
                raise
            return {}
        keys = {key for step in steps for key in link.step_saves[step]}
        # They are copied, since autograd will no longer notice if one is changed in place.
        ctx.spared = Spared(steps, {key: empty_like(x).copy_(x) for key, x in tensors.items() if key in keys})
        return tensors

    def _backward(self, link: Link, given: dict[Key, Tensor]) -> dict[Key, Tensor]:
        run = Backward(self.bound, given.copy(), self.training.needs, self.training.learned)
        for step in reversed(link.steps):
            if any(map(run.is_reached, step.outputs)):
                step.backward(run)
            # No earlier step reads this one, so its recomputed result need not be carried any further.
            if run.tensors.pop(("recomputed", step.outputs[0]), None) is not None:
                run.tensors.pop(step.result, None)
        return {key: x for key, x in run.tensors.items() if key[0] in (*_CARRIED, "delivered")}

    def _state(self) -> BackwardState:
        task = current_backward_id()
        if task not in self._states:
            self._states[task] = BackwardState()
            call_after_backward(lambda: self._states.__delitem__(task))
        return self._states[task]


def _unpack(ctx: Any) -> dict[Key, Tensor]:
    return dict(zip(ctx.keys, saved(ctx), strict=True))


class LinkFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, link: Link, token: Tensor | None, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.call, ctx.link, ctx.previous = call, link, None if token is None else token.grad_fn
        tensors, ctx.spared = call.forward(link), None
        ctx.keys = tuple(filter(tensors.__contains__, link.saves))
        if ctx.keys in link.forms:  # as `save` does, without reading every shape again
            ctx.forms = link.forms[ctx.keys]
            ctx.save_for_backward(*map(tensors.__getitem__, ctx.keys))
        else:
            save(ctx, *map(tensors.__getitem__, ctx.keys))
            link.forms[ctx.keys] = ctx.forms
        outputs = [tensors[step.result].detach() for step in link.outputs]
        pairs = zip(outputs, link.outputs, strict=True)
        ctx.mark_non_differentiable(*[x for x, step in pairs if step not in link.differentiable])
        ctx.set_materialize_grads(False)
        return call.token.detach(), *outputs

    @staticmethod
    def backward(ctx: Any, _: Tensor | None, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        token = None if ctx.previous is None else ctx.call.token
        return None, None, token, *ctx.call.backward(ctx, grad_outputs)


def train(bound: BoundPlan, inputs: Sequence[Tensor], recompute: bool) -> list[Tensor]:
    schedule, key = bound.schedule, (torch.is_grad_enabled(), recompute)
    if key not in schedule.cache:
        schedule.cache[key] = plan_training(bound, *key)
    training: Training = schedule.cache[key]
    increment_versions([*map(bound.tensors.__getitem__, schedule.updated)])  # autograd cannot see a kernel
    admitted = admit(bound, inputs, training.private)
    call, arguments = Call(bound, training, admitted), bound.tensors | admitted
    tokens: dict[Any, Tensor] = {}
    outputs: list[Tensor] = []
    for link in training.links:
        if link.chain:
            own = map(arguments.__getitem__, link.arguments)
            tokens[link.chain], *new = LinkFunction.apply(call, link, tokens.get(link.chain), *own)
            outputs += new
        else:
            with torch.no_grad():
                tensors = call.forward(link)
            outputs += [tensors[step.result].detach() for step in link.outputs]
    return outputs
