"""Two gloo ranks, whose graphed steps must equal their eager ones. With a GPU, they share it."""

import functools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.support.fake_graphs import GRAPH_BACKENDS, graphs_on
from tests.support.twins import Twins, assert_agree, small_detector

OPTIONS = [{}, {"static_graph": True}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}]


def train(rank, device, options):
    torch.manual_seed(rank)
    model = small_detector(device)
    if "find_unused_parameters" in options:
        model.spare = nn.Parameter(torch.ones(3, device=device))
    devices = [device] if device.type == "cuda" else None
    twins = Twins(model, functools.partial(DistributedDataParallel, device_ids=devices, **options))
    assert twins.steps(3) == [False, True, True]
    assert all(twins.step(update=update) for update in (False, False, True))
    # Each rank captures when its own shapes and targets call for it.
    assert twins.step(rows=7 + 90 * rank) == (rank == 0)
    assert twins.step(side=48 - 16 * rank) == (rank == 1)
    assert twins.step()
    weights = nn.utils.parameters_to_vector(twins.graphed.model.parameters()).detach().cpu()
    dist.all_reduce(total := weights.clone())
    assert_agree(total, 2 * weights)


def run_rank(rank, rendezvous, backend):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rendezvous, world_size=2, rank=rank)
    with graphs_on(backend) as graphs:
        for options in OPTIONS:
            train(rank, graphs.device, options)
        model = nn.SyncBatchNorm.convert_sync_batchnorm(small_detector(graphs.device))
        twins = Twins(model)
        assert twins.steps(2) == [False, False]
        assert "SyncBatchNorm" in twins.graphed.forward.obstacle
    dist.destroy_process_group()


@pytest.mark.parametrize("backend", GRAPH_BACKENDS)
def test_two_ranks(tmp_path, backend):
    torch.multiprocessing.spawn(run_rank, ((tmp_path / "rendezvous").as_uri(), backend), nprocs=2)
