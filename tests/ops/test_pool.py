import itertools

import pytest
import torch

from tests.support.backends import threads
from tests.support.tensors import (
    DTYPES,
    LAYOUTS,
    ODD_LAYOUTS,
    arrange,
    assert_rounded,
    assert_same_bits,
    exact,
    far_apart,
)
from yolo_kernels import ops
from yolo_kernels.reference.pool import pool as reference

SPPF, SPP = ((5, 5, 5), True), ((5, 9, 13), False)


def fused(x, sizes, chained):
    return ops.sppf_pool(x, sizes[0], len(sizes)) if chained else ops.spp_pool(x, sizes)


def check(x, pools, gradient_layout="planar"):
    """Compare with PyTorch's NCHW kernel in float64."""
    out = fused(x.requires_grad_(), *pools)
    wide = exact(x.contiguous())
    expected = reference(wide, *pools)
    assert out.dtype == x.dtype
    assert_same_bits(out.detach().cpu().double(), expected.detach())
    incoming = arrange(torch.randn(out.shape).to(out), gradient_layout)
    (gradient,) = torch.autograd.grad(out, x, incoming)
    assert_rounded(gradient, *torch.autograd.grad(expected, wide, exact(incoming)))
    return out, gradient


@pytest.mark.parametrize("pools", [SPPF, SPP], ids=["sppf", "spp"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ties_go_to_the_first_maximum(layer_device, dtype, layout, pools):
    x = arrange(torch.randint(-6, 6, (2, 19, 9, 15)).to(layer_device, dtype), layout)
    out, gradient = check(x, pools, layout)
    assert out.is_contiguous() == gradient.is_contiguous() == (layout == "planar")


@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 1), (3, 5, 1, 1), (1, 16, 2, 33), (2, 1, 7, 1), (1, 32, 20, 20)], ids=str
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_shapes(layer_device, layout, shape):
    check(arrange(torch.randn(shape, device=layer_device), layout), SPPF)


@pytest.mark.parametrize("pools", [((1,), True), ((3,) * 4, True), ((15, 3), False)], ids=str)
def test_kernel_sizes(layer_device, pools):
    check(torch.randn(1, 3, 17, 18, device=layer_device), pools)


@pytest.mark.parametrize("layout", ODD_LAYOUTS)
def test_strided_inputs_and_gradients(layer_device, layout):
    check(arrange(torch.randn(2, 8, 4, 6, device=layer_device), layout), SPPF, layout)


@pytest.mark.parametrize("pools", [SPPF, SPP], ids=["sppf", "spp"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nan_and_infinity(layer_device, dtype, pools):
    x = torch.randn(1, 4, 11, 12)
    x[0, 0][torch.rand(11, 12) < 0.05] = torch.nan
    x[0, 1] = -torch.inf
    x[0, 2][torch.rand(11, 12) < 0.1] = torch.inf
    check(x.to(layer_device, dtype), pools)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_half_precision_value_passes_through(layer_device, layout, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype).view(1, 16, 64, 64)
    x = arrange(every.to(layer_device), layout)
    assert_same_bits(ops.spp_pool(x, (1,)), torch.cat([x, x], 1))


def test_offsets_past_int32(layer_device):
    check(far_apart(torch.randn(3, 4, 5, 6).to(layer_device, torch.float16), 0), SPPF)


def test_backward_twice_and_any_thread_count_give_the_same_bits(layer_device):
    x = torch.randn(2, 20, 10, 12, device=layer_device, requires_grad=True)
    out, before = ops.sppf_pool(x), x.detach().clone()
    (first,) = torch.autograd.grad(out.sum(), x, retain_graph=True)
    with threads(3):
        assert_same_bits(torch.autograd.grad(out.sum(), x)[0], first)
        assert_same_bits(ops.sppf_pool(x.detach()), out.detach())
    assert_same_bits(x.detach(), before)


@pytest.mark.parametrize(("shape", "size"), [((0, 3, 4, 4), 5), ((1, 2, 20, 20), 17)])
def test_what_no_kernel_takes_is_still_right(shape, size):
    x = torch.randn(shape)
    assert_same_bits(ops.sppf_pool(x, size), reference(x, (size,) * 3, True))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.sppf_pool(torch.rand(3, 4, 4)), ValueError, r"\(batch, channels, height, width\)"),
        (lambda: ops.sppf_pool(torch.ones(1, 3, 4, 4).int()), TypeError, "floating-point"),
        (lambda: ops.sppf_pool([1.0]), TypeError, "must be a tensor"),
        (lambda: ops.sppf_pool(torch.rand(1, 3, 4, 4), 4), ValueError, "odd"),
        (lambda: ops.sppf_pool(torch.rand(1, 3, 4, 4), 5, 0), ValueError, "repeats"),
        (lambda: ops.spp_pool(torch.rand(1, 3, 4, 4), ()), ValueError, "odd"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_results_and_gradients_have_pytorchs_strides(layer_device):
    def results(x, grad_out):
        out = ops.sppf_pool(x.requires_grad_(), 3, 1)
        return out, *torch.autograd.grad(out, x, grad_out)

    x, grad_out = (torch.randn(2, channels, 3, 4, device=layer_device) for channels in (2, 4))
    for layouts in itertools.product(["planar", "channels_last", "transposed"], repeat=2):
        inputs = [arrange(*pair) for pair in zip((x, grad_out), layouts, strict=True)]
        torch.testing.assert_close(
            results(*inputs), ops.reference_only()(results)(*inputs), check_stride=True
        )
