"""The stand-in for CUDA graphs must show the faults that a GPU would."""

import pytest
import torch

import yolo_kernels as yk
from tests.support.fake_graphs import FakePool


@pytest.fixture
def pool(fake_graphs):
    return FakePool(fake_graphs.device)


def test_a_capture_does_nothing_and_a_replay_runs_no_python(pool):
    x, mean, variance, calls = torch.randn(2, 4, 3, 3), torch.zeros(4), torch.ones(4), []

    def work():
        calls.append(None)
        return yk.ops.batch_norm_act(x, mean, variance, training=True) * len(calls)

    graph, result = pool.capture(work)
    assert result.isnan().all() and not mean.any()
    x.add_(torch.randn_like(x))
    graph.replay()
    assert len(calls) == 1 and mean.all()
    calls.clear()
    assert torch.equal(result, work())


def test_graphs_of_one_pool_overwrite_each_other(pool):
    x = torch.ones(8)
    first, _ = pool.capture(lambda: (x * 2).sum())
    second, result = pool.capture(lambda: x * 3)
    second.replay()
    assert (result == 3).all()
    first.replay()
    assert (result == 2).all()
