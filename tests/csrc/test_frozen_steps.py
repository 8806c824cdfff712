"""The steps of a frozen network, on views of some channels of its maps."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.tensors import arrange, assert_rounded, assert_same_bits
from yolo_kernels.kernels.arguments import Normalization
from yolo_kernels.plan.native import ElementwiseStep, MapView, PoolStep
from yolo_kernels.reference.batch_norm_act import ACTIVATIONS


def view(position, x, start, stop):
    return MapView(position, 0, *x.shape[1:], start, stop)


@pytest.mark.parametrize("layout", ["planar", "channels_last"])
@pytest.mark.parametrize("scale", [1, 2])
@pytest.mark.parametrize(
    ("has_norm", "has_residual"), [(False, False), (True, False), (False, True), (True, True)]
)
def test_an_elementwise_step_then_a_copy(kernels, layout, scale, has_norm, has_residual):
    x = arrange(torch.randn(3, 24, 4, 5), layout)
    other, out = (arrange(torch.randn(3, 23, 4 * scale, 5 * scale), "channels_last") for _ in range(2))
    bias, expected = torch.randn(20), out.double()
    norm = Normalization(None, bias, None, None, 0.0, ACTIVATIONS.index("mish"), 0.0) if has_norm else None
    views = [view(0, x, 3, 23), view(1, other, 1, 21), view(-1, other, 3, 23), view(2, out, 2, 22)]
    steps = [
        ElementwiseStep(0, scale, norm, 1 if has_residual else -1, 2),
        ElementwiseStep(2, 1, None, -1, 3),
    ]
    kernels.bind_network(views, steps)([x, other, out], torch.empty(1, 2, other[0].numel()))

    y = F.interpolate(x[:, 3:23].double(), scale_factor=scale)
    expected[:, 2:22] = (F.mish(y + bias[:, None, None]) if has_norm else y) + has_residual * other[:, 1:21]
    assert_rounded(out, expected)


def test_a_large_pool_into_a_view_whose_pixels_are_not_aligned(kernels):
    """An output of 4 MiB is streamed past the cache, but only where every register of it is aligned."""
    x, out = (arrange(torch.randn(1, channels, 182, 182), "channels_last") for channels in (16, 35))
    rest = out[:, 32:].clone()
    run = kernels.bind_network([view(0, x, 0, 16), view(1, out, 0, 32)], [PoolStep(0, 1, (3,), False)])
    run([x, out], torch.empty(1, 1, 1))
    assert_same_bits(out, torch.cat([x, F.max_pool2d(x, 3, 1, 1), rest], 1))
