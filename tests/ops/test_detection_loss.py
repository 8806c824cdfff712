import math

import pytest
import torch

from tests.support.backends import threads
from tests.support.tensors import DTYPES, assert_rounded, assert_same_bits, exact, far_apart, random_targets
from yolo_kernels import ops
from yolo_kernels.ops import LossOptions
from yolo_kernels.reference.detection_loss import detection_loss as reference

ANCHORS = torch.tensor([[[1.25, 1.625], [4.125, 2.875]], [[1.875, 2.8], [0.7, 0.9]]])
DEFAULTS = LossOptions()
ORDERS = {
    "contiguous": (0, 1, 2, 3, 4),
    "planar": (0, 1, 4, 2, 3),
    "channels_last": (0, 2, 3, 1, 4),
    "reversed": (4, 3, 2, 1, 0),
}


def logits(device, dtype=torch.float32, classes=3, order=ORDERS["contiguous"], grids=((7, 10), (4, 5))):
    shapes = [(2, 2, *grid, 5 + classes) for grid in grids]
    return [
        torch.empty_permuted(shape, order, dtype=dtype, device=device).copy_(torch.randn(shape) * 2)
        for shape in shapes
    ]


def run(levels, targets, options=DEFAULTS, scale=1.0, anchors=ANCHORS):
    device, levels = levels[0].device, [level.detach().requires_grad_() for level in levels]
    loss, parts = ops.detection_loss(levels, targets.to(device), anchors.to(device), options)
    return loss, parts, *torch.autograd.grad(loss * scale, levels)


def check(levels, targets, options=DEFAULTS, scale=300.0):
    """Compare with float64. Each part's gradient has its own scale, so each is compared alone."""
    loss, parts, *gradients = run(levels, targets, options, scale)
    wide = [exact(level).requires_grad_() for level in levels]
    expected, expected_parts = reference(wide, targets, ANCHORS, torch.tensor([4.0, 1.0]), options)
    assert (loss.shape, loss.dtype, parts.requires_grad) == ((1,), torch.float32, False)
    torch.testing.assert_close(
        (loss.cpu(), parts.cpu()), (expected.float(), expected_parts.float()), rtol=2e-6, atol=0
    )
    for gradient, wanted in zip(gradients, torch.autograd.grad(expected * scale, wide), strict=True):
        for channels in (slice(0, 4), slice(4, 5), slice(5, None)):
            assert_rounded(gradient[..., channels], wanted[..., channels], 1e-5)
    return loss, parts, *gradients


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes_and_strides(detection_device, dtype, order):
    levels = logits(detection_device, dtype, 37, ORDERS[order])
    gradient = check(levels, random_targets(30, 2, 37))[2]
    assert gradient.dtype == dtype
    stock = levels[0].requires_grad_()
    loss, _ = reference(
        [stock],
        random_targets(30, 2, 37, stock.device),
        ANCHORS.to(stock.device),
        stock.new_ones(1),
        DEFAULTS,
    )
    assert gradient.stride() == torch.autograd.grad(loss, stock)[0].stride()


@pytest.mark.parametrize("order", ORDERS)
def test_a_large_grid(detection_device, order):
    check(logits(detection_device, order=ORDERS[order], grids=((50, 90), (1, 1))), random_targets(20, 2, 3))


@pytest.mark.parametrize(
    "options",
    [
        {"box": 0.3, "obj": 0.7, "cls": 0.2, "anchor_t": 2.5},
        {"obj_pw": 1.7, "cls_pw": 0.6, "label_smoothing": 0.1},
        {"fl_gamma": 1.5, "obj_pw": 2.0},
        {"fl_gamma": 0.5, "label_smoothing": 0.2},
        {"gr": 0.4},
        {"sort_obj_iou": True},
        {"iou": "iou"},
        {"iou": "diou"},
        {"iou": "giou", "classic": True},
    ],
    ids=lambda options: "-".join(options),
)
def test_options(detection_device, options):
    check(logits(detection_device), random_targets(60, 2, 3), LossOptions(**options))


def test_sliced_and_expanded_logits(detection_device):
    first, second = logits(detection_device, classes=6)
    check(
        [first[:, :, 1:, ::2, 1:9], second[:1, ..., :8].expand(2, -1, -1, -1, -1)], random_targets(20, 2, 3)
    )


def test_offsets_past_int32(detection_device):
    first, second = logits(detection_device, torch.float16)
    check([far_apart(first, 0), second], random_targets(20, 2, 3))


def test_one_class_has_no_class_loss(detection_device):
    _, parts, gradient, _ = check(logits(detection_device, classes=1), random_targets(20, 2, 1))
    assert parts[2] == 0
    assert not gradient[..., 5].any()


def test_no_targets(detection_device):
    levels = [torch.zeros_like(level) for level in logits(detection_device)]
    _, parts, gradient, _ = check(levels, torch.zeros(0, 6))
    assert parts.tolist() == pytest.approx([0, 5 * math.log(2), 0])
    assert gradient[..., 4].all()


def test_zero_rows_are_padding(detection_device):
    levels, targets = logits(detection_device), random_targets(10, 2, 3)
    torch.testing.assert_close(run(levels, torch.cat([targets, torch.zeros(20, 6)])), run(levels, targets))


def test_classic_worked_example(detection_device):
    """Zero logits predict the anchor, centred in its cell. The target is twice as wide."""
    levels, anchors = [torch.zeros(1, 1, 2, 2, 7, device=detection_device)], torch.ones(1, 1, 2)
    options = LossOptions(box=1, obj=1, cls=1, iou="giou", classic=True)
    _, parts, gradient = run(levels, torch.tensor([[0, 1, 0.75, 0.25, 1.0, 0.5]]), options, anchors=anchors)
    assert parts.tolist() == pytest.approx([0.5, 4 * math.log(2), math.log(2)], rel=1e-6)
    assert gradient[0, 0, 0, 1, [2, 4, 5, 6]].tolist() == pytest.approx([-0.5, 0, 0.25, -0.25], abs=1e-6)


@pytest.mark.parametrize("sort_obj_iou", [False, True])
def test_a_crowded_cell_has_one_winner_and_the_same_bits(detection_device, sort_obj_iou):
    targets = random_targets(100, 1, 3)
    targets[:, 2:4], targets[:, 4:] = 0.43, 0.15 + 0.2 * torch.rand(100, 2)
    levels, options = logits(detection_device), LossOptions(sort_obj_iou=sort_obj_iou)
    with threads(1):
        first = check(levels, targets, options)
    with threads(3):
        assert_same_bits(run(levels, targets, options, 300.0), first)


@pytest.mark.parametrize("classic", [False, True], ids=["v5", "classic"])
@pytest.mark.parametrize("value", [-20, -200, 200])
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_saturated_logits_stay_finite(detection_device, dtype, value, classic):
    levels = logits(detection_device, dtype)
    for level in levels:
        level[..., 2:] = value
    results = run(levels, random_targets(10, 2, 3), LossOptions(fl_gamma=0.5, classic=classic))
    assert all(result.isfinite().all() for result in results)


@pytest.mark.parametrize("channel", [0, 3, 4, 6])
def test_a_nan_reaches_the_gradients(detection_device, channel):
    levels = logits(detection_device, torch.float16)
    levels[0][..., channel] = torch.nan
    assert not run(levels, random_targets(10, 2, 3), scale=65536.0)[2][..., channel].isfinite().all()


@pytest.mark.parametrize("channel", [0, 3, 4, 6])
@pytest.mark.parametrize("value", [torch.inf, -torch.inf])
def test_an_infinite_logit_has_a_finite_gradient_so_the_step_is_taken(detection_device, value, channel):
    levels, targets = logits(detection_device, torch.float16), random_targets(10, 2, 3)
    levels[0][..., channel] = value
    gradient = run(levels, targets, scale=300.0)[2]
    assert gradient.isfinite().all()
    assert_rounded(gradient, run([exact(level) for level in levels], targets, scale=300.0)[2], 1e-5)


def test_backward_twice_after_scaling_in_place(detection_device):
    levels = [level.requires_grad_() for level in logits(detection_device)]
    targets = random_targets(10, 2, 3, detection_device)
    expected = run(levels, targets, scale=8.0)[2:]
    loss, _ = ops.detection_loss(levels, targets, ANCHORS.to(detection_device))
    loss *= 8
    targets.zero_()
    for _ in range(2):
        assert_same_bits(torch.autograd.grad(loss, levels, retain_graph=True), expected)


def test_autobalance_follows_the_reference_and_survives_an_overflow(detection_device):
    levels, targets, options = (
        logits(detection_device),
        random_targets(10, 2, 3),
        LossOptions(autobalance_level=1),
    )
    balance, expected = torch.tensor([4.0, 1.0], device=detection_device), torch.tensor([4.0, 1.0])
    for value in (-9, torch.nan):
        levels[0][..., 4] = value
        ops.detection_loss(
            levels, targets.to(detection_device), ANCHORS.to(detection_device), options, balance
        )
        reference([exact(level) for level in levels], targets, ANCHORS, expected, options)
        torch.testing.assert_close(balance.cpu(), expected, rtol=1e-6, atol=0)
        assert abs(balance[0] - 4) > 1e-5


GOOD = {"predictions": logits("cpu"), "targets": torch.zeros(1, 6), "anchors": ANCHORS}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"predictions": (torch.zeros(2, 9, 8), logits("cpu"))}, TypeError, "pass the second"),
        ({"predictions": []}, ValueError, "1 to 8 levels"),
        ({"predictions": [level[:, :1] for level in logits("cpu")]}, ValueError, r"must be \(batch, 2,"),
        ({"predictions": [level[:0] for level in logits("cpu")]}, ValueError, "not empty"),
        ({"predictions": [logits("cpu")[0], logits("cpu", classes=4)[1]]}, ValueError, "differ in"),
        ({"predictions": [logits("cpu")[0], logits("meta")[1]]}, ValueError, r"predictions\[1\] is on meta"),
        ({"targets": torch.zeros(1, 6, device="meta")}, ValueError, "targets is on meta"),
        ({"targets": torch.tensor([[0, 3, 0.5, 0.5, 0.1, 0.1]])}, ValueError, "row 0 .* class"),
        ({"balance": [1.0]}, ValueError, "one per level"),
        ({"options": LossOptions(iou="eiou")}, ValueError, "iou must be"),
        ({"options": LossOptions(autobalance_level=0)}, TypeError, "must be a tensor"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        ops.detection_loss(**GOOD | change)
