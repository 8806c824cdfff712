"""Single layers as compiled PTX, against float64: what a half-precision training step does not reach."""

from unittest import mock

import pytest
import torch

from tests.ptx import process
from tests.support import layers
from tests.support.layers import Arguments, Layer, Part
from tests.support.tensors import assert_rounded
from yolo_kernels.kernels import loading

card = pytest.importorskip("tests.ptx.card")

STRIDED = Layer([Part(16, adds=True)], [Part(32, adds=True)], 3, 2)
POINTWISE = Layer([Part(32, None, adds=True), Part(32, gap=8)], [Part(32), Part(32)])
SIZE = 2, 14, 18  # the last tile is ragged


def checked(layer, dtype):
    with card.launching() as launched:
        layers.check_all(loading.triton().kernels, Arguments(layer, SIZE, dtype, "cpu"))
    return "".join(kernel.ptx for kernel in launched)


@pytest.mark.parametrize(("capability", "layer"), [(90, STRIDED), (86, POINTWISE)], ids=["90", "86"])
def test_bfloat16(capability, layer):
    assert ".f32.bf16.bf16" in process.run(capability, checked, layer, torch.bfloat16)


def checked_in_tf32(layer):
    given = Arguments(layer, SIZE, torch.float32, "cpu")
    given.product_error = 2 * 2**-11  # both factors are rounded to 11 bits, which float64 does not copy
    with mock.patch.object(torch.Tensor, "is_cpu", False, create=True), card.launching() as launched:
        layers.check_all(loading.triton().kernels, given)
    return "".join(kernel.ptx for kernel in launched)


@pytest.mark.parametrize(("capability", "layer"), [(90, STRIDED), (86, POINTWISE)], ids=["90", "86"])
def test_tf32(capability, layer):
    assert ".f32.tf32.tf32" in process.run(capability, checked_in_tf32, layer)


def test_float32_from_three_tf32_products():
    assert ".f32.tf32.tf32" in process.run(90, checked, Layer([Part(16)], [Part(16)]), torch.float32)


def test_under_the_oldest_triton():
    assert "wgmma" in process.run(90, checked, STRIDED, torch.float16, oldest=True)


def check_activation(name):
    given = Arguments(Layer([Part(24, name)], [Part(24)]), SIZE, torch.float32, "cpu")
    x, norm, _ = given.operands[0]
    x[0, 0, 0, :4] = torch.tensor([-100, -25, 25, 100])
    kernels, gradient, out, grad_x = loading.triton().kernels, *(torch.randn_like(x) for _ in range(3))
    with card.launching() as launched:
        kernels.batch_norm_forward(x.mul_(3), None, out, True, norm, None)
        kernels.batch_norm_backward(x, gradient, grad_x, True, norm, False, None, None, 0)
    assert len(launched) == 2
    assert_rounded(out, layers.activated(x, norm), slack=2e-7)
    scale = norm.weight.double() * (norm.variance.double() + norm.epsilon).rsqrt()
    assert_rounded(grad_x, layers.inner_gradient(x, norm, gradient) * scale[:, None, None])


@pytest.mark.parametrize("name", ["mish", "relu6", "gelu", "gelu_tanh"])
def test_activation(name):
    process.run(90, check_activation, name)
