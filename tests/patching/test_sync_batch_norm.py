"""Two gloo ranks with SyncBatchNorm against one process with BatchNorm on the whole batch."""

import contextlib
import copy
import os

import torch
import torch.distributed as dist
from torch import nn

import yolo_kernels as yk
from tests.support.backends import HAS_GPU, running_on
from yolo_kernels.kernels.compiler.release import is_checked


def compare(rank, split, context):
    torch.manual_seed(0)
    whole = yk.models.Bottleneck(8, 8)
    x, incoming = torch.randn(2, 5, 8, 3, 4) + 3
    block = yk.patch(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole)))
    own = slice(0, split) if rank == 0 else slice(split, None)
    part = x[own].clone().requires_grad_()

    with context:
        out = block(part)
    out.backward(incoming[own])
    expected = whole(x.requires_grad_())
    expected.backward(incoming)
    for parameter in block.parameters():
        dist.all_reduce(parameter.grad)

    torch.testing.assert_close(
        (out, part.grad, block.state_dict(), [parameter.grad for parameter in block.parameters()]),
        (
            expected[own],
            x.grad[own],
            whole.state_dict(),
            [parameter.grad for parameter in whole.parameters()],
        ),
        rtol=1e-4,
        atol=1e-4,
    )
    if rank == 0:  # evaluation must not wait for the other rank
        torch.testing.assert_close(block.eval()(x), whole.eval()(x), rtol=1e-4, atol=1e-4)


def run_rank(rank, rendezvous):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", rendezvous, world_size=2, rank=rank)
    for split in (2, 5):  # uneven shares, and an empty one
        compare(rank, split, yk.ops.reference_only())
        for backend in ["baseline"] if HAS_GPU or not is_checked() else ["baseline", "interpreted"]:
            is_idle = rank == 1 and split == 5
            compare(rank, split, contextlib.nullcontext() if is_idle else running_on(backend))
    dist.destroy_process_group()


def test_two_ranks_equal_one_process(tmp_path):
    torch.multiprocessing.spawn(run_rank, ((tmp_path / "rendezvous").as_uri(),), nprocs=2)
