"""A function as a forward graph and, if it needs gradients, a backward graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..kernels import allocation
from ..runtime import torch_compat as compat
from .pool import MemoryLost, Pool
from .tensors import Packing, borrowed, copy_all, is_buffer

State = Sequence[Tensor | None]
Function = Callable[[Sequence[Tensor], Any], Sequence[Tensor]]


def describe(state: State) -> list[Any]:
    """What a graph bakes in."""
    return [x if x is None else (x.data_ptr(), x.shape, x.stride(), x.dtype, x.requires_grad) for x in state]


class Call(NamedTuple):
    function: Function
    inputs: Sequence[Tensor]
    state: State
    roots: tuple[int, ...]
    """The positions of the outputs that get gradients. Without any, there is no backward pass."""

    @property
    def buffers(self) -> dict[int, Tensor]:
        return {index: x for index, x in enumerate(self.state) if x is not None and is_buffer(x)}

    def run(self, inputs: Sequence[Tensor], buffers: dict[int, Tensor]) -> "Run":
        """Calls the function on new leaves: `inputs`, `buffers`, and aliases of the rest of the state.

        A parameter's own gradient accumulator, which DDP keeps alive, belongs to another stream and would
        break a capture. Its hooks would also be captured, and then run twice.
        """

        def leaf(index: int, original: Tensor) -> Tensor:
            alias = buffers[index] if index in buffers else borrowed(original)
            alias = nn.Parameter(alias, False) if isinstance(original, nn.Parameter) else alias
            return alias.requires_grad_(original.requires_grad)

        pairs = zip(inputs, self.inputs, strict=True)
        inputs = [x.detach().requires_grad_(original.requires_grad) for x, original in pairs]
        state = [x if x is None else leaf(index, x) for index, x in enumerate(self.state)]
        with torch.set_grad_enabled(bool(self.roots)):
            outputs = self.function(inputs, state)
        return Run([*inputs, *state], list(outputs), self.roots)


class Run(NamedTuple):
    arguments: list[Any]
    """The inputs, then the state, which may hold None."""
    outputs: list[Tensor]
    roots: tuple[int, ...]

    def backward(self, incoming: Sequence[Tensor]) -> dict[int, Tensor]:
        """The gradients that exist, by position in `arguments`."""
        leaves = {index: x for index, x in enumerate(self.arguments) if x is not None and x.requires_grad}
        roots = [self.outputs[index] for index in self.roots]
        # It stays on this thread, because cuDNN keeps its plans by thread and a capture cannot make new ones.
        with (
            torch.autocast(roots[0].device.type, enabled=False),
            torch.autograd.set_multithreading_enabled(False),
        ):
            found = torch.autograd.grad(roots, list(leaves.values()), incoming, allow_unused=True)
        return {
            index: gradient for index, gradient in zip(leaves, found, strict=True) if gradient is not None
        }


class Graph:
    """One CUDA graph of `function(tensors)`, for tensors like `likes`. It keeps no memory alive."""

    def __init__(
        self, pool: Pool, function: Callable[[list[Tensor]], Sequence[Tensor]], likes: Sequence[Tensor]
    ) -> None:
        def work() -> tuple[list[Tensor], Sequence[Tensor]]:
            feeds = [allocation.empty_like(like) for like in likes]
            return feeds, function(feeds)

        self._graph, (feeds, results) = pool.capture(work)
        self._feeds, self._results = list(map(borrowed, feeds)), list(map(borrowed, results))
        self._pool, self._generation = pool, pool.generation

    @property
    def is_current(self) -> bool:
        return self._generation == self._pool.generation

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The results, in memory that no later replay writes. Raises `MemoryLost` before doing any work."""
        if not self.is_current:
            raise MemoryLost
        copies = [
            allocation.empty_like(result) for result in self._results
        ]  # this may take the pool's memory
        with self._pool.replaying(), torch.no_grad():
            copy_all(self._feeds, tensors)
            self._graph.replay()
            copy_all(copies, self._results)
        return copies


class Graphs:
    """The graphs of one kind of call. Capturing them computes nothing.

    The forward graph leaves its activations in the pool, for the backward graph to read and overwrite.
    """

    def __init__(self, pool: Pool, call: Call, updated: Sequence[int]) -> None:
        self.roots, self.state, self._updated = call.roots, describe(call.state), updated
        # A backward pass that has to recompute the activations needs the buffers as they were.
        buffers = call.buffers if call.roots else {}
        self._buffer_indices, self._buffers = list(buffers), Packing(list(buffers.values()))
        runs: list[Run] = []

        def forward(feeds: list[Tensor]) -> list[Tensor]:
            earlier = self._buffers.pack(list(buffers.values()))
            runs.append(call.run(feeds, {}))
            return [*runs[0].outputs, *earlier]

        def backward(feeds: list[Tensor]) -> list[Tensor]:
            gradients, arguments = runs[0].backward(feeds), runs[0].arguments
            self._inputs_reached = [index for index in gradients if index < len(call.inputs)]
            self._state_reached = [index for index in gradients if index >= len(call.inputs)]
            self._gradients = Packing([arguments[index] for index in self._state_reached])
            flats = self._gradients.pack([gradients[index] for index in self._state_reached])
            return [*(gradients[index] for index in self._inputs_reached), *flats]

        with pool.capturing():
            self._forward = Graph(pool, forward, call.inputs)
            self.is_differentiable = [output.requires_grad for output in runs[0].outputs]
            if call.roots:
                self._backward = Graph(pool, backward, [runs[0].outputs[index] for index in call.roots])
            runs.clear()

    @property
    def is_current(self) -> bool:
        return self._forward.is_current

    def forward(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs, and the buffers' earlier values for `unpack_buffers`."""
        results, count = self._forward(inputs), len(self.is_differentiable)
        return results[:count], results[count:]

    def note_updates(self, state: Sequence[Any]) -> None:
        """Tell autograd and caches which buffers a replay has written, as an eager call does."""
        compat.increment_versions([state[index] for index in self._updated])

    def unpack_buffers(self, packed: Sequence[Tensor]) -> dict[int, Tensor]:
        return dict(zip(self._buffer_indices, self._buffers.unpack(packed), strict=True))

    def backward(self, incoming: Sequence[Tensor]) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
        """The gradients of the inputs and those of the state, numbered as in `Run.backward`."""
        results, count = self._backward(incoming), len(self._inputs_reached)
        return (
            dict(zip(self._inputs_reached, results[:count], strict=True)),
            dict(zip(self._state_reached, self._gradients.unpack(results[count:]), strict=True)),
        )
