"""Decides which calls run as CUDA graphs."""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..conv.autotune.backend import current_mode, for_graphs, provisional_calls
from ..runtime import dispatch
from ..runtime import torch_compat as compat
from ..runtime.fallback import report_fallback
from .autograd import Replayed, Turn
from .graphs import Call, Function, Graphs, State, describe
from .pool import MemoryLost, Pool, can_capture
from .verification import Postponed, Untrusted, verified_graphs

MOST_GRAPHS = 32  # for each stretch; multi-scale training at 640 px has 21 sizes
INFERENCE_WARM_UPS = 2  # eager calls of a shape before its capture; a training step needs one
_MOST_WARM = 1024

# Graphs must pay their way. A stretch has credit, counted in eager calls, which captures and recomputed steps
# use up. So if shapes keep changing, or memory keeps being taken back, they add at most 5% to eager time.
_MOST_CREDIT = 32.0
_CAPTURE_COST, _RECOMPUTE_COST = 4.0, 2.0
_REPLAY_GAIN, _EAGER_ALLOWANCE = 0.5, 0.05


def is_graphable(tensor: Any) -> bool:
    return not dispatch.is_traced(tensor) and can_capture(tensor.device) and tensor.numel() > 0


def _signature(inputs: Sequence[Tensor], key: Hashable) -> tuple[Any, ...]:
    """Everything but the state that tells one graph from another."""
    kind = inputs[0].device.type
    return (
        key,
        *[(x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in inputs],
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
        torch.are_deterministic_algorithms_enabled(),
        compat.matmul_precision(),
        current_mode(),
        dispatch.override(),
    )


def _training_obstacle() -> str | None:
    if torch.is_anomaly_enabled() or compat.has_saved_tensor_hooks():
        return "anomaly detection or saved-tensor hooks are on"
    if compat.current_backward_id() >= 0:
        return "the call is part of a backward pass"
    return None


class _Stretch:
    """The graphs for one position in a forward pass, by signature, the least recently used first."""

    def __init__(self, pool: Pool, is_training: bool) -> None:
        self.pool, self.is_training = pool, is_training
        self.graphs: OrderedDict[Hashable, Graphs] = OrderedDict()
        self.warm_ups: dict[Hashable, tuple[int, tuple[int, ...]]] = {}
        """For each signature, the eager calls with final kernels so far, and the latest one's roots."""
        self.credit, self.largest = _MOST_CREDIT, 0
        self.latest_turn: Callable[[], Turn | None] = lambda: None

    def earn(self, amount: float) -> None:
        self.credit = min(self.credit + amount, _MOST_CREDIT)

    def forget(self, signature: Hashable) -> None:
        self.graphs.pop(signature, None)
        self.warm_ups.pop(signature, None)

    def replay(self, call: Call, signature: Hashable) -> list[Tensor]:
        """Captures the call first if that is due. Raises `Postponed` or `Untrusted` with nothing done."""
        if (turn := self.latest_turn()) is not None and turn.is_waiting:
            raise Postponed("an earlier step still awaits its backward pass")
        if self.credit < 0:
            raise Postponed("too many backward passes could not be replayed")
        graphs = self.graphs.get(signature)
        if graphs is not None and not (graphs.is_current and describe(call.state) == graphs.state):
            self.forget(signature)
            graphs = None
        graphs = graphs or self._capture(call, signature)
        self.graphs.move_to_end(signature)
        try:
            if self.is_training:
                turn = Turn(self.pool, graphs, call, functools.partial(self._note_recompute, signature))
                outputs = list(Replayed.apply(turn, len(call.inputs), *call.inputs, *turn.parameters))
                self.latest_turn = weakref.ref(turn)
            else:
                outputs, _ = graphs.forward(call.inputs)
        except MemoryLost:
            self.forget(signature)
            raise Postponed("the graphs' memory was needed for something else") from None
        graphs.note_updates(call.state)
        self.earn(_REPLAY_GAIN)
        return outputs

    def _capture(self, call: Call, signature: Hashable) -> Graphs:
        warm_ups, roots = self.warm_ups.get(signature, (0, ()))
        if warm_ups < (1 if self.is_training else INFERENCE_WARM_UPS):
            raise Postponed("there is no graph for this shape yet")
        if self.credit < _CAPTURE_COST:
            raise Postponed("earlier graphs were replayed too seldom to capture more")
        tensors = [x for x in (*call.inputs, *call.state) if x is not None]
        if not self.pool.is_usable or any(
            dispatch.is_traced(x) or x.device != self.pool.device for x in tensors
        ):
            raise Postponed("the tensors are not all plain ones from torch's own allocator on one GPU")
        self.earn(-_CAPTURE_COST)
        self.graphs = OrderedDict(item for item in self.graphs.items() if item[1].is_current)
        size = sum(x.nbytes for x in call.inputs)
        if self.graphs and size > 1.1 * self.largest:
            # Smaller work fits in the blocks of larger work, but not the reverse, so the pool starts anew.
            self.pool.clear()
            self.graphs.clear()
        if not self.graphs:
            self.largest = size
        if len(self.graphs) >= MOST_GRAPHS:
            self.forget(next(iter(self.graphs)))
        graphs = self.graphs[signature] = verified_graphs(self.pool, call._replace(roots=roots))
        return graphs

    def _note_recompute(self, signature: Hashable, has_other_roots: bool) -> None:
        self.earn(-_RECOMPUTE_COST)
        if has_other_roots:
            self.forget(signature)

    def warm_up(self, call: Call, signature: Hashable) -> list[Tensor]:
        """An eager call. It counts towards a capture once it is over, if its kernels were the final ones."""
        provisional, random_state = provisional_calls(), self.pool.random_state()
        outputs = list(call.function(call.inputs, call.state))
        self.earn(_EAGER_ALLOWANCE)
        if self.pool.random_state() != random_state:
            return outputs
        roots: set[int] = set()

        def finish() -> None:
            if provisional_calls() == provisional:
                if len(self.warm_ups) >= _MOST_WARM:
                    self.warm_ups.clear()
                self.warm_ups[signature] = self.warm_ups.get(signature, (0,))[0] + 1, tuple(sorted(roots))

        def note_root(index: int, slot: int, gradients: Sequence[Tensor | None]) -> None:
            if gradients[slot] is not None and not torch.is_grad_enabled():
                if not roots:
                    compat.call_after_backward(finish)
                roots.add(index)

        if not self.is_training:
            finish()
        for index, output in enumerate(outputs):
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(functools.partial(note_root, index, output.output_nr))
        return outputs


class GraphCache:
    """Calls a model's functions, from CUDA graphs where it can. Threads and streams may share one.

    A copy or a pickle of it is an empty OrderedDict, and so holds nothing of ours.
    """

    def __init__(self) -> None:
        self.obstacle: str | None = "nothing has been called"
        """Why the latest call was eager, or None if it was replayed."""
        self.has_given_up = False
        """Whether a capture failed or was wrong, so that every later call is eager."""
        self._stretches: dict[Hashable, _Stretch] = {}
        self._inference_pools: dict[torch.device, Pool] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return OrderedDict, ()

    def __call__(
        self, function: Function, inputs: Sequence[Tensor], state: State, key: Hashable, position: int
    ) -> list[Tensor]:
        """`function(inputs, state)`, which returns new tensors.

        Args:
            function: It draws no random numbers, never waits for the device, and leaves its inputs alone.
                Any other tensor that it reads must be constant, and be kept alive by `key`.
            inputs: Tensors that change from call to call.
            state: Lasting tensors, or None. The function may update those that are not parameters in place.
            key: Identifies `function`.
            position: Numbers the calls of one forward pass, whose activations are all alive at once.
        """
        if self.has_given_up:
            return list(function(inputs, state))
        is_training = torch.is_grad_enabled() and any(
            x is not None and x.requires_grad for x in (*inputs, *state)
        )
        if not (inputs and is_graphable(inputs[0])):
            obstacle: str | None = "graphs are off, or the input is not a plain tensor on a GPU"
        else:
            obstacle = _training_obstacle() if is_training else None
        if obstacle:
            self.obstacle = obstacle
            return list(function(inputs, state))

        stretch = self._stretch(inputs[0].device, position, is_training)
        call, signature = Call(function, inputs, state, ()), _signature(inputs, key)
        with for_graphs():
            try:
                with stretch.pool.lock:
                    outputs = stretch.replay(call, signature)
                self.obstacle = None
                return outputs
            except Postponed as reason:
                self.obstacle = str(reason)
            except Untrusted as reason:
                self.obstacle, self.has_given_up = str(reason), True
                self._stretches, self._inference_pools = {}, {}
                report_fallback("running without CUDA graphs", self.obstacle, key=GraphCache)
            return stretch.warm_up(call, signature)

    def _stretch(self, device: torch.device, position: int, is_training: bool) -> _Stretch:
        if (stretch := self._stretches.get(place := (device, position, is_training))) is None:
            # An inference graph leaves nothing in its pool, so all positions can share one.
            pool = Pool(device) if is_training else self._inference_pools.setdefault(device, Pool(device))
            stretch = self._stretches.setdefault(place, _Stretch(pool, is_training))
        return stretch
