"""A lone block on a convolution of our own. test_batch_norm_act.py has those on the library's."""

import pytest
import torch
from torch.autograd import grad

from tests.support.backends import cpu_calls
from tests.support.networks import assert_near
from tests.support.tensors import LAYOUTS, arrange, exact
from yolo_kernels import ops
from yolo_kernels.ops import conv_bn_act
from yolo_kernels.runtime import dispatch


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("training", "has_residual"), [(True, False), (True, True), (False, True)])
def test_a_block(layer_device, monkeypatch, layout, training, has_residual):
    monkeypatch.setitem(conv_bn_act.__globals__, "_LEAST_PRODUCTS", 0)
    x, residual = (arrange(torch.randn(2, 16, 5, 7, device=layer_device), layout) for _ in range(2))
    kernel, vectors = torch.randn(16, 16, 3, 3, device=layer_device), torch.rand(4, 16, device=layer_device)
    tensors = [x, kernel, *(row + 0.5 for row in vectors), residual if has_residual else None]
    leaves = [index for index in (0, 1, 4, 5, 6) if tensors[index] is not None]
    for index in leaves:
        tensors[index].requires_grad_()

    def results(tensors):
        out = conv_bn_act(*tensors[:6], training, residual=tensors[6])
        gradients = grad(out.sin().sum(), [tensors[index] for index in leaves])
        return dict(enumerate([out, *gradients, *tensors[2:4]]))

    expected = results([*map(exact, tensors)])
    with ops.use_convolutions("triton"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        actual = results(tensors)
    assert_near(actual, expected)
    assert actual[0].is_contiguous() == (layout == "planar")
    backend = dispatch._override.backend
    is_own = layout == "channels_last" or backend.name not in ("interpreted", "gpu")
    assert any(name.startswith("convol") for name in backend.kernels.calls) == is_own


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("convolves", [False, True])
def test_second_derivatives_and_batched_gradients(monkeypatch, convolves, training):
    monkeypatch.setitem(conv_bn_act.__globals__, "_LEAST_PRODUCTS", 0)
    x, residual, kernel = torch.randn(2, 8, 5, 7), torch.randn(2, 8, 5, 7), torch.randn(8, 8, 3, 3) / 8
    mean, variance, weight, bias = (row + 0.5 for row in torch.rand(4, 8))
    tensors = [mean, variance, *(own.requires_grad_() for own in (x, weight, bias, residual, kernel))]

    def results(mean, variance, x, weight, bias, residual, kernel):
        op, first = (conv_bn_act, (x, kernel)) if convolves else (ops.batch_norm_act, (x,))
        out = op(*first, mean, variance, weight, bias, training, act="mish", residual=residual)
        leaves, rows = [*first, weight, bias, residual], torch.eye(3, dtype=out.dtype)
        batched = grad(out[0, :3, 0, 0], leaves, rows, retain_graph=True, is_grads_batched=True)
        gradients = grad(out.sin().sum(), leaves, create_graph=True)
        assert all(own.is_contiguous() for own in gradients)
        second = grad(sum(own.square().sum() for own in gradients), leaves)
        return dict(enumerate([*batched, *gradients, *second, mean, variance]))

    expected = results(*map(exact, tensors))
    with cpu_calls() as calls:
        assert_near(results(*tensors), expected)
    assert ("convolve_with_stats" if convolves else "batch_norm_forward") in calls
