"""The cache of packed weights must never outlive a weight, or miss a change of one."""

import weakref

import pytest
import torch

from tests.plan.networks import Network
from tests.support.backends import cpu_calls
from yolo_kernels.conv.packed_weights import cached_values
from yolo_kernels.kernels import loading


def through_numpy(weight):
    weight.detach().numpy()[-1, -1, -1, -1] += 1


def swap_two_filters(weight):
    weight.data[:2] = weight.data[:2].flip(0)


def transpose(weight):
    weight.data = weight.data.transpose(2, 3)


@pytest.mark.parametrize("change", [through_numpy, swap_two_filters, transpose])
@torch.no_grad()
def test_a_weight_is_packed_again_only_when_it_has_changed(change):
    net = Network()
    inputs = net.finish(net.conv(net.input(8), 8, 3, norm="eval")).inputs()
    with cpu_calls() as calls:
        for _ in range(5):
            net.fused(inputs)
        assert (calls.count("pack_weight"), calls.count("convolve")) == (2, 5)
        change(net.state["0.kernel"])
        torch.testing.assert_close(net.fused(inputs), net.plain(inputs))


def test_it_is_freed_with_the_weight():
    weight = torch.rand(8, 8, 1, 1)
    values = [weakref.ref(cached_values(loading.cpu().kernels, weight, [8], 0)) for _ in range(3)]
    assert values[0]() is None and values[1]() is values[2]() is not None
    del weight
    assert values[1]() is None
