"""The backward pass for `create_graph=True` and for batched gradients, which kernels cannot run.

The plan is run again in plain PyTorch from its saved inputs, and autograd differentiates that, link by link.
The saved statistics stand in for the running ones, which are not touched again.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...conv import operands as maps
from ...runtime.higher_order import reference_gradients
from ..bind import BoundPlan
from ..ir import Key, Source
from ..passes.backward import Backward
from ..passes.reference import Reference
from .links import Link, Training


class ReferenceBackward:
    """One backward pass. A link is given by its Function's `ctx`, and `unpack(ctx)` gives what it saved."""

    def __init__(
        self, bound: BoundPlan, training: Training, unpack: Callable[[Any], dict[Key, Tensor]]
    ) -> None:
        self._bound, self._needs, self._unpack = bound, training.needs, unpack
        self._saved: dict[Link, dict[Key, Tensor]] = {}  # `checkpoint` lets a tensor be unpacked only once
        self._values: dict[int, Tensor] = {}  # as differentiable functions of the inputs and weights

    def run(self, ctx: Any, carried: dict[Key, Tensor]) -> list[Tensor | None]:
        """Returns the gradients of the link's arguments, and adds those of its sources to `carried`."""
        link: Link = ctx.link
        if link not in self._saved:
            self._run_up_to(ctx)
        made = [output for step in link.differentiable for output in step.outputs]
        boundary = [tensor_id for tensor_id in _sources(link) if tensor_id in self._needs]
        count, tensors = len(link.arguments), self._saved[link] | self._bound.tensors

        def function(*inputs: Tensor) -> list[Tensor]:
            values = dict(zip(boundary, inputs[count:], strict=True))
            self._evaluate(link, dict(zip(link.arguments, inputs, strict=False)), values)
            return [values[output] for output in made]

        inputs = [*map(tensors.__getitem__, link.arguments), *map(self._values.__getitem__, boundary)]
        grad_outputs = [carried.pop(("gradient", output), None) for output in made]
        found = reference_gradients(function, inputs, grad_outputs, [True] * len(inputs))
        for tensor_id, gradient in zip(boundary, found[count:], strict=True):
            if gradient is not None:
                key = "gradient", tensor_id
                carried[key] = carried[key] + gradient if key in carried else gradient
        # A batched tensor can be made contiguous, but not channels-last.
        is_planar = (self._bound.schedule.learned[key].strides[-1] == 1 for key in link.arguments)
        pairs = zip(is_planar, found, strict=False)
        return [
            gradient.contiguous() if wanted and gradient is not None else gradient
            for wanted, gradient in pairs
        ]

    def _run_up_to(self, ctx: Any) -> None:
        """Unpack this link, and evaluate all those before it."""
        earlier, node = [], ctx.previous
        while node is not None:
            earlier.append(node)
            node = node.previous
        self._saved |= {node.link: self._unpack(node) for node in (*earlier, ctx)}
        with torch.enable_grad(), torch.autocast(self._bound.schedule.device.type, enabled=False):
            for node in reversed(earlier):
                self._evaluate(node.link, {}, self._values)

    def _evaluate(self, link: Link, arguments: dict[Key, Tensor], values: dict[int, Tensor]) -> None:
        """Add a link's tensors to `values`. Its sources that need no gradient come from what it saved."""
        plan, saved = self._bound.plan, self._saved[link]
        with torch.no_grad():
            run = Backward(self._bound, saved.copy(), (), ())
            for tensor_id in _sources(link):
                if tensor_id not in self._needs:
                    operand = run.operand(Source(tensor_id, 0, plan.channels[tensor_id]))
                    values[tensor_id] = maps.joined(run.kernels, [operand]).detach()
        tensors = saved | self._bound.tensors | arguments
        Reference(plan, self._bound.params, tensors, values).run(link.differentiable)


def _sources(link: Link) -> list[int]:
    """The tensors that the link's differentiable steps read but do not make."""
    made = {output for step in link.differentiable for output in step.outputs}
    return sorted({tensor_id for step in link.differentiable for tensor_id in step.reads} - made)
