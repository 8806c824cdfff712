"""The stand-in for CUDA graphs must show the faults that a GPU would."""

import pytest
import torch

import yolo_kernels as yk
from yolo_kernels.cuda_graphs.pool import Pool


@pytest.fixture
def pool(fake_graphs):
    return Pool(fake_graphs.device)


def test_a_capture_does_nothing_and_a_replay_runs_no_python(pool):
    x, mean, variance, calls = torch.randn(2, 4, 3, 3), torch.zeros(4), torch.ones(4), []

    def work(mean=mean, variance=variance):
        calls.append(None)
        return yk.ops.batch_norm_act(x, mean, variance, training=True) * len(calls) + torch.rand(1)

    state = torch.get_rng_state()
    graph, result = pool.capture(work)
    assert result.isnan().all() and not mean.any() and torch.equal(state, torch.get_rng_state())
    x.add_(torch.randn_like(x))
    torch.set_rng_state(state)
    graph.replay()
    assert len(calls) == 1 and mean.all()
    calls.clear()
    torch.set_rng_state(state)
    assert torch.equal(result, work())


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x[0]),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x + torch.tensor([1.0, 2.0]),
    ],
)
def test_the_host_may_not_wait(pool, work):
    x = torch.ones(2)
    with pytest.raises(RuntimeError, match="not permitted"):
        pool.capture(lambda: work(x))


def test_graphs_of_one_pool_overwrite_each_other(pool):
    x = torch.ones(8)
    first, _ = pool.capture(lambda: (x * 2).sum())
    second, result = pool.capture(lambda: x * 3)
    second.replay()
    assert (result == 3).all()
    first.replay()
    assert (result == 2).all()


def test_a_graph_keeps_nothing_alive(pool):
    graph, _ = pool.capture(torch.ones(8).sum)
    with pytest.raises(AssertionError, match="freed memory"):
        graph.replay()
