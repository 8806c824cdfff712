"""What `accelerate` does to upstream's functions. Each test gets its own, perhaps edited, copy."""

import inspect
import math
import sys
import types

import pytest
import torch
from torch import nn

import yolo_kernels as yk
from tests.support.backends import cpu_calls
from tests.support.tensors import random_targets
from yolo_kernels.families.yolov5.swaps import ema, loss, nms, verdicts


@pytest.fixture
def fresh(upstream, monkeypatch):
    """Gives a module twice over: as written, and with a swap installed."""
    monkeypatch.setattr(verdicts, "_told", set())

    def load(name, swap, names, edit=("", "")):
        module, copies = upstream(name), []
        source = "\n".join(inspect.getsource(vars(module)[name]) for name in names)
        assert edit[0] in source
        for _ in range(2):
            copies.append(types.ModuleType(module.__name__))
            vars(copies[-1]).update(vars(module), math=math)
            exec(source.replace(*edit), vars(copies[-1]))
        monkeypatch.setitem(sys.modules, "swapped_copy", copies[1])
        swap.install(copies[1])
        return copies

    return load


LOSS = "utils.loss", loss, ["bbox_iou", "FocalLoss", "ComputeLoss"]


def compare_losses(criteria, model):
    """Whether the second criterion ran the kernel. Its result must be the first's either way."""
    levels = [torch.randn(2, 3, 4 + i, 6, 5 + model.nc, requires_grad=True) for i in range(model.head.nl)]
    targets = random_targets(12, 2, model.nc)
    with cpu_calls() as calls:
        results = [criterion(levels, targets) for criterion in criteria]
    torch.testing.assert_close(
        *([*result, torch.autograd.grad(result[0], levels)] for result in results), rtol=1e-4, atol=1e-7
    )
    return "loss_forward" in calls


@pytest.mark.parametrize(
    ("name", "nc", "hyp", "autobalance"),
    [
        ("yolov5n", 80, {}, False),
        ("yolov5n", 1, {"obj_pw": 2}, True),
        ("yolov5n6", 3, {"fl_gamma": 1.5, "label_smoothing": 0.1}, True),
    ],
)
def test_the_loss_is_swapped_and_says_so_once(fresh, capsys, name, nc, hyp, autobalance):
    model = yk.models.build(name, nc=nc)
    model.hyp.update(hyp)
    criteria = [module.ComputeLoss(model, autobalance) for module in fresh(*LOSS)]
    state = torch.get_rng_state()
    with torch.inference_mode():
        for criterion in criteria:
            type(criterion)(model)([torch.zeros(1, 3, 2, 2, 5 + nc)] * model.head.nl, torch.zeros(0, 6))
    assert torch.equal(torch.get_rng_state(), state)
    assert compare_losses(criteria, model)
    model.hyp.update(box=0.3, anchor_t=2.0, cls_pw=9.0)
    model.head.anchors *= 0.7  # as AutoAnchor does
    assert compare_losses(criteria, model)
    assert capsys.readouterr().err == "yolo_kernels: loss: swapped\n"


@pytest.mark.parametrize(
    "edit",
    [
        ("CIoU=True", "GIoU=True"),
        ("g = 0.5", "g = 1"),
        ("(1.0 - iou).mean()", "(1.0 - iou * iou).mean()"),
        ("if n:", "if n and n < 1000:"),
        ("iou = iou.detach().clamp(0)", "iou = iou.clamp(0)"),
        ("v * alpha", "v"),
        ("lcls *= self.hyp['cls']", "lcls *= self.hyp['cls'] * getattr(self, 'ramp', 1)"),
    ],
    ids=lambda edit: edit[1],
)
def test_an_edited_loss_keeps_its_own_result(fresh, capsys, edit):
    model = yk.models.build("yolov5n", nc=3)
    assert not compare_losses([module.ComputeLoss(model) for module in fresh(*LOSS, edit)], model)
    assert "loss: left as written" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "is_swapped"),
    [
        (lambda criterion: criterion.BCEobj.pos_weight.fill_(3), True),
        (lambda criterion: vars(criterion).update(cp=0.9, cn=0.1, balance=[1, 2, 3]), True),
        (lambda criterion: setattr(criterion, "cp", 0.9), False),
        (lambda criterion: setattr(criterion.BCEcls, "pos_weight", torch.tensor([1.0, 2, 3])), False),
        (lambda criterion: setattr(criterion, "BCEobj", nn.MSELoss()), False),
    ],
)
def test_a_criterion_changed_during_training(fresh, change, is_swapped):
    model = yk.models.build("yolov5n", nc=3)
    criteria = [module.ComputeLoss(model) for module in fresh(*LOSS)]
    assert compare_losses(criteria, model)
    for criterion in criteria:
        change(criterion)
    assert compare_losses(criteria, model) == is_swapped


@pytest.mark.parametrize(
    ("edit", "is_swapped"),
    [
        (("", ""), True),
        (("max_det=300", "max_det=3"), True),
        (("merge = False", "merge = True"), False),
        (("max_nms = 30000", "max_nms = 1000"), False),
        (("x[:, 5:] *= x[:, 4:5]", "pass"), False),
    ],
)
def test_nms(fresh, edit, is_swapped):
    prediction = torch.rand(1, 200, 8) * torch.tensor([100, 100, 40, 40, 1, 1, 1, 1])
    with cpu_calls() as calls:
        modules = fresh("utils.general", nms, ["non_max_suppression"], edit)
        torch.testing.assert_close(
            *(module.non_max_suppression(prediction, 0.3, agnostic=True) for module in modules)
        )
    assert ("nms" in calls) == is_swapped


@pytest.mark.parametrize(("edit", "is_swapped"), [(("", ""), True), (("v *= d", "v *= d * d"), False)])
def test_ema_follows_the_weights_across_validation(fresh, edit, is_swapped):
    model, images = yk.patch(yk.models.build("yolov5n")), torch.rand(2, 3, 64, 64)
    averages = [
        module.ModelEMA(model, tau=2) for module in fresh("utils.torch_utils", ema, ["ModelEMA"], edit)
    ]
    yk.unpatch(averages[0].ema)
    for _ in range(2):
        model(images)
        for parameter in model.parameters():
            parameter.data.mul_(1.1)
        for average in averages:
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                average.update(model)
        assert (sum(event.cpu_parent is None for event in profile.events()) < 20) == is_swapped
        torch.testing.assert_close(*(average.ema.state_dict() for average in averages), rtol=2e-3, atol=1e-6)
        with torch.inference_mode():
            torch.testing.assert_close(
                *(average.ema(images)[0] for average in averages), rtol=1e-2, atol=1e-3
            )
            for average in averages:
                average.ema.half().float()
    assert averages[1].updates == 2
