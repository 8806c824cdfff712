import math

import pytest
import torch

from tests.support.backends import threads
from tests.support.tensors import DTYPES, assert_rounded, assert_same_bits, exact
from yolo_kernels import ops
from yolo_kernels.models.boxes import centres_to_corners
from yolo_kernels.reference.box_iou import FORMATS, KINDS
from yolo_kernels.reference.box_iou import box_iou as reference


def boxes(*shape, fmt="xywh"):
    centred = torch.rand(*shape, 4) * 4 + 0.5
    return centred if fmt == "xywh" else centres_to_corners(centred)


def check(a, b, kind, fmt, oracle=reference):
    wide = exact(a.requires_grad_()), exact(b.requires_grad_())
    out, expected = ops.box_iou(a, b, kind, fmt), oracle(*wide, kind, fmt)
    assert out.dtype == a.dtype
    assert_rounded(out, expected)
    incoming = torch.randn(out.shape).to(out)
    gradients = (
        torch.autograd.grad(out, (a, b), incoming),
        torch.autograd.grad(expected, wide, exact(incoming)),
    )
    for actual, wanted in zip(*gradients, strict=True):
        assert_rounded(actual, wanted)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.parametrize("kind", KINDS)
def test_values_and_gradients(detection_device, kind, fmt, dtype):
    check(*boxes(2, 301, fmt=fmt).to(detection_device, dtype), kind, fmt)


@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.parametrize("kind", KINDS)
def test_equals_upstream(detection_device, upstream, kind, fmt):
    def oracle(a, b, kind, fmt):
        flags = {"giou": {"GIoU": True}, "diou": {"DIoU": True}, "ciou": {"CIoU": True}}.get(kind, {})
        return upstream("utils.metrics").bbox_iou(a, b, xywh=fmt == "xywh", **flags)[:, 0]

    check(*boxes(2, 100, fmt=fmt).to(detection_device), kind, fmt, oracle)


def test_more_pairs_than_a_launch_has_threads(detection_device):
    few = boxes(2, 301).to(detection_device).requires_grad_()
    many = few.detach().repeat(1, 3500, 1).requires_grad_()
    with threads(3):
        small, large = ops.box_iou(*few), ops.box_iou(*many)
        (small.sum() + large.sum()).backward()
    assert_same_bits((large, many.grad), (small.repeat(3500), few.grad.repeat(1, 3500, 1)))


def test_worked_example(detection_device):
    a, b = torch.tensor([[0.0, 0, 2, 2], [1, 1, 5, 3]], device=detection_device)
    iou, v = 1 / 11, 4 / math.pi**2 * (math.atan(2) - math.atan(1)) ** 2
    expected = [iou, iou - 4 / 15, iou - 5 / 34, iou - 5 / 34 - v * v / (1 - iou + v)]
    assert [ops.box_iou(a, b, kind, "xyxy").item() for kind in KINDS] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_ties_split_the_gradient(detection_device, kind):
    corners = torch.randint(3, (2, 200, 2)).float()
    check(
        *torch.cat([corners, corners + torch.randint(1, 3, (2, 200, 2))], -1).to(detection_device),
        kind,
        "xyxy",
    )


@pytest.mark.parametrize("kind", KINDS)
def test_collapsed_and_identical_boxes_stay_finite(detection_device, kind):
    odd = torch.tensor(
        [[1, 1, 0, 0], [1, 1, 0, 2], [1, 1, 2, 0], [1, 1, 1e-25, 2e-25], [0.3, 0.7, 700.1, 900.3]]
    )
    a, b = odd[:, None].to(detection_device).requires_grad_(), odd.to(detection_device).requires_grad_()
    out = ops.box_iou(a, b, kind)
    assert all(tensor.isfinite().all() for tensor in (out, *torch.autograd.grad(out.sum(), (a, b))))
    assert_rounded(out, reference(exact(a), exact(b), kind, "xywh"))


@pytest.mark.parametrize("column", range(4))
def test_nan_reaches_the_value_and_the_gradients(detection_device, column):
    a, b = boxes(2, 3).to(detection_device)
    a[1, column] = torch.nan
    out = ops.box_iou(a, b.requires_grad_(), "iou")
    out.sum().backward()
    assert out.isnan().tolist() == b.grad.isnan().all(1).tolist() == [False, True, False]


@pytest.mark.parametrize(
    "shapes", [((3, 1), (5,)), ((), (7,)), ((0,), (0,)), ((1, 2, 1, 2, 1, 2), (2,))], ids=str
)
def test_broadcasting(detection_device, shapes):
    check(*(boxes(*shape).to(detection_device) for shape in shapes), "ciou", "xywh")


def test_strided_boxes_and_mixed_dtypes(detection_device):
    a, b = (torch.rand(6, 9) + 0.5).to(detection_device).T[:, 1:5], boxes(9).to(detection_device)
    check(a, b, "ciou", "xywh")
    assert_rounded(ops.box_iou(a.half(), b), reference(exact(a.half()), exact(b), "ciou", "xywh"))


@pytest.mark.parametrize("kind", KINDS[:3])  # CIoU's gradient holds alpha constant, on purpose
def test_the_reference_passes_gradcheck(kind):
    assert torch.autograd.gradcheck(
        lambda pair: ops.box_iou(*pair, kind), boxes(2, 5).double().requires_grad_()
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.rand(3, 5), torch.rand(3, 4)), ValueError, r"\(\.\.\., 4\)"),
        ((torch.rand(3, 4), torch.rand(2, 4)), RuntimeError, "must match"),
        ((torch.rand(3, 4), torch.ones(3, 4).long()), TypeError, "floating-point"),
        ((torch.rand(3, 4), torch.rand(3, 4, device="meta")), ValueError, "b is on meta"),
        ((torch.rand(3, 4), torch.rand(3, 4), "siou"), ValueError, "kind must be"),
        ((torch.rand(3, 4), torch.rand(3, 4), "iou", "ltwh"), ValueError, "fmt must be"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        ops.box_iou(*arguments)
