"""Functions without gradients as graphs."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import yolo_kernels as yk
from tests.support.tensors import assert_same_bits
from yolo_kernels.cuda_graphs import inference as module
from yolo_kernels.cuda_graphs.inference import Graphs


def work(x, scale=2):
    pooled = yk.ops.sppf_pool(x * scale)
    return pooled, [pooled.argmax(1)]


def maps(device, *sides):
    return [torch.randn(2, 8, side, side, device=device) for side in sides]


def test_results_are_right_and_outlive_later_replays(graphs):
    run, inputs = Graphs(), maps(graphs.device, *[9, 6] * 4)
    inputs[-1] = inputs[-1].contiguous(memory_format=torch.channels_last)
    assert_same_bits([run(work, x) for x in inputs], [work(x) for x in inputs])
    assert (graphs.captures, graphs.replays) == (2, 3)
    assert not copy.deepcopy(run).recordings


def test_keys_and_inference_mode(graphs):
    run = Graphs()
    for x in maps(graphs.device, *[5] * 4):
        for scale in (2, 3):
            with torch.inference_mode(graphs.replays < 2):
                assert_same_bits(run(lambda x, scale=scale: work(x, scale), x, key=scale), work(x, scale))
    assert (graphs.captures, graphs.replays) == (2, 4)


def test_autocast_does_not_lend_a_graph_its_cached_weights(graphs):
    run, conv, (x,) = Graphs(), torch.nn.Conv2d(8, 8, 1).to(graphs.device), maps(graphs.device, 5)
    for _ in range(2):
        with torch.autocast(graphs.device.type, torch.bfloat16):
            assert_same_bits([run(conv, x) for _ in range(3)], [conv(x)] * 3)
        conv.weight.data.mul_(2)
    assert graphs.replays == 4


def test_deterministic_mode_adds_no_fills_to_a_graph(graphs):
    run, is_filling = Graphs(), []
    for x in maps(graphs.device, 5, 5, 6):
        run(lambda x: is_filling.append(torch.utils.deterministic.fill_uninitialized_memory) or x * 2, x)
    assert is_filling == [True, True, False, True]


def test_the_pool_starts_anew_for_a_larger_graph(graphs):
    run = Graphs()
    counts = [run(work, x) and len(run.recordings) for x in maps(graphs.device, 9, 6, 6, 7, 7, 9, 6, 7)]
    assert counts == [0, 0, 1, 1, 1, 1, 2, 3]


def test_threads_on_their_own_streams(graphs):
    run, inputs = Graphs(), maps(graphs.device, *[8, 7, 6] * 12)
    expected = [work(x) for x in inputs]
    streams = torch.get_device_module(graphs.device)
    streams.synchronize()

    def call(x):
        with streams.stream(streams.Stream()):
            return run(work, x)

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(call, inputs))
    streams.synchronize()
    assert_same_bits(results, expected)
    assert graphs.replays >= 20


def test_the_number_of_graphs_is_bounded_and_follows_the_shapes_in_use(graphs, monkeypatch):
    monkeypatch.setattr(module, "MOST_GRAPHS", 2)
    monkeypatch.setattr(module, "_MOST_MISSES", 6)
    run = Graphs()
    for x in maps(graphs.device, *[9, 8, 7] * 4):
        assert_same_bits(run(work, x), work(x))
    assert (graphs.captures, graphs.replays) == (2, 4)
    for x in maps(graphs.device, *[7] * 5):
        assert_same_bits(run(work, x), work(x))
    assert (len(run.recordings), graphs.replays) == (1, 5)


def test_graphs_that_would_crowd_the_device_are_given_up(fake_graphs):
    run, (x,) = Graphs(), maps("cpu", 16)
    fake_graphs.cuda.capacity = 8 * x.nbytes
    for _ in range(4):
        assert_same_bits(run(work, x), work(x))
    assert (fake_graphs.captures, fake_graphs.replays, fake_graphs.cuda.memory_reserved()) == (1, 0, 0)


def test_a_failed_capture_is_explained_and_graphs_can_be_turned_off(fake_graphs, monkeypatch):
    run, x = Graphs(), torch.ones(3)
    run(torch.nonzero, x)
    with pytest.raises(RuntimeError, match=r"could not be captured.*YOLO_KERNELS_GRAPHS=0.*nonzero"):
        run(torch.nonzero, x)
    monkeypatch.setenv("YOLO_KERNELS_GRAPHS", "0")
    run = Graphs()
    assert [len(run(torch.nonzero, x)) for _ in range(3)] == [3] * 3
