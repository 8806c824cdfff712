"""The backward kernel of a head's convolution, against autograd in float64."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.backends import running_on, threads
from tests.support.tensors import assert_same_bits, exact
from yolo_kernels.families.yolov5.logits import SparseBackward
from yolo_kernels.kernels import loading
from yolo_kernels.reference.head_loss import by_anchor


@pytest.fixture(params=loading.INSTRUCTION_SETS, autouse=True)
def backend(request):
    with running_on(request.param):
        yield


def problem(channels, anchors, outputs, share, dtype=torch.float32):
    """A `share` of the rows have a gradient for one logit besides their objectness."""
    x = torch.randn(3, channels, 13, 17).contiguous(memory_format=torch.channels_last)
    weight, bias = torch.randn(anchors * outputs, channels, 1, 1), torch.randn(anchors * outputs)
    rows = 3, anchors, 13, 17
    grad = (
        F.one_hot(torch.randint(outputs, rows), outputs)
        * (torch.rand(*rows, 1) < share)
        * torch.randn(*rows, 1)
    )
    grad[..., 4] = torch.randn(rows)
    return [tensor.to(dtype).requires_grad_() for tensor in (x, weight, bias)], grad.to(dtype)


def gradients(inputs, grad):
    out = SparseBackward.apply(*inputs, grad.shape[1])
    return torch.autograd.grad(out, [tensor for tensor in inputs if tensor.requires_grad], grad)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("channels", "anchors", "outputs", "share"), [(19, 3, 85, 0.05), (130, 1, 6, 1), (32, 4, 17, 0)]
)
def test_equals_autograd(channels, anchors, outputs, share, dtype):
    inputs, grad = problem(channels, anchors, outputs, share, dtype)
    wide = [exact(tensor).requires_grad_() for tensor in inputs]
    expected = torch.autograd.grad(by_anchor(F.conv2d(*wide), anchors), wide, exact(grad))
    for found, right in zip(gradients(inputs, grad), expected, strict=True):
        assert (found - right).abs().max() < max(1e-5, torch.finfo(dtype).eps) * right.abs().max()


def test_the_same_bits_on_any_threads_and_with_a_frozen_input():
    inputs, grad = problem(70, 3, 21, 0.6)
    with threads(1):
        expected = gradients(inputs, grad)
    with threads(3):
        for frozen in range(3):
            own = [tensor.detach() if index == frozen else tensor for index, tensor in enumerate(inputs)]
            assert_same_bits(gradients(own, grad), expected[:frozen] + expected[frozen + 1 :])


def test_a_nan_is_not_taken_for_a_zero():
    inputs, grad = problem(8, 2, 7, 0)
    grad[1, 1, 2, 3, 6] = torch.nan
    grad_x, grad_weight, grad_bias = gradients(inputs, grad)
    assert grad_x.isnan().sum() == 8 and grad_x[1, :, 2, 3].isnan().all()
    assert grad_weight[13].isnan().all() and grad_bias.isnan().nonzero().tolist() == [[13]]
