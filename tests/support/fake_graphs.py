"""A stand-in for `torch.cuda`'s graphs, on CPU tensors.

A capture lists the operators and native kernels that are called, with the addresses that they are given, and
a replay calls just those on those addresses. As on a GPU:

- a capture leaves every tensor and the random state as they were, and what it allocates holds rubbish;
- it fails on whatever makes the host wait, or copies from the host;
- its tensors come from a pool, which hands a freed block to the next taker, in this capture or a later one;
- a graph keeps no tensor alive. Here, replaying one whose outside tensors were freed is an error.
"""

import contextlib
import inspect
import threading
import types
import weakref
from unittest import mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tests.support.backends import GPU
from yolo_kernels.cuda_graphs import private_pool as capture
from yolo_kernels.kernels import devices, loading
from yolo_kernels.patching import layout

GRAPH_BACKENDS = ["fake", GPU]

aten = torch.ops.aten
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_RUBBISH = 255  # NaN in every floating-point type


class _Thread(threading.local):
    recorder = None


_thread = _Thread()


def _tensors_in(values):
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _storage_at(address, size):
    return torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), size)


def _over(storage, like):
    return torch.empty(0, dtype=like.dtype).set_(storage, like.storage_offset(), like.shape, like.stride())


def _address_of(tensor):
    """The same elements, without owning them."""
    storage = tensor.untyped_storage()
    return _over(_storage_at(storage.data_ptr(), storage.nbytes()), tensor)


def _refuse(what):
    raise RuntimeError(f"{what}: operation not permitted when stream is capturing")


class _Memory:
    """A pool. Like torch's, it gives a request the smallest free block that is large enough."""

    def __init__(self):
        self.blocks, self.free, self.graphs, self.was_used = {}, [], weakref.WeakSet(), False

    def move_in(self, tensor):
        size = tensor.untyped_storage().nbytes()
        block = min((block for block in self.free if block.nbytes() >= size), key=len, default=None)
        if block is None:
            block = torch.UntypedStorage(size)
            self.blocks[block.data_ptr()] = block
        else:
            self.free.remove(block)
        storage = _storage_at(block.data_ptr(), size).copy_(tensor.untyped_storage())
        weakref.finalize(storage, self.free.append, block)
        return _over(storage, tensor)


class _Recorder(TorchDispatchMode):
    def __init__(self, graph):
        super().__init__()
        self.graph, self.originals = graph, {}

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_by_position = function is aten.index.Tensor and all(
            index.dtype == torch.int64 for index in _tensors_in(args[1])
        )
        if function is aten.lift_fresh.default or (_WAITING & set(function.tags) and not is_by_position):
            _refuse(function)
        if function.namespace == "c10d":
            _refuse(function)
        if function.is_view or torch.Tag.inplace_view in function.tags:
            return function(*args, **kwargs)
        return self.record(function, args, kwargs)

    def record(self, function, args, kwargs, is_kernel=False):
        """An operator has to run, for its results' shapes, and is undone later. A kernel need not."""
        memory, given = self.graph.memory, _tensors_in((args, kwargs))
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in given}
        for address, storage in storages.items():
            if address and address not in memory.blocks and address not in self.originals:
                self.originals[address] = storage, storage.clone()
                self.graph.outside.append(StorageWeakRef(storage))
        leaves, nesting = pytree.tree_flatten(None if is_kernel else function(*args, **kwargs))
        written = {}
        for position, leaf in enumerate(leaves):
            is_new = isinstance(leaf, torch.Tensor) and leaf.untyped_storage().data_ptr() not in storages
            if is_new and leaf.is_cpu and leaf.numel():
                if "empty" in function.__name__:
                    leaf.untyped_storage().fill_(
                        0
                    )  # harmless as an index, should a kernel be meant to fill it
                leaves[position] = memory.move_in(leaf)
                written[position] = _address_of(leaves[position])
        if not any(tensor.is_meta for tensor in _tensors_in(leaves)) and "empty" not in function.__name__:
            arguments = pytree.tree_map_only(torch.Tensor, _address_of, (args, kwargs))
            self.graph.steps.append((function, *arguments, written))
        return pytree.tree_unflatten(leaves, nesting)

    def undo(self):
        for storage, original in self.originals.values():
            storage.copy_(original)
        for block in self.graph.memory.blocks.values():
            block.fill_(_RUBBISH)


def _recorded(kernel):
    def call(*args):
        recorder = _thread.recorder
        if recorder is None:
            return kernel(*args)
        with _disable_current_modes():
            return recorder.record(kernel, args, {}, is_kernel=True)

    return call


class _Graph:
    def __init__(self):
        self.steps, self.outside, self.memory = [], [], None

    def replay(self):
        assert not any(storage.expired() for storage in self.outside), "the graph reads freed memory"
        with torch.no_grad(), torch.autocast("cpu", enabled=False), _disable_current_modes():
            for function, args, kwargs, written in self.steps:
                leaves = pytree.tree_leaves(function(*args, **kwargs))
                for position, place in written.items():
                    place.untyped_storage().copy_(leaves[position].untyped_storage())


class FakeCuda:
    """What `kernels/capture.py` uses of `torch.cuda`."""

    CUDAGraph = _Graph

    def __init__(self):
        self.capacity, self.pools = 1 << 40, weakref.WeakSet()

    def graph_pool_handle(self):
        self.pools.add(memory := _Memory())
        return memory

    @contextlib.contextmanager
    def graph(self, *args, **kwargs):
        arguments = inspect.signature(torch.cuda.graph).bind(*args, **kwargs).arguments
        graph, memory = arguments["cuda_graph"], arguments["pool"]
        assert memory.graphs or not memory.was_used, "torch refuses a pool whose graphs are all gone"
        assert not torch.is_inference_mode_enabled(), "torch's random state would become an inference tensor"
        graph.memory, memory.was_used = memory, True
        memory.graphs.add(graph)
        _thread.recorder = recorder = _Recorder(graph)
        reads = {name: lambda *_, name=name, **__: _refuse(name) for name in ("tolist", "numpy", "cpu")}
        try:
            with torch.random.fork_rng([]), mock.patch.multiple(torch.Tensor, **reads), recorder:
                yield
        finally:
            _thread.recorder = None
            recorder.undo()

    def memory_reserved(self, _=None):
        return sum(block.nbytes() for memory in self.pools for block in memory.blocks.values())

    def mem_get_info(self, _):
        return self.capacity - self.memory_reserved(), self.capacity

    def device(self, _):
        return contextlib.nullcontext()

    stream = device

    def current_stream(self, _):
        return None

    Stream = current_stream

    def empty_cache(self):
        pass


@contextlib.contextmanager
def _faked():
    kernels = loading.cpu().kernels
    launches = {  # the others only work out sizes
        name: _recorded(value)
        for name, value in vars(kernels).items()
        if inspect.isbuiltin(value) and ") -> None" in value.__doc__
    }
    constants = types.SimpleNamespace(__wrapped__=devices._constant_on_gpu)  # kept for good, as a GPU's are
    with (
        mock.patch.multiple(capture, cuda=FakeCuda(), DEVICE_TYPE="cpu"),
        mock.patch.multiple(kernels, **launches),
        mock.patch.object(kernels, "head_loss_scratch_bytes", lambda *_: 2**22),  # a GPU's goes by shapes
        mock.patch.object(devices, "_constant_on_gpu", constants),
        mock.patch.object(layout, "_PIXELS_PER_ROOT_WEIGHT", 0),  # on a GPU, any size runs as a plan
    ):
        yield


@contextlib.contextmanager
def graphs_on(backend):
    """Gives the `device`, the `cuda` module in use, and counts of the `captures` and `replays` so far."""
    with contextlib.ExitStack() as stack:
        if backend == "fake":
            stack.enter_context(_faked())
        device = torch.device("cpu") if backend == "fake" else torch.device("cuda", 0)
        seen = types.SimpleNamespace(device=device, cuda=capture.cuda, captures=0, replays=0)

        class Counted(capture.cuda.CUDAGraph):
            def __init__(self):
                super().__init__()
                seen.captures += 1

            def replay(self):
                seen.replays += 1
                super().replay()

        stack.enter_context(mock.patch.object(capture.cuda, "CUDAGraph", Counted))
        # In full precision and with fixed algorithms, a GPU repeats itself closely enough to compare.
        stack.enter_context(torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False))
        yield seen


@pytest.fixture(params=GRAPH_BACKENDS)
def graphs(request):
    with graphs_on(request.param) as seen:
        yield seen


@pytest.fixture
def fake_graphs():
    with graphs_on("fake") as seen:
        yield seen
