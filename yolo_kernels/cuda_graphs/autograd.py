"""Puts a replayed forward pass into autograd's graph, as one node."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..runtime import dispatch
from ..runtime import torch_compat as compat
from ..runtime.higher_order import needs_reference, reference_gradients
from .graphs import Call, Graphs, describe
from .pool import MemoryLost, Pool
from .tensors import copied


class Turn:
    """A step's claim on its pool, from the forward replay until the backward one or until it is dropped."""

    def __init__(self, pool: Pool, graphs: Graphs, call: Call, on_recompute: Callable[[bool], None]) -> None:
        self.pool, self.graphs, self.function, self.state = pool, graphs, call.function, call.state
        self.is_waiting = True
        self.on_recompute = on_recompute
        """Is told whether the graphs expected gradients of other outputs."""
        self.learnt = [index for index, x in enumerate(call.state) if x is not None and x.requires_grad]
        kind = pool.device.type
        self.autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self.backend, self.context = dispatch.override(), contextvars.copy_context()

    @property
    def parameters(self) -> list[Any]:
        return [self.state[index] for index in self.learnt]


def _has_pre_hooks(node: Any) -> bool:
    handle = node.register_prehook(print)  # the only way to reach the node's table of hooks
    handle.remove()
    if RemovableHandle.next_id == handle.id + 1:  # capture/ takes a new id to mean that the user added a hook
        RemovableHandle.next_id = handle.id
    return bool(handle.hooks_dict_ref())


def _added_in_place(ctx: Any, parameters: Sequence[Any], gradients: Sequence[Tensor]) -> bool:
    """Accumulates gradients in a few launches, where nothing could tell. Autograd launches one for each.

    The accumulators still run, without a gradient, which is all that DDP needs.
    """
    totals = []
    for x in parameters:
        if not x.is_leaf or (total := x.grad) is None or total.requires_grad or total.is_sparse:
            return False
        if compat.tensor_hooks(x) or compat.post_accumulate_hooks(x):
            return False
        totals.append(total)
    if not (totals and compat.backward_reaches_all_leaves()) or len(set(map(id, totals))) < len(totals):
        return False
    # Autograd orders streams only around the gradients that it is given.
    if (device := totals[0].device).type == "cuda" and torch.cuda.current_stream(device.index).cuda_stream:
        return False
    if any(_has_pre_hooks(node) for node, _ in ctx.next_functions[ctx.input_count :]):
        return False
    compat.foreach_add_(totals, list(gradients))
    return True


def _replay_backward(ctx: Any, incoming: Sequence[Tensor]) -> list[Tensor | None]:
    turn, count = ctx.turn, ctx.input_count
    of_inputs, of_state = turn.graphs.backward(incoming)
    if _added_in_place(ctx, [turn.state[index - count] for index in of_state], list(of_state.values())):
        of_state = {}
    return [*map(of_inputs.get, range(count)), *(of_state.get(count + index) for index in turn.learnt)]


def _recompute_backward(ctx: Any, incoming: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    """Runs the forward pass again, eagerly and as it first ran, on throwaway copies of the buffers."""
    turn, inputs = ctx.turn, ctx.saved_tensors
    buffers = turn.graphs.unpack_buffers(ctx.buffers)

    def forward(*arguments: Tensor) -> Sequence[Tensor]:
        replaced = dict(zip(turn.learnt, arguments[len(inputs) :], strict=True))
        replaced.update(zip(buffers, copied(list(buffers.values())), strict=True))
        state = [replaced.get(index, x) for index, x in enumerate(turn.state)]
        with dispatch.use(turn.backend), torch.autocast(turn.pool.device.type, *turn.autocast):
            return turn.context.copy().run(turn.function, arguments[: len(inputs)], state)

    return reference_gradients(forward, [*inputs, *turn.parameters], incoming, ctx.needs_input_grad[2:])


class Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, turn: Turn, input_count: int, *arguments: Tensor) -> tuple[Tensor, ...]:
        """`arguments` are the inputs, then `turn.parameters`."""
        inputs = arguments[:input_count]
        outputs, ctx.buffers = turn.graphs.forward(inputs)
        ctx.turn, ctx.input_count = turn, input_count
        ctx.versions = list(map(compat.version_of, arguments[input_count:]))
        ctx.save_for_backward(*inputs)
        pairs = zip(outputs, turn.graphs.is_differentiable, strict=True)
        ctx.mark_non_differentiable(*(output for output, is_differentiable in pairs if not is_differentiable))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        turn = ctx.turn
        if list(map(compat.version_of, turn.parameters)) != ctx.versions:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                "operation: a parameter, between a forward pass and its backward pass"
            )
        given = {index: gradient for index, gradient in enumerate(incoming) if gradient is not None}
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        is_expected = tuple(given) == turn.graphs.roots
        with turn.pool.lock:
            can_replay, turn.is_waiting = turn.is_waiting and is_expected, False
            if can_replay and not needs_reference(*incoming) and describe(turn.state) == turn.graphs.state:
                try:
                    return None, None, *_replay_backward(ctx, list(given.values()))
                except MemoryLost:
                    pass
            turn.on_recompute(not is_expected)
        return None, None, *_recompute_backward(ctx, incoming)
