"""Runs a function of tensors as CUDA graphs: one for each shape, bounded in number and in memory."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..conv.autotune.backend import for_graphs, forced_choice
from ..runtime import dispatch
from .private_pool import EXCLUSIVE, Pool, can_capture

Recording = TypeVar("Recording")

MOST_GRAPHS = 32  # multi-scale training at 640 px has 21 sizes
_MOST_WARM = 1024
_MOST_MISSES = 3000  # then the shapes in use have moved on, and capturing anew costs little beside them


class Uncapturable(Exception):
    """Work that is better run eagerly. The message says why."""


def is_graphable(tensor: Any) -> bool:
    return (
        not dispatch.is_traced(tensor)
        and can_capture(tensor.device)
        and tensor.numel() > 0
        and not torch._C._len_torch_dispatch_stack()  # a mode, such as a FLOP counter, would see no operator
    )


class Signature(NamedTuple):
    """What tells one graph from another."""

    size: int
    device: torch.device
    details: Hashable


def signature_of(inputs: Sequence[Tensor], key: Hashable = None) -> Signature:
    device, backends = inputs[0].device, torch._C
    details = (
        key,
        *((tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in inputs),
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        torch.are_deterministic_algorithms_enabled(),
        backends._get_cudnn_enabled(),
        backends._get_cudnn_benchmark(),
        backends._get_cudnn_deterministic(),
        backends._get_fp32_precision_getter("cuda", "conv"),
        backends._get_fp32_precision_getter("cuda", "matmul"),
        dispatch._override.backend,
        forced_choice(),
    )
    return Signature(inputs[0].numel(), device, details)


class Recordings(Generic[Recording]):
    """What has been captured, by signature, all in one pool.

    The pool is begun anew for an input larger than its first. Smaller work fits in the blocks of larger work,
    but not the reverse, so it stays the size of its largest graph.
    """

    def __init__(self) -> None:
        self._warm: set[Signature] = set()
        self._largest_seen = 0
        self.obstacle: str | None = None
        """Why nothing more is captured."""
        self._empty()

    def _empty(self) -> None:
        self._recordings: dict[Signature, Recording] = {}
        self._pool: Pool | None = None  # torch refuses a pool once all its graphs are gone
        self._pool_size = self._misses = 0

    def __len__(self) -> int:
        return len(self._recordings)

    def give_up(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason
        self._empty()

    def find(self, signature: Signature) -> Recording | None:
        recording = self._recordings.get(signature)
        if recording is None:
            self._misses += len(self) >= MOST_GRAPHS
            # The eager call that follows may need the graphs' memory.
            if signature.size > self._largest_seen or self._misses > _MOST_MISSES:
                self._largest_seen = max(self._largest_seen, signature.size)
                self._empty()
        return recording

    def warming(self) -> contextlib.AbstractContextManager[None]:
        """The context of an eager call, in which kernels are tuned as a capture will want them."""
        return contextlib.nullcontext() if self.obstacle or len(self) >= MOST_GRAPHS else for_graphs()

    def note_warm(self, signature: Signature) -> None:
        """The work has run eagerly, so its kernels are compiled, checked and tuned."""
        if len(self._warm) >= _MOST_WARM:
            self._warm.clear()
        self._warm.add(signature)

    def is_due(self, signature: Signature) -> bool:
        return signature in self._warm and len(self) < MOST_GRAPHS and not self.obstacle

    def add(self, signature: Signature, record: Callable[[Pool], Recording]) -> Recording | None:
        """Keep what `record` captures. If memory is short, every later call is eager."""
        if self._pool is None or signature.size > self._pool_size or signature.device != self._pool.device:
            self._empty()
            self._pool, self._pool_size = Pool(signature.device), signature.size
        try:
            # What is made in inference mode, as torch's random state for graphs, is read-only outside it.
            with torch.inference_mode(False), for_graphs():
                recording = record(self._pool)
        except torch.OutOfMemoryError:
            recording = None
        except Uncapturable as error:
            self.give_up(str(error))
            return None
        except BaseException as error:
            self._empty()
            if not isinstance(error, RuntimeError):
                raise
            self.give_up("a capture failed")
            raise RuntimeError(
                "the model could not be captured in a CUDA graph. The usual cause is a layer that reads a "
                "tensor's values on the host, or makes a tensor from Python's. YOLO_KERNELS_GRAPHS=0 turns "
                f"graphs off. The capture failed with: {error}"
            ) from error
        if recording is None or not self._pool.leaves_room():
            self.give_up("the graphs would hold more memory than they leave free")
            return None
        self._recordings[signature] = recording
        return recording


class Replay:
    """One graph of `function(*inputs)`, which returns tensors in any nesting of tuples and lists."""

    def __init__(self, pool: Pool, function: Callable[..., Any], inputs: Sequence[Tensor]) -> None:
        self.pool, self._inputs = pool, pool.fixed("input", inputs)

        def run() -> tuple[list[Tensor], pytree.TreeSpec]:
            results, nesting = pytree.tree_flatten(function(*self._inputs))
            # A graph that kept its own results would keep their memory from all the others.
            outputs = pool.fixed("output", results)
            for output, result in zip(outputs, results, strict=True):
                output.copy_(result.detach())
            return outputs, nesting

        self._graph, (self._outputs, self.nesting) = pool.capture(run)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The results, flattened, in memory that no later replay writes."""
        self.pool.take_turn()
        for fixed, tensor in zip(self._inputs, inputs, strict=True):
            fixed.copy_(tensor)
        self._graph.replay()
        return [output.clone() for output in self._outputs]


class Graphs:
    """Calls functions that need no gradients, as graphs where it can. Threads and streams may share one.

    A copy starts empty.
    """

    def __init__(self) -> None:
        self.recordings: Recordings[Replay] = Recordings()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Graphs, ()

    @torch.no_grad()
    def __call__(self, function: Callable[..., Any], *inputs: Tensor, key: Hashable = None) -> Any:
        """`function(*inputs)`. `key` must tell apart all else that decides what it does.

        The function must leave its inputs alone, never wait for the device, and keep alive any other tensor
        that it reads. The first two calls of a kind are eager, and the second also captures.
        """
        if not is_graphable(inputs[0]):
            return function(*inputs)
        signature, recordings = signature_of(inputs, key), self.recordings
        with self._lock:
            if replay := recordings.find(signature):
                return pytree.tree_unflatten(replay(inputs), replay.nesting)
            with EXCLUSIVE, recordings.warming():  # a first use synchronises
                results = function(*inputs)  # again before a capture, as cuDNN keeps its plans by thread
                if recordings.is_due(signature):
                    recordings.add(signature, lambda pool: Replay(pool, torch.no_grad()(function), inputs))
            recordings.note_warm(signature)
            return results
