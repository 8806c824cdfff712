"""The cache of packed weights must never outlive a weight, or miss a change of one."""

import weakref

import pytest
import torch

from tests.plan.networks import Network
from tests.support.backends import cpu_calls, threads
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
        assert (calls.count("pack_weight"), calls.count("convolve")) == (1, 5)
        change(net.state["0.kernel"])
        torch.testing.assert_close(net.fused(inputs), net.plain(inputs))


def test_it_is_freed_with_the_weight():
    weight = torch.rand(8, 8, 1, 1)
    values = [weakref.ref(cached_values(loading.cpu().kernels, weight, [8], 0)) for _ in range(3)]
    assert values[0]() is values[1]() is values[2]() is not None
    del weight
    assert values[1]() is None


@pytest.mark.parametrize("name", loading.INSTRUCTION_SETS)
def test_the_hash_sees_any_bit_and_any_order_whatever_the_threads(name):
    kernels = loading.cpu(name).kernels or pytest.skip(f"this processor has no {name}")
    tensors = [torch.zeros(3, dtype=torch.bfloat16), torch.zeros(513), torch.zeros(150_001)]
    digest = kernels.bind_hash(tensors)
    with threads(1):
        seen = [tuple(digest())]
    with threads(3):
        assert tuple(digest()) == seen[0]
    for tensor in tensors:
        data = tensor.view(torch.uint8).numpy()
        # One flipped bit at several places is also the same contents in several orders.
        for place in {*range(0, len(data), 1024), *range(len(data))[:8], *range(len(data))[-8:]}:
            for bit in (1, 128):
                data[place] ^= bit
                seen.append(tuple(digest()))
                data[place] ^= bit
    assert len({first for first, _ in seen}) == len({second for _, second in seen}) == len(seen)
