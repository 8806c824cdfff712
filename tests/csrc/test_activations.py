"""The CPU's activations over their whole range, against float64."""

import pytest
import torch

from yolo_kernels.kernels.arguments import Normalization
from yolo_kernels.reference.batch_norm_act import ACTIVATIONS, activate

EPSILON = torch.finfo(torch.float32).eps


def value_and_slope(kernels, act, z):
    norm = Normalization(None, None, None, None, 0.0, ACTIVATIONS.index(act), 0.1)
    x = z.view(1, 1, 1, -1)
    value, slope = torch.empty_like(x), torch.empty_like(x)
    kernels.batch_norm_forward(x, None, value, False, norm, None)
    kernels.batch_norm_backward(x, torch.ones_like(x), slope, False, norm, False, None, None, 0)
    return value.flatten(), slope.flatten()


@pytest.mark.parametrize("act", ["mish", "relu6", "gelu", "gelu_tanh"])
def test_values_and_slopes_are_within_a_few_roundings(kernels, act):
    far = torch.logspace(-30, 38, 500)
    z = torch.cat([torch.linspace(-25, 25, 20001), far, -far, torch.tensor([0.0, 6.0])])
    exact = z.double().requires_grad_()
    expected = activate(exact, act, 0.1)
    expected.sum().backward()
    value, slope = value_and_slope(kernels, act, z)
    assert ((value - expected).abs() <= 4 * EPSILON * z.abs()).all()
    assert ((slope - exact.grad).abs() <= 4 * EPSILON).all()
    is_in_the_tail = (z < -2) & (z > -5)  # which is small, and must keep its own digits
    torch.testing.assert_close(value[is_in_the_tail].double(), expected[is_in_the_tail], rtol=3e-6, atol=0)


@pytest.mark.parametrize("act", ["mish", "gelu", "gelu_tanh"])
def test_what_is_not_finite_stays_so(kernels, act):
    for result in value_and_slope(kernels, act, torch.tensor([torch.nan, torch.inf, -torch.inf])):
        assert not result.isfinite().any()


def test_relu6_clamps_infinities_and_keeps_nan(kernels):
    value, slope = value_and_slope(kernels, "relu6", torch.tensor([torch.inf, -torch.inf, torch.nan]))
    assert value[:2].tolist() == [6, 0] and slope[:2].tolist() == [0, 0] and value[2].isnan()
