"""Unusual targets and settings that upstream's loss takes."""

import pytest
import torch
from torch import nn

from tests.support.tensors import assert_same_bits, random_targets
from yolo_kernels import models, ops
from yolo_kernels.runtime.checks import ArgumentError


@pytest.fixture(scope="module")
def model():
    return models.build("yolov5n", nc=3)


@pytest.fixture
def criterion(upstream, model):
    criterion = upstream("utils.loss").ComputeLoss(model)
    criterion.hyp = dict(criterion.hyp)
    return criterion


def logits(classes=3, device="cpu"):
    return [torch.randn(2, 3, side, side, 5 + classes).to(device).requires_grad_() for side in (8, 4, 2)]


def ours(criterion, levels, targets):
    device = levels[0].device
    options = ops.LossOptions(
        **{name: criterion.hyp[name] for name in ("box", "obj", "cls")},
        obj_pw=criterion.BCEobj.pos_weight,
        cls_pw=criterion.BCEcls.pos_weight,
    )
    return ops.detection_loss(
        levels, targets.to(device), criterion.anchors.to(device), options, criterion.balance
    )


def assert_agrees(criterion, levels, targets, *learned):
    expected = criterion([level.cpu() for level in levels], targets)
    found = ours(criterion, levels, targets)
    results = [(*pair, *torch.autograd.grad(pair[0], [*levels, *learned])) for pair in (found, expected)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-6, check_device=False)


ODD_ROWS = [
    [0, -1, 0, 0, 0, 0],
    [-1, 0.5, 0, 0, 0, 0],
    [99, 1e9, torch.nan, 0.5, -1, 0],
    [-1, -1, 0.3, 0.4, 0.2, 0.3],
    [-2, -3, 0.7, 0.6, 0.4, 0.2],
]


@pytest.mark.parametrize("classes", [1, 3])
def test_padding_and_negative_indices(detection_device, criterion, classes):
    criterion.nc = classes  # with one class, upstream never reads a target's
    targets = torch.cat([random_targets(4, 2, 3), torch.tensor(ODD_ROWS)])
    assert_agrees(criterion, logits(classes, detection_device), targets)
    with ops.reference_only():
        assert_agrees(criterion, logits(classes), targets)


def test_matches_wrap_the_image_and_keep_the_class(detection_device, model):
    targets, anchors = torch.tensor(ODD_ROWS), model.head.anchors[:1]
    found = ops.build_targets(targets.to(detection_device), anchors.to(detection_device), [(8, 8)], 2, 3)
    assert {tuple(pair) for pair in found.indices[0, : found.counts[0], ::4].tolist()} == {(1, -1), (0, -3)}
    with ops.reference_only():
        assert_same_bits([x.cpu() for x in found], list(ops.build_targets(targets, anchors, [(8, 8)], 2, 3)))


@pytest.mark.parametrize("name", ["balance", "a level's balance", "anchors", "box", "obj"])
def test_what_is_learnable_gets_its_gradient(criterion, name):
    targets = random_targets(6, 2, 3)
    if name == "balance":
        criterion.balance = learned = nn.Parameter(torch.tensor([4, 1, 0.4, 9], dtype=torch.float64))
    elif name == "a level's balance":
        criterion.balance[1] = learned = nn.Parameter(torch.ones(1))
    elif name == "anchors":
        criterion.anchors = learned = nn.Parameter(criterion.anchors.clone())
    else:
        criterion.hyp[name] = learned = nn.Parameter(torch.tensor([0.3]))
    assert_agrees(criterion, logits(), targets, learned)


def test_a_positive_weight_for_each_class_and_its_gradient(criterion):
    levels, targets = [level.double() for level in logits()], random_targets(6, 2, 3)
    criterion.BCEcls.pos_weight = weights = torch.tensor([0.5, 1, 7])
    assert_agrees(criterion, logits(), targets)

    def loss(weights):
        return ops.detection_loss(levels, targets, criterion.anchors, ops.LossOptions(cls_pw=weights))[0]

    assert torch.autograd.gradcheck(loss, weights.double().requires_grad_())


def test_the_fused_head_gives_a_learnable_gain_its_gradient():
    gain = nn.Parameter(torch.tensor(0.05))
    head = [torch.randn(2, 4, 4, 4)], [torch.randn(8, 4, 1, 1)], [torch.randn(8)]
    loss, parts = ops.head_loss(
        *head, random_targets(6, 2, 3), torch.ones(1, 1, 2), ops.LossOptions(box=gain)
    )
    assert parts[0] > 0
    torch.testing.assert_close(torch.autograd.grad(loss, gain)[0], 2 * parts[0] / gain)


def test_a_refused_call_leaves_the_balance_alone(model):
    balance, options = torch.tensor([4, 1, 0.5]), ops.LossOptions(autobalance_level=1)
    with pytest.raises(ArgumentError, match="row 0"):
        ops.detection_loss(logits(), random_targets(2, 2, 3) + 9, model.head.anchors, options, balance)
    assert balance.tolist() == [4, 1, 0.5]
