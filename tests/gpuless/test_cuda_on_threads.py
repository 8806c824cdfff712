"""The CUDA kernels on host threads: their launches, and their reports of bad targets."""

import pytest
import torch

from tests.support import emulation
from tests.support.backends import running_on
from tests.support.tensors import random_targets
from yolo_kernels import ComputeLoss, models, ops
from yolo_kernels.ops.detection_loss import kernel_settings
from yolo_kernels.runtime import target_checks


def counted(step, copies=0):
    """The launches of a second call, which may run no operator but these copies.

    One `_foreach_copy_` keeps the targets, anchors and balance, for a backward pass through the reference.
    """
    with running_on("emulated"):
        step()
        before = emulation.launches()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            step()
    operators = [
        event.name
        for event in profile.events()
        if event.name.startswith("aten::")
        and not (event.cpu_parent and event.cpu_parent.name.startswith("aten::"))
    ]
    working = [name for name in operators if "empty" not in name and name not in ("aten::detach", "aten::to")]
    assert sorted(working) == ["aten::_foreach_copy_", *["aten::copy_"] * copies]
    assert not any(event.name == "aten::_to_copy" for event in profile.events())
    return emulation.launches() - before


def test_the_loss_takes_seven_launches_and_two_copies_of_an_adapting_balance():
    loss = ComputeLoss(models.build("yolov5n", nc=3), autobalance=True)
    levels = [torch.randn(2, 3, size, size, 8, requires_grad=True) for size in (8, 4, 2)]
    targets, one = random_targets(10, 2, 3), torch.ones(1)
    assert counted(lambda: torch.autograd.grad(loss(levels, targets)[0], levels, one), copies=2) == 7


def test_the_head_and_the_loss_take_ten_launches():
    head = [
        [torch.randn(shape, requires_grad=True) for _ in range(2)]
        for shape in ((2, 8, 4, 4), (8, 8, 1, 1), (8,))
    ]
    targets, anchors, balance, one = (
        random_targets(4, 2, 3),
        torch.ones(2, 1, 2),
        torch.ones(2),
        torch.ones(1),
    )

    def step():
        loss, _ = ops.head_loss(*head, targets, anchors, balance=balance)
        torch.autograd.grad(loss, [x for group in head for x in group], one)

    assert counted(step) == 10


@pytest.mark.parametrize(("topk2", "launches"), [(None, 7), (1, 8)])
def test_the_launches_of_the_task_aligned_loss(topk2, launches):
    logits = [torch.randn(2, channels, 12, requires_grad=True) for channels in (8, 3)]
    problem = *logits, random_targets(3, 2, 3), [(3, 4)], [8], ops.AlignedLossOptions(topk2=topk2)
    ones = torch.ones(3)
    assert counted(lambda: torch.autograd.grad(ops.task_aligned_loss(*problem)[0], logits, ones)) == launches


def test_the_heads_backward_scratch_hardly_grows_with_padding_or_classes():
    def scratch(rows, classes):
        """In copies of the weights."""
        features = [torch.empty(1, 128, 80, 80).expand(16, -1, -1, -1)]
        head = features, [torch.empty(3 * (5 + classes), 128, 1, 1)], [torch.empty(3 * (5 + classes))]
        problem = head, torch.zeros(rows, 6), torch.ones(1, 3, 2), kernel_settings(ops.LossOptions()), None
        return emulation.kernels().head_loss_scratch_bytes(*problem) / head[1][0].nbytes

    assert scratch(500, 1203) < scratch(5000, 1203) < 2.5


@pytest.mark.parametrize(("rows", "launches"), [(10, 5), (900, 13)])
def test_the_launches_of_nms_depend_on_shapes_alone_and_need_no_other_operator(rows, launches):
    prediction = torch.zeros(2, rows, 85)
    with running_on("emulated"):
        before = emulation.launches()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            ops.nms(prediction, multi_label=True)
    assert emulation.launches() - before == launches
    assert all("empty" in event.name for event in profile.events() if event.name.startswith("aten::"))


def test_a_deferred_report_comes_with_the_next_call_and_only_once(monkeypatch):
    status = target_checks.status_for(torch.device("cpu"))
    monkeypatch.setattr(status, "deferred", True)
    loss = ComputeLoss(models.build("yolov5n", nc=3))
    levels, targets = [torch.randn(2, 3, size, size, 8) for size in (8, 4, 2)], random_targets(10, 2, 3)
    targets[9, 0] = 1e6
    with running_on("emulated"):
        skipped = loss(levels, targets)
        with pytest.raises(ValueError, match=r"row 9 of an earlier call.*image index"):
            loss(levels, targets[:9])
        torch.testing.assert_close(loss(levels, targets[:9]), skipped)
