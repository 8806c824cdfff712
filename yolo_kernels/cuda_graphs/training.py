"""A model's forward and backward passes as two CUDA graphs, behind one node of autograd's graph."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ..runtime.checks import check_first_order
from .inference import Recordings, Replay, Signature, Uncapturable, signature_of
from .private_pool import Pool

Function = Callable[..., Any]
Slot = tuple[dict[str, Any], str, nn.Parameter]


@contextlib.contextmanager
def _substituted(slots: Sequence[Slot], aliases: dict[nn.Parameter, nn.Parameter]) -> Iterator[None]:
    """Puts new leaves on the parameters' memory in their place.

    A parameter's own gradient accumulator, which DDP or an earlier loss keeps alive, belongs to another
    stream and would break a capture. Its hooks would also be captured, and then run twice.
    """
    try:
        for owner, name, parameter in slots:
            owner[name] = aliases[parameter]
        yield
    finally:
        for owner, name, parameter in slots:
            owner[name] = parameter


def _leaves_behind(outputs: Sequence[Tensor]) -> set[Tensor]:
    seen: set[Any] = set()
    pending: list[Any] = [output.grad_fn for output in outputs]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    leaves = (node.variable for node in seen if node.name() == "torch::autograd::AccumulateGrad")
    return {leaf for leaf in leaves if leaf.numel()}  # a fused network starts from an empty token


def _copy_all(places: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """One tensor in another layout would make the multi-tensor copy launch a kernel for each of them all."""
    targets, sources = [], []
    for place, value in zip(places, values, strict=True):
        if place.stride() == value.stride() or (place.is_contiguous() and value.is_contiguous()):
            targets.append(place.as_strided(value.shape, value.stride()))
            sources.append(value)
        else:
            place.copy_(value)
    if targets:
        torch._foreach_copy_(targets, sources)


class _Passes:
    """The two graphs for one signature."""

    def __init__(
        self, pool: Pool, function: Function, inputs: Sequence[Tensor], slots: Sequence[Slot]
    ) -> None:
        aliases = {parameter: nn.Parameter(parameter.detach()) for _, _, parameter in slots}
        results: list[Tensor] = []

        def forward(*fixed: Tensor) -> Any:
            results.extend(pytree.tree_leaves(nested := function(*fixed)))
            return nested

        with _substituted(slots, aliases):
            self.forward = Replay(pool, forward, inputs)
            self.is_differentiable = [result.requires_grad for result in results]
            roots = [result for result in results if result.requires_grad]
            leaves = _leaves_behind(roots)
            if not leaves or not leaves <= set(aliases.values()):
                raise Uncapturable("a tensor that is no parameter of the model needs a gradient")
            self._incoming = pool.fixed("incoming", roots)
            places = dict(zip(aliases, pool.fixed("gradient", list(aliases)), strict=True))

            def backward() -> list[nn.Parameter]:
                found = torch.autograd.grad(roots, list(aliases.values()), self._incoming, allow_unused=True)
                used = {key: value for key, value in zip(aliases, found, strict=True) if value is not None}
                _copy_all([places[parameter] for parameter in used], list(used.values()))
                return list(used)

            with torch.autocast(pool.device.type, enabled=False):
                self._backward, self.parameters = pool.capture(backward)
        self._gradients = [places[parameter] for parameter in self.parameters]

    def backward(self, incoming: Sequence[Tensor | None]) -> Sequence[Tensor]:
        """The parameters' gradients for autograd to take, in a few launches, where no replay writes."""
        self.forward.pool.take_turn()
        wanted = (
            gradient for gradient, is_root in zip(incoming, self.is_differentiable, strict=True) if is_root
        )
        for place, gradient in zip(self._incoming, wanted, strict=True):
            if gradient is None:
                place.zero_()
            else:
                place.copy_(gradient)
        self._backward.replay()
        sums: list[Any] = [parameter.grad for parameter in self.parameters]
        if (
            any(total is None for total in sums)
            or any(parameter._backward_hooks for parameter in self.parameters)
            or not torch.autograd._is_checkpoint_valid()  # the call is `grad`, or names its `inputs`
        ):
            return torch._foreach_mul(self._gradients, 1)
        # Autograd would launch one addition for each parameter. Given the sums, it adopts their memory.
        torch._foreach_add_(sums, self._gradients)
        for parameter in self.parameters:
            parameter.grad = None
        return [total.detach() for total in sums]


class _Turn:
    """Lives from a forward pass until its backward pass, or until its results are dropped."""

    def __init__(self, passes: _Passes, read: Sequence[Tensor]) -> None:
        self.passes, self.read, self.versions = passes, read, self.current_versions(passes)

    @staticmethod
    def current_versions(passes: _Passes) -> list[int]:
        return [parameter._version for parameter in passes.parameters]


class Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, turn: _Turn, inputs: Sequence[Tensor], *_: Tensor) -> tuple[Tensor, ...]:
        ctx.turn, outputs = turn, turn.passes.forward(inputs)
        pairs = zip(outputs, turn.passes.is_differentiable, strict=True)
        ctx.mark_non_differentiable(*(output for output, is_root in pairs if not is_root))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        check_first_order("graphed")
        turn, ctx.turn = ctx.turn, None
        if turn is None:
            raise RuntimeError(
                "a graphed step has one backward pass, which overwrites its activations. To run a second, "
                "call the model itself, or set YOLO_KERNELS_GRAPHS=0"
            )
        if turn.versions != turn.current_versions(turn.passes):
            raise RuntimeError(
                "a parameter was modified in place between a graphed step and its backward pass"
            )
        return None, None, *turn.passes.backward(incoming)


class TrainingGraphs:
    """Calls a function of a model as graphs. It serves only while nothing but the model's values change.

    The first step of each shape is an ordinary one, and is all the warm-up. The second is captured, which
    computes nothing, and then replayed. So there is no state to put back.
    """

    def __init__(self, model: nn.Module) -> None:
        self.recordings: Recordings[_Passes] = Recordings()
        self.obstacle: str | None = None
        """Why the latest call was eager."""
        self._slots: list[Slot] = [
            (module._parameters, name, parameter)
            for module in model.modules()
            for name, parameter in module._parameters.items()
            if parameter is not None and parameter.requires_grad
        ]
        # A graph keeps nothing alive, and the model might move between a forward and a backward pass.
        self._read = [tensor.detach() for tensor in (*model.buffers(), *model.parameters())]
        self._turn: Callable[[], _Turn | None] = lambda: None

    def __call__(self, function: Function, *inputs: Tensor) -> Any:
        """`function(*inputs)`, which must be the same function each time. The inputs get no gradient."""
        if self._turn() is not None:
            self.obstacle = "an earlier step still awaits its backward pass"
            return function(*inputs)
        signature, recordings = signature_of(inputs), self.recordings
        passes = recordings.find(signature)
        if passes is None and recordings.is_due(signature):
            passes = recordings.add(signature, lambda pool: _Passes(pool, function, inputs, self._slots))
        if passes is None:
            self.obstacle = recordings.obstacle or "there is no graph for this shape"
            with recordings.warming():
                return self._watched(function(*inputs), signature)
        turn = _Turn(passes, self._read)
        self.obstacle, self._turn = None, weakref.ref(turn)
        outputs = Replayed.apply(turn, inputs, *passes.parameters)
        return pytree.tree_unflatten(outputs, passes.forward.nesting)

    def _watched(self, results: Any, signature: Signature) -> Any:
        """A shape is warm once its backward kernels have run too.

        It never is if the loss leaves a result out, since a graph would turn absent gradients into zeros.
        """
        leaves = pytree.tree_leaves(results)
        if not all(isinstance(leaf, Tensor) for leaf in leaves):
            self.recordings.give_up("the model returns more than tensors")
            return results
        roots = {index: leaf for index, leaf in enumerate(leaves) if leaf.grad_fn is not None}
        awaited = set(roots)
        watcher = weakref.ref(self.recordings)  # results that are kept must not keep the graphs' memory

        def note(index: int, gradient: Tensor | None) -> None:
            if gradient is not None and (recordings := watcher()) is not None:
                awaited.discard(index)
                if torch._C._autograd._get_current_graph_task_keep_graph():
                    recordings.give_up("the backward pass retains its graph")
                elif not awaited:
                    recordings.note_warm(signature)

        for index, root in roots.items():
            root.register_hook(functools.partial(note, index))
        return results
