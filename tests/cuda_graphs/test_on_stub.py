"""Graphs under real CUDA torch: its allocator, generator, streams and autograd threads."""

import contextlib
import gc
import os
import threading
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import yolo_kernels as yk
from tests import stub_gpu
from tests.support.twins import batch, small_detector
from yolo_kernels.cuda_graphs import recording
from yolo_kernels.cuda_graphs.cache import GraphCache
from yolo_kernels.runtime import fallback

pytestmark = pytest.mark.stub_gpu

MEGABYTE = 1 << 20


class Network:
    """Ten layers, whose activations take 160 MB by default. Each capture calls `in_capture`."""

    def __init__(self, in_capture=lambda: None):
        self.cache, self.in_capture = GraphCache(), in_capture
        self.weights = [nn.Parameter(torch.empty(32, 32, 1, 1, device="cuda")) for _ in range(10)]

    def layers(self, inputs, weights):
        (x,) = inputs
        for weight in weights:
            x = F.silu(F.conv2d(x, weight))
        if torch.cuda.is_current_stream_capturing():
            self.in_capture()
        return [x]

    def forward(self, side=128, position=0):
        x = torch.empty(4, 32, side, side, device="cuda")
        return self.cache(self.layers, [x], self.weights, None, position)[0]

    def steps(self, *sides):
        """Whether each was replayed."""
        replayed = []
        for side in sides:
            self.forward(side).sum().backward()
            replayed.append(self.cache.obstacle is None)
        return replayed

    def warm(self):
        assert self.steps(128, 128) == [False, True]
        return self


@pytest.fixture(params=["fixed segments", "expandable segments"])
def allocator(request):
    reserved()
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{'expandable' in request.param}")
    yield
    reserved()
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")


def reserved():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() // MEGABYTE


def graphs_memory():
    """In megabytes."""
    return (
        sum(segment["total_size"] for segment in torch.cuda.memory_snapshot() if segment["stream"])
        // MEGABYTE
    )


@contextlib.contextmanager
def free_memory(megabytes):
    with mock.patch.dict(os.environ, STUB_GPU_MEMORY=str(reserved() + megabytes)):
        yield


def eager_peak(side):
    """In megabytes."""
    start, network = reserved(), Network()
    with mock.patch.dict(os.environ, YOLO_KERNELS_GRAPHS="0"):
        network.steps(side, side)
    return torch.cuda.memory_reserved() // MEGABYTE - start


def test_a_replayed_step_is_a_few_launches_and_never_waits():
    network = Network().warm()
    with stub_gpu.counting() as counts:
        assert network.steps(128) == [True]
    assert (counts.replays, counts.waits, counts.memory) == (2, 0, 0) and counts.launches < 10


def test_the_users_own_tensors_may_take_the_graphs_memory(allocator):
    with free_memory(400):
        network = Network().warm()
        assert torch.cuda.mem_get_info()[0] < 250 * MEGABYTE
        torch.empty(380 * MEGABYTE, dtype=torch.uint8, device="cuda")
        torch.cuda.empty_cache()
        assert network.steps(128, 128) == [False, True]


def test_memory_may_be_taken_between_the_forward_and_backward_passes(allocator):
    with free_memory(400):
        network = Network().warm()
        loss = network.forward().sum()
        torch.empty(300 * MEGABYTE, dtype=torch.uint8, device="cuda")
        with stub_gpu.counting() as counts:
            loss.backward()
    assert counts.replays == 0 and counts.kernels["cudnn wgrad"] == 10


def test_multi_scale_training_fits_wherever_it_fits_eagerly(allocator):
    with free_memory(eager_peak(192) + 22):  # the smallest large segment, for the check's extra tensors
        assert any(Network().steps(192, 128, 128, 176, 160, 128, 128, 192, 192, 176, 176, 192))


def test_many_shapes_share_the_memory_of_the_largest():
    peak, network = eager_peak(192), Network()
    sides = range(64, 193, 32)
    for side in sides:
        assert network.steps(side, side) == [False, True]
    for side in sides:
        network.steps(side, side)
    assert all(network.steps(*sides))
    assert peak / 2 < graphs_memory() < 1.2 * peak


def test_empty_cache_frees_the_graphs_memory_and_a_loop_that_calls_it_stops_capturing():
    start, network = reserved(), Network().warm()
    assert reserved() <= start + 4
    with stub_gpu.counting() as counts:
        for _ in range(40):
            network.steps(128, 128)
            torch.cuda.empty_cache()
    assert counts.captures < 25 and not counts.violations


def test_a_capture_spares_the_graphs_of_other_models_and_positions():
    first, second = Network().warm(), Network()
    for _ in range(2):
        (second.forward(position=0).sum() + second.forward(position=1).sum()).backward()
    with stub_gpu.counting() as counts:
        first.steps(128)
        (second.forward(position=0).sum() + second.forward(position=1).sum()).backward()
    assert (counts.captures, counts.replays) == (0, 6)


def test_memory_is_held_while_a_graph_is_launched(allocator):
    network, launch, sizes = Network().warm(), torch.cuda.CUDAGraph.replay, []

    def replay(graph):
        torch.cuda.empty_cache()  # as another thread might
        sizes.append(graphs_memory())
        launch(graph)

    before = graphs_memory()
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", replay):
        network.forward()
    assert sizes == [before] and before > 160


def test_a_failed_capture_leaves_the_process_sound(monkeypatch):
    monkeypatch.delenv("YOLO_KERNELS_STRICT")
    monkeypatch.setattr(fallback, "_reported", set())
    start, network = reserved(), Network(lambda: torch.empty(1, device="cuda").item())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert network.steps(128, 128, 128) == [False] * 3
    assert ["a capture failed" in str(warning.message) for warning in caught] == [True]
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    torch.rand(3, device="cuda"), torch.empty(3, pin_memory=True), torch.cuda.synchronize()
    assert reserved() <= start + 2
    Network().warm()


def test_other_threads_go_on_during_a_capture():
    """One draws random numbers on each of torch's streams, and then synchronises the device."""
    has_launched, errors = threading.Event(), []

    def other():
        try:
            with stub_gpu.counting() as counts:
                for _ in range(32):
                    with torch.cuda.stream(torch.cuda.Stream()):
                        torch.rand(3, device="cuda")
            assert (counts.launches, counts.captured) == (32, 0)
            has_launched.set()
            torch.cuda.synchronize()
        except BaseException as error:
            errors.append(error)
            has_launched.set()

    thread = threading.Thread(target=other)
    with mock.patch.object(recording, "_LONGEST_WAIT", 60):
        Network(lambda: (thread.start(), has_launched.wait(), thread.join(0.05))).warm()
    thread.join()
    assert not errors


def test_a_step_follows_the_current_stream():
    network = Network().warm()
    with torch.cuda.stream(torch.cuda.Stream()), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the gradients were accumulated on another stream
        assert network.steps(128) == [True]
    assert network.steps(128) == [True]


@pytest.mark.parametrize("precision", [None, torch.float16])
def test_a_compiled_function_is_not_compiled_inside_a_capture(precision):
    in_capture = []

    def backend(graph, _):
        in_capture.append(torch.cuda.is_current_stream_capturing())
        return graph

    function, cache = torch.compile(lambda inputs, _: [inputs[0].sin() + 1], backend=backend), GraphCache()
    with torch.no_grad(), torch.autocast("cuda", enabled=precision is not None):
        for _ in range(3):
            cache(function, [torch.empty(8, device="cuda")], [], function, 0)
    assert cache.obstacle is None and not any(in_capture)
    assert precision or len(in_capture) == 1


@pytest.mark.parametrize("options", [{}, {"static_graph": True}, {"gradient_as_bucket_view": True}])
def test_ddp_whose_accumulators_belong_to_another_stream(tmp_path, monkeypatch, options):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    try:
        model = small_detector("cuda")
        step = yk.graphed(nn.parallel.DistributedDataParallel(model, **options), yk.ComputeLoss(model))
        with yk.ops.use_convolutions("cudnn"):
            for _ in range(4):
                with stub_gpu.counting() as counts:
                    step(*batch("cuda"))[0].backward()
        assert (step.obstacle, counts.replays, counts.captures) == (None, 2, 0)
    finally:
        torch.distributed.destroy_process_group()
