"""Backward passes that a kernel cannot run: `create_graph=True`, and batched gradients.

def backward(ctx, grad_out):
    x, weight = saved(ctx)
    if needs_reference(grad_out):
        return reference_gradients(reference.op, (x, weight), (grad_out,), ctx.needs_input_grad)
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .dispatch import is_traced, reference_only
from .torch_compat import is_batched_gradient


def needs_reference(*grad_outputs: Tensor | None) -> bool:
    """Whether this backward pass is itself being differentiated, batched or watched by a mode."""
    if torch.is_grad_enabled():
        return True
    return any(grad is not None and (is_traced(grad) or is_batched_gradient(grad)) for grad in grad_outputs)


def reference_gradients(
    function: Callable[..., Tensor | Sequence[Tensor]],
    inputs: Sequence[Any],
    grad_outputs: Sequence[Tensor | None],
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    """Run `function(*inputs)` again in plain PyTorch, and return a gradient or None for each of `needs`.

    `inputs` must be the Function's own arguments, as it saved them: a copy made inside `forward` has no
    history, so a second derivative would stop at it. `needs` may be longer than `inputs`. `function` runs
    with autocast off, and must not repeat a side effect such as updating running statistics.
    """
    create_graph = torch.is_grad_enabled()
    device = next(tensor for tensor in inputs if isinstance(tensor, Tensor)).device.type
    no_autocast = torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else None
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        reference_only(),
        no_autocast or contextlib.nullcontext(),
    ):
        # Views separate the gradients of inputs that depend on each other, and stop their hooks firing twice.
        views = {index: x.view_as(x) for index, x in enumerate(inputs) if needs[index]}
        outputs = function(*(views.get(index, x) for index, x in enumerate(inputs)))
        pairs = zip([outputs] if isinstance(outputs, Tensor) else outputs, grad_outputs, strict=True)
        used = [(out, grad) for out, grad in pairs if grad is not None and out.requires_grad]
        if not (used and views):
            return (None,) * len(needs)
        found = torch.autograd.grad(
            [out for out, _ in used],
            list(views.values()),
            [grad for _, grad in used],
            create_graph=create_graph,
            allow_unused=True,
        )
    return tuple(map(dict(zip(views, found, strict=True)).get, range(len(needs))))
