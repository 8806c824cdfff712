"""A stand-in for CUDA graphs on CPU tensors, which unlike the stub GPU computes values.

A capture lists the operators and native kernels that are called, with the addresses that they are given, and
a replay calls just those on those addresses. As on a GPU, a capture leaves every tensor as it was, what it
allocates holds rubbish, and a block that it frees goes to the next taker, in this capture or a later one.
CUDA's rules on streams and waiting, and torch's allocator, are left to the stub GPU.
"""

import contextlib
import inspect
import threading
import types
import weakref
from unittest import mock

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tests.support.backends import GPU, without_plan_replays
from yolo_kernels.capture import stages
from yolo_kernels.cuda_graphs import cache, pool
from yolo_kernels.cuda_graphs.tensors import borrowed
from yolo_kernels.kernels import allocation, devices, loading
from yolo_kernels.kernels.recording import recordable
from yolo_kernels.ops import use_convolutions
from yolo_kernels.runtime.dispatch import TransparentMode
from yolo_kernels.runtime.torch_compat import storage_at

GRAPH_BACKENDS = ["fake", GPU]

_RUBBISH = 255  # NaN in every floating-point type


class _Thread(threading.local):
    recorder = None


_thread = _Thread()


def _tensors_in(values):
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class _Recorder(TorchDispatchMode, TransparentMode):
    """It is the graph too."""

    def __init__(self, pool):
        super().__init__()
        self.pool, self.steps, self.originals = pool, [], {}

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        if function.is_view or torch.Tag.inplace_view in function.tags:
            return function(*args, **(kwargs or {}))
        return self.record(function, args, kwargs or {})

    def record(self, function, args, kwargs, is_kernel=False):
        """An operator has to run, for its results' shapes, and is undone later. A kernel need not."""
        storages = {x.untyped_storage().data_ptr(): x.untyped_storage() for x in _tensors_in((args, kwargs))}
        for address, storage in storages.items():
            if address and address not in self.pool.blocks and address not in self.originals:
                self.originals[address] = storage, storage.clone()
        leaves, nesting = pytree.tree_flatten(None if is_kernel else function(*args, **kwargs))
        is_empty, written = "empty" in function.__name__, {}
        for position, leaf in enumerate(leaves):
            is_new = isinstance(leaf, torch.Tensor) and leaf.untyped_storage().data_ptr() not in storages
            if is_new and leaf.is_cpu and leaf.numel():
                if is_empty:
                    leaf.untyped_storage().fill_(0)  # harmless as an index, if a kernel is meant to fill it
                leaves[position] = self.pool.move_in(leaf)
                written[position] = borrowed(leaves[position])
        if not is_empty and not any(tensor.is_meta for tensor in _tensors_in(leaves)):
            self.steps.append(
                (function, *pytree.tree_map_only(torch.Tensor, borrowed, (args, kwargs)), written)
            )
        return pytree.tree_unflatten(leaves, nesting)

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False), _disable_current_modes():
            for function, args, kwargs, written in self.steps:
                leaves = pytree.tree_leaves(function(*args, **kwargs))
                for position, place in written.items():
                    place.untyped_storage().copy_(leaves[position].untyped_storage())


class FakePool(pool.Pool):
    is_usable = True

    def __init__(self, device):
        super().__init__(device)
        self.blocks, self.free, self.is_lost = {}, [], False

    def random_state(self):
        return torch.get_rng_state().numpy().tobytes()

    def move_in(self, tensor):
        """Like torch's allocator, it gives a request the smallest free block that is large enough."""
        size = tensor.untyped_storage().nbytes()
        block = min((block for block in self.free if block.nbytes() >= size), key=len, default=None)
        if block is None:
            block = torch.UntypedStorage(size)
            self.blocks[block.data_ptr()] = block
        else:
            self.free.remove(block)
        storage = storage_at(block.data_ptr(), self.device, size).copy_(tensor.untyped_storage())
        weakref.finalize(storage, self.free.append, block)
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def spoil(self):
        for block in self.blocks.values():
            block.fill_(_RUBBISH)

    def replaying(self):
        if self.is_lost:
            self.clear()
            raise pool.MemoryLost
        return contextlib.nullcontext()

    def capturing(self):
        if self.is_lost:
            self.clear()
        self.is_lost = False
        return contextlib.nullcontext()

    def capture(self, function):
        _thread.recorder = recorder = _Recorder(self)
        try:
            with recorder:
                return recorder, function()
        finally:
            _thread.recorder = None
            while recorder.originals:
                storage, original = recorder.originals.popitem()[1]
                storage.copy_(original)
            self.spoil()


def _recorded(kernel):
    def call(*args, **kwargs):
        if (recorder := _thread.recorder) is None:
            return kernel(*args, **kwargs)
        with _disable_current_modes():
            return recorder.record(kernel, args, kwargs, is_kernel=True)

    return call


def _allocate(shape, strides, dtype, device):
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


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
        mock.patch.object(pool, "DEVICE_TYPE", "cpu"),
        mock.patch.object(allocation, "allocate", _allocate),  # which the recorder sees
        without_plan_replays(),  # they allocate out of its sight
        mock.patch.object(stages, "_LEAST_VALUES_PER_WEIGHT", 0),  # on a GPU, any size runs as a plan
        mock.patch.multiple(kernels, **launches),
        mock.patch.dict(vars(recordable(kernels)), {"_kernels": kernels}, clear=True),  # it caches them
        mock.patch.object(kernels, "head_loss_scratch_bytes", lambda *_: 2**22),  # a GPU's goes by shapes
        mock.patch.object(devices, "_constant_on_gpu", constants),
    ):
        yield


@contextlib.contextmanager
def graphs_on(backend):
    """Gives the `device`, counts of the `captures` and `replays` so far, and a way to `empty_cache()`.

    A training step has two graphs, and each graph's first replay is the one that is checked.
    """
    pools = weakref.WeakSet()

    def take_memory():
        for fake in pools:
            fake.is_lost = True
            fake.spoil()

    class Counted(FakePool if backend == "fake" else pool.Pool):
        def capture(self, function):
            pools.add(self)
            seen.captures += 1
            graph, result = super().capture(function)

            def replay():
                seen.replays += 1
                graph.replay()

            return types.SimpleNamespace(replay=replay), result

    seen = types.SimpleNamespace(captures=0, replays=0)
    seen.device = torch.device("cpu") if backend == "fake" else torch.device("cuda", 0)
    seen.empty_cache = take_memory if backend == "fake" else torch.cuda.empty_cache
    with (
        # On a GPU, tuning convolutions would put the captures off by a few calls.
        _faked() if backend == "fake" else use_convolutions("cudnn"),
        mock.patch.object(cache, "Pool", Counted),
        # In full precision and with fixed algorithms, a GPU repeats itself closely enough to compare.
        torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
    ):
        yield seen


@pytest.fixture(params=GRAPH_BACKENDS)
def graphs(request):
    with graphs_on(request.param) as seen:
        yield seen


@pytest.fixture
def fake_graphs():
    with graphs_on("fake") as seen:
        yield seen
