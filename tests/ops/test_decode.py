"""The ops that read logits: `decode`, and NMS straight from them."""

import pytest
import torch

from tests.support.tensors import DTYPES, assert_rounded, assert_same_bits, exact, far_apart
from yolo_kernels import ops
from yolo_kernels.bench.memory import peak_bytes
from yolo_kernels.kernels.loading import REFERENCE
from yolo_kernels.models import head
from yolo_kernels.ops.decode import decode_and_copy
from yolo_kernels.runtime import dispatch

# The order in memory of (image, anchor, y, x, channel).
LAYOUTS = {
    "contiguous": (0, 1, 2, 3, 4),
    "planar": (0, 1, 4, 2, 3),
    "channels_last": (0, 2, 3, 1, 4),
    "transposed": (4, 0, 3, 2, 1),
}


def problem(
    device="cpu", dtype=torch.float32, layout="contiguous", classes=14, grids=((7, 10), (3, 1), (1, 2))
):
    levels = []
    for grid in grids:
        values = 3 * torch.randn(2, 2, *grid, 5 + classes)
        levels.append(torch.empty_permuted(values.shape, LAYOUTS[layout], dtype=dtype, device=device))
        levels[-1].copy_(values)
    anchors, strides = 0.5 + 4 * torch.rand(len(grids), 2, 2), 8 * 2.0 ** torch.arange(len(grids))
    return levels, anchors.to(device, dtype), strides.to(device)


def check_decoded(decoded, levels, anchors, strides, classic=False):
    expected = head.decode([exact(logits) for logits in levels], exact(anchors), exact(strides), classic)
    for channels in (slice(0, 2), slice(2, 4), slice(4, None)):
        assert_rounded(decoded[..., channels], expected[..., channels], slack=1e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes_and_strides(detection_device, dtype, layout):
    levels, *head_settings = problem(detection_device, dtype, layout)
    decoded, copies = decode_and_copy(levels, *head_settings, classic=False, copy=True)
    check_decoded(decoded, levels, *head_settings)
    assert_same_bits(copies, levels)
    assert decoded.dtype == dtype
    assert all(tensor.is_contiguous() for tensor in (decoded, *copies))


@pytest.mark.parametrize("classic", [False, True])
def test_gradients_equal_float64(detection_device, classic):
    levels, anchors, strides = problem(detection_device, layout="planar", grids=[(13, 21), (2, 2)])
    inputs = [tensor.requires_grad_() for tensor in (anchors, *levels)]
    decoded = ops.decode(levels, anchors, strides, classic)
    check_decoded(decoded, levels, anchors, strides, classic)
    decoded[..., :4] /= 2  # as test-time augmentation does
    wide = [exact(tensor) for tensor in inputs]
    expected = head.decode(wide[1:], wide[0], exact(strides), classic)
    expected[..., :4] /= 2
    incoming = torch.randn_like(decoded)
    gradients = (
        torch.autograd.grad(decoded, inputs, incoming),
        torch.autograd.grad(expected, wide, exact(incoming)),
    )
    for actual, wanted in zip(*gradients, strict=True):
        assert_rounded(actual, wanted)


def test_half_precision_logits_with_float32_anchors_decode_to_float32(detection_device):
    levels, anchors, strides = problem(detection_device, torch.float16)
    decoded = ops.decode(levels, anchors.float(), strides)
    assert decoded.dtype == torch.float32
    check_decoded(decoded, levels, anchors, strides)


def test_logits_that_are_not_finite(detection_device):
    levels, *head_settings = problem(detection_device)
    levels[0][0, 0, 0, :5] = torch.tensor([torch.nan, torch.inf, -torch.inf, 200, -200])[:, None]
    check_decoded(ops.decode(levels, *head_settings), levels, *head_settings)


def test_logits_beyond_two_billion_elements(detection_device):
    (logits,), *head_settings = problem(detection_device, torch.float16, grids=[(4, 5)])
    for op in (ops.decode, ops.nms_from_logits):
        assert_same_bits(op([far_apart(logits, 0)], *head_settings), op([logits], *head_settings))


@pytest.mark.parametrize(
    ("dtype", "layout", "classic", "options"),
    [
        (torch.float32, "contiguous", False, {}),
        (torch.float32, "planar", True, {"conf_thres": 0, "classes": [1, 13]}),
        (torch.float16, "channels_last", False, {"conf_thres": 0.8, "multi_label": True}),
        (torch.bfloat16, "transposed", False, {"agnostic": True, "labels": [torch.ones(1, 5), []]}),
    ],
)
def test_nms_from_logits_equals_nms_of_their_decoding(detection_device, dtype, layout, classic, options):
    levels, anchors, strides = problem(detection_device, dtype, layout)
    found = ops.nms_from_logits(levels, anchors, strides, classic=classic, **options)
    assert_same_bits(found, ops.nms(ops.decode(levels, anchors.float(), strides, classic), **options))
    assert found.counts.min() > 5


@pytest.mark.parametrize("logit", [-80.0, -6.9, -1.0, 0.0, 3.0, 12.0, 16.0])
def test_rejecting_on_the_objectness_logit_loses_no_box_at_the_threshold(logit):
    logits = torch.full((1, 1, 1, 201, 6), 30.0)
    logits[..., 4] = logit + torch.linspace(-1, 1, 201) ** 5
    inputs = [logits], torch.ones(1, 1, 2), torch.ones(1)
    decoded = ops.decode(*inputs)
    options = {"conf_thres": decoded[0, 100, 4].item(), "iou_thres": 1}
    found = ops.nms_from_logits(*inputs, **options)
    assert_same_bits(found, ops.nms(decoded, **options))
    assert 0 < found.counts <= 100


def test_nms_from_logits_equals_the_reference_with_masks(detection_device):
    inputs = problem(detection_device)
    found = ops.nms_from_logits(*inputs, nm=4, max_det=20)
    with dispatch.use(REFERENCE):
        torch.testing.assert_close(found, ops.nms_from_logits(*inputs, nm=4, max_det=20))
    assert found.boxes[..., 6:].min() < -1


def test_nms_from_logits_never_builds_the_decoded_tensor():
    levels, anchors, strides = problem(layout="planar", classes=80, grids=[(80, 80)])
    peak = peak_bytes(lambda: ops.nms_from_logits(levels, anchors, strides), anchors.device)
    assert peak < levels[0].nbytes / 8


def test_an_empty_batch():
    levels, *head_settings = problem()
    assert ops.decode([logits[:0] for logits in levels], *head_settings).shape == (0, 150, 19)


@pytest.mark.parametrize("op", [ops.decode, ops.nms_from_logits])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            lambda levels, anchors, strides: ((levels[0], levels), anchors, strides),
            TypeError,
            "pass the second",
        ),
        (lambda levels, anchors, strides: ([], anchors, strides), ValueError, "1 to 8 levels"),
        (
            lambda levels, anchors, strides: (levels, anchors[:2], strides),
            ValueError,
            r"anchors must be \(3,",
        ),
        (
            lambda levels, anchors, strides: (levels, anchors[:, :1], strides),
            ValueError,
            r"\(batch, 1, height",
        ),
        (lambda levels, anchors, strides: (levels, anchors, strides[:2]), ValueError, "one per level"),
        (
            lambda levels, anchors, strides: (levels, anchors, [8, 16, 32]),
            TypeError,
            "strides must be a tensor",
        ),
        (lambda levels, anchors, strides: (levels, anchors.to("meta"), strides), ValueError, "is on meta"),
        (lambda levels, *rest: ([levels[0][:1], *levels[1:]], *rest), ValueError, "differ in batch size"),
    ],
)
def test_bad_arguments(op, change, error, message):
    with pytest.raises(error, match=message):
        op(*change(*problem()))
