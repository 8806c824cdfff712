"""A result's memory is used again only when nothing can reach it."""

import pytest
import torch

from yolo_kernels.conv.output_pool import OutputPool


@pytest.mark.parametrize(
    "hold",
    [lambda x: x, lambda x: x[1:], torch.Tensor.numpy, torch.Tensor.untyped_storage, torch.Tensor.__dlpack__],
)
def test_memory_is_reused_only_once_it_is_let_go(hold):
    pool = OutputPool()
    address = (first := pool.take((4, 8))).data_ptr()
    held = hold(first)
    del first
    assert pool.take((4, 8)).data_ptr() != address
    del held
    assert address in [x.data_ptr() for x in (pool.take((4, 8)), pool.take((4, 8)))]


def test_a_result_is_an_ordinary_tensor():
    pool = OutputPool()
    assert pool.take((4, 8)).resize_(100).fill_(1).sum() == 100
    assert pool.take((4, 8)).untyped_storage().nbytes() == 128
    pool.take((4, 8)).share_memory_()  # another process may still read it
    assert not pool.take((4, 8)).is_shared()
