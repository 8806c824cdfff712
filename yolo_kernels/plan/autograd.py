"""Puts a plan into autograd's graph, as a chain of Functions that each cover one link of a few steps.

Feature maps and their gradients pass between the links outside autograd, which sees only an empty token that
puts them in order. One Function would do, but a chain frees activations, and hands gradients to DDP, as it
goes.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..conv import operands as maps
from ..kernels.allocation import empty
from ..runtime.higher_order import needs_reference, reference_gradients
from ..runtime.saving import save, saved
from ..runtime.torch_compat import call_after_backward, current_backward_id, increment_versions, version_of
from .backward import Backward
from .bind import BoundPlan
from .forward import Forward
from .ir import Key, Source
from .links import Link, Training, plan_training
from .reference import Reference
from .steps import admit

_CARRIED = "gradient", "weight_sum", "bias_sum", "recomputed"


@dataclass
class BackwardState:
    """What the links share during one backward pass. `retain_graph` allows several."""

    carried: dict[Key, Tensor] = field(default_factory=dict)
    """What later links have left for earlier ones."""
    is_plain: bool = False
    """Whether it has gone over to plain PyTorch."""
    unpacked: dict[Link, dict[Key, Tensor]] = field(default_factory=dict)
    values: dict[int, Tensor] = field(default_factory=dict)
    """The plan's tensors as differentiable functions of its inputs, once plain PyTorch needs them."""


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
        state.is_plain = state.is_plain or needs_reference(*grad_outputs)
        for step, gradient in zip(link.outputs, grad_outputs, strict=True):
            if gradient is not None:
                state.carried["gradient", step.outputs[0]] = gradient
        if link.gradients.isdisjoint(state.carried):
            return [None] * len(link.arguments)
        if state.is_plain:
            return self._plain_backward(ctx, state)

        # Autograd, hooks and the caller may all have changed layouts. `saved` has checked the rest.
        tensors = _unpack(ctx) | state.carried
        signature = *tensors, *map(Tensor.stride, tensors.values())
        made = link.backward(signature, functools.partial(self._backward, link), tensors)
        gradients = [made.pop(("delivered", key), None) for key in link.arguments]
        state.carried = made
        return gradients

    def _backward(self, link: Link, given: dict[Key, Tensor]) -> dict[Key, Tensor]:
        run = Backward(self.bound, given.copy(), self.training.needs, self.training.learned)
        for step in reversed(link.steps):
            if any(map(run.is_reached, step.outputs)):
                step.backward(run)
            if run.tensors.pop(("recomputed", step.outputs[0]), None) is not None:
                run.tensors.pop(step.result, None)
        return {key: x for key, x in run.tensors.items() if key[0] in (*_CARRIED, "delivered")}

    def _state(self) -> BackwardState:
        task = current_backward_id()
        if task not in self._states:
            self._states[task] = BackwardState()
            call_after_backward(lambda: self._states.__delitem__(task))
        return self._states[task]

    # With `create_graph=True` or batched gradients, the links are run again in plain PyTorch.

    def _plain_backward(self, ctx: Any, state: BackwardState) -> list[Tensor | None]:
        link: Link = ctx.link
        if [*map(version_of, self._weights)] != self._versions:
            raise RuntimeError("a weight has been modified by an inplace operation since the forward pass")
        earlier, node = [], ctx.previous
        while node is not None and node.link not in state.unpacked:
            earlier.append(node)
            node = node.previous
        with torch.enable_grad(), torch.autocast(self.token.device.type, enabled=False):
            for node in reversed(earlier):
                self._reference(node, state, {}, state.values)

        made = [output for step in link.differentiable for output in step.outputs]
        read = (tensor_id for step in link.differentiable for tensor_id in step.reads)
        boundary = [own for own in dict.fromkeys(read) if own in self.training.needs and own not in made]
        tensors = self._unpacked(ctx, state) | self.bound.tensors

        def function(*inputs: Tensor) -> list[Tensor]:
            arguments = dict(zip(link.arguments, inputs, strict=False))
            values = dict(zip(boundary, inputs[len(arguments) :], strict=True))
            return [*map(self._reference(ctx, state, arguments, values).__getitem__, made)]

        inputs = [*map(tensors.__getitem__, link.arguments), *map(state.values.__getitem__, boundary)]
        grad_outputs = [state.carried.pop(("gradient", output), None) for output in made]
        found = reference_gradients(function, inputs, grad_outputs, [True] * len(inputs))
        for tensor_id, gradient in zip(boundary, found[len(link.arguments) :], strict=True):
            if gradient is not None:
                key = "gradient", tensor_id
                state.carried[key] = state.carried[key] + gradient if key in state.carried else gradient
        layouts = (self.bound.schedule.learned[key][1] for key in link.arguments)
        return [
            gradient if gradient is None or strides[-1] != 1 else gradient.contiguous()
            for strides, gradient in zip(layouts, found, strict=False)
        ]

    def _unpacked(self, ctx: Any, state: BackwardState) -> dict[Key, Tensor]:
        """Under `torch.utils.checkpoint`, a saved tensor can be unpacked only once."""
        if ctx.link not in state.unpacked:
            state.unpacked[ctx.link] = _unpack(ctx)
        return state.unpacked[ctx.link]

    def _reference(
        self, ctx: Any, state: BackwardState, arguments: dict[Key, Tensor], values: dict[int, Tensor]
    ) -> dict[int, Tensor]:
        """Add a link's tensors to `values`. The saved statistics stand in for the running ones."""
        plan, kept, steps = self.bound.plan, self._unpacked(ctx, state), ctx.link.differentiable
        made = {output for step in steps for output in step.outputs}
        with torch.no_grad():
            run = Backward(self.bound, kept.copy(), (), ())
            for tensor_id in {own for step in steps for own in step.reads} - made:
                if tensor_id not in self.training.needs:
                    operand = run.operand(Source(tensor_id, 0, plan.channels[tensor_id]))
                    values[tensor_id] = maps.joined(run.kernels, [operand]).detach()
        return Reference(plan, self.bound.params, kept | self.bound.tensors | arguments, values).run(steps)


def _unpack(ctx: Any) -> dict[Key, Tensor]:
    return dict(zip(ctx.keys, saved(ctx), strict=True))


class LinkFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, link: Link, token: Tensor | None, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.call, ctx.link, ctx.previous = call, link, None if token is None else token.grad_fn
        tensors = call.forward(link)
        ctx.keys = tuple(filter(tensors.__contains__, link.saves))
        if ctx.keys in link.forms:  # as `save` does, without reading every shape again
            ctx.forms = link.forms[ctx.keys]
            ctx.save_for_backward(*map(tensors.__getitem__, ctx.keys))
        else:
            save(ctx, *map(tensors.__getitem__, ctx.keys))
            link.forms[ctx.keys] = ctx.forms
        outputs = [tensors[step.result].detach() for step in link.outputs]
        if constant := [
            x for x, step in zip(outputs, link.outputs, strict=True) if step not in link.differentiable
        ]:
            ctx.mark_non_differentiable(*constant)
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
