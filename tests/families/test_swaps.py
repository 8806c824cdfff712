"""What `accelerate` does to upstream's loss, target building, NMS and EMA while a program changes them."""

import copy
import functools
import inspect
import pickle
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import yolo_kernels as yk
from tests.families.copies import edited, load, source_of
from tests.support.backends import cpu_calls
from tests.support.tensors import TINY_MODEL, random_targets
from yolo_kernels.families import verdicts
from yolo_kernels.families.yolov5.swaps import nms
from yolo_kernels.runtime import target_checks

LOSS, GENERAL, TORCH_UTILS = "utils.loss", "utils.general", "utils.torch_utils"


def last_verdict(part):
    return verdicts._told[part][-1]


def criteria_of(modules, name="yolov5n", autobalance=False, nc=3, **hyp):
    model = yk.models.build(TINY_MODEL if name == "tiny" else name, nc=nc)
    model.hyp.update(hyp)
    return [module.ComputeLoss(copy.deepcopy(model), autobalance) for module in modules]


def batch_for(criterion):
    shapes = [(2, criterion.na, 4 + level, 6, 5 + criterion.nc) for level in range(criterion.nl)]
    return [torch.randn(shape, requires_grad=True) for shape in shapes], random_targets(12, 2, criterion.nc)


def compare_losses(criteria, *batch):
    """Returns the kernels that ran. The second criterion's result must be the first's."""
    levels, targets = batch or batch_for(criteria[0])
    with cpu_calls() as calls:
        results = [criterion(levels, targets) for criterion in criteria]
    results = [[*result, torch.autograd.grad(result[0], levels)] for result in results]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-7, equal_nan=True)
    return calls


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nc": 1, "obj_pw": 2, "autobalance": True},
        {"name": "yolov5n6", "fl_gamma": 1.5, "label_smoothing": 0.1},
    ],
)
def test_the_loss_is_swapped_and_says_so_once(copies, capsys, options):
    criteria = criteria_of(copies(LOSS), **options)
    assert "loss_forward" in compare_losses(criteria)
    for criterion in criteria:
        criterion.hyp.update(box=0.3, anchor_t=2.0, cls_pw=9.0)
        criterion.anchors *= 0.7  # as AutoAnchor does
    assert "loss_forward" in compare_losses(criteria)
    assert criteria[1].balance == pytest.approx(criteria[0].balance) and type(criteria[1].balance) is list
    assert capsys.readouterr().err == "yolo_kernels: loss: swapped\n"


def plain_iou(criterion):
    scope = vars(sys.modules[type(criterion).__module__])
    scope["bbox_iou"] = lambda a, b, stock=scope["bbox_iou"], **_: stock(a, b)


def first_target_alone(criterion):
    stock = type(criterion).build_targets
    type(criterion).build_targets = lambda self, p, targets: stock(self, p, targets[:1])


def larger_epsilon(criterion):
    iou = sys.modules[type(criterion).__module__].bbox_iou
    iou.__defaults__ = (*iou.__defaults__[:-1], 0.5)


CHANGES = {
    "pos_weight through .data": (lambda c: c.BCEobj.pos_weight.data.fill_(3), True),
    "smoothing and balance": (lambda c: vars(c).update(cp=0.9, cn=0.1, balance=[1, 2, 3]), True),
    "no pos_weight": (lambda c: setattr(c, "BCEcls", nn.BCEWithLogitsLoss()), True),
    "sorting": (lambda c: vars(c).update(sort_obj_iou=True, gr=0.5), True),
    "cp alone": (lambda c: setattr(c, "cp", 0.9), False),
    "gr above one": (lambda c: setattr(c, "gr", 1.5), False),
    "class weights": (lambda c: setattr(c.BCEcls, "pos_weight", torch.tensor([1.0, 2, 3])), False),
    "weight": (lambda c: setattr(c.BCEcls, "weight", torch.tensor([2.0])), False),
    "reduction": (lambda c: setattr(c.BCEcls, "reduction", "sum"), False),
    "another module": (lambda c: setattr(c, "BCEobj", nn.MSELoss()), False),
    "a function": (lambda c: setattr(c, "BCEobj", F.mse_loss), False),
    "its forward": (lambda c: setattr(c.BCEobj, "forward", F.mse_loss), False),
    "hook": (lambda c: c.BCEobj.register_forward_hook(lambda _, __, out: 2 * out), False),
    "one focal module": (
        lambda c: setattr(c, "BCEobj", sys.modules[c.__module__].FocalLoss(c.BCEobj)),
        False,
    ),
    "IoU": (plain_iou, False),
    "IoU's defaults": (larger_epsilon, False),
    "build_targets": (first_target_alone, False),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_criterion_changed_during_training(copies, name):
    (change, is_swapped), criteria = CHANGES[name], criteria_of(copies(LOSS))
    assert "loss_forward" in compare_losses(criteria)
    for criterion in criteria:
        change(criterion)
    calls = compare_losses(criteria)
    assert ("loss_forward" if is_swapped else "build_targets") in calls
    assert (last_verdict("loss") == "swapped") == is_swapped


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (nn.BCEWithLogitsLoss, "forward"),
        (F, "binary_cross_entropy_with_logits"),
        (torch, "binary_cross_entropy_with_logits"),
        (torch, "atan"),
        (torch.Tensor, "sigmoid"),
        (torch.Tensor, "__pow__"),
    ],
)
def test_a_patch_of_torch_keeps_its_effect_on_the_loss(copies, monkeypatch, owner, name):
    criteria, stock = criteria_of(copies(LOSS), "tiny"), getattr(owner, name)
    with monkeypatch.context() as patching:
        compare_losses(criteria)
        patching.setattr(owner, name, functools.wraps(stock)(lambda *a, **k: 0.5 * stock(*a, **k)))
        assert "loss_forward" not in compare_losses(criteria)
    assert "loss_forward" in compare_losses(criteria)


@pytest.mark.parametrize("name", ["balance", "box", "anchors", "pos_weight"])
def test_a_learnable_setting_gets_its_gradient(copies, name):
    criteria, gradients = criteria_of(copies(LOSS)), []
    batch = batch_for(criteria[0])
    for criterion in criteria:
        holder = {"box": criterion.hyp, "pos_weight": criterion.BCEobj._buffers}.get(name, vars(criterion))
        holder[name] = torch.as_tensor(holder[name]).clone().requires_grad_()
        try:
            gradients.append(torch.autograd.grad(criterion(*batch)[0], holder[name]))
        except RuntimeError as error:  # torch has no derivative for `pos_weight`
            gradients.append(torch.tensor(len(str(error))))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("nc", "row"),
    [
        (3, [0, -1, 0, 0, 0, 0]),
        (3, [-1, -1, 0.5, 0.5, 0.3, 0.3]),
        (3, [0.5, 1.5, 0.5, 0.5, 0.3, 0.3]),
        (3, [0, 1, 0.5, 0.5, -0.3, 0.3]),
        (3, [0, 1, 0.5, 0.5, torch.nan, 0.3]),
        (3, [9, 9, 0.5, 0.5, 1e-4, 1e-4]),
        (1, [0, 7, 0.5, 0.5, 0.3, 0.3]),
    ],
)
def test_odd_targets_that_upstream_takes(copies, nc, row):
    criteria = criteria_of(copies(LOSS), autobalance=True, nc=nc)
    levels, targets = batch_for(criteria[0])
    compare_losses(criteria, levels, torch.cat([targets, torch.tensor([row])]))
    assert criteria[1].balance == pytest.approx(criteria[0].balance)


def test_a_bad_row_that_a_gpu_reports_late_goes_to_upstream_in_the_same_call(copies, monkeypatch):
    monkeypatch.setattr(target_checks._cpu, "status", target_checks.Status(deferred=False))
    target_checks._cpu.status.deferred = True
    criteria = criteria_of(copies(LOSS), nc=1)
    levels, targets = batch_for(criteria[0])
    odd = torch.cat([targets, torch.tensor([[0.5, 0, 0.5, 0.5, 0.3, 0.3]])])
    compare_losses(criteria, levels, odd)
    assert last_verdict("loss").endswith("one of the targets")
    yk.ops.detection_loss(levels, odd, criteria[0].anchors)
    with pytest.raises(ValueError, match="an earlier call's targets"):
        criteria[1](levels, targets)


def test_bad_targets_raise_upstreams_error_and_infinite_logits_give_its_loss(copies):
    criteria = criteria_of(copies(LOSS))
    levels, targets = batch_for(criteria[0])
    with pytest.raises(IndexError):
        criteria[1](levels, torch.tensor([[0, 7, 0.5, 0.5, 0.3, 0.3]]))
    levels[0].data[..., 0] = torch.inf
    compare_losses(criteria, levels, targets)
    assert criteria[1](p=levels, targets=targets)[0].isfinite()


def test_an_edited_call_gets_fused_targets_that_it_may_change(copies, capsys):
    source = edited(LOSS, "iou = bbox_iou(", "tbox[i][:, :2] -= 0.1; iou = bbox_iou(")
    assert compare_losses(criteria_of(copies(LOSS, source))) == ["build_targets"]
    assert capsys.readouterr().err.splitlines() == [
        "yolo_kernels: loss: left as written, since its code, or code that it calls, is not a known version",
        "yolo_kernels: target building: swapped",
    ]


def test_a_loss_that_replaces_the_swapped_one_is_not_called_swapped(copies):
    criteria = criteria_of(copies(LOSS))
    compare_losses(criteria)
    type(criteria[1]).__call__ = type(criteria[0]).__call__
    assert compare_losses(criteria) == ["build_targets"]
    assert last_verdict("loss").startswith("left as written")


@pytest.mark.parametrize("overlap", [False, True])
def test_segmentations_targets(copies, overlap):
    model = yk.models.build("yolov5n", nc=3)
    model.head.nm = 0
    criteria = [module.ComputeLoss(model, overlap=overlap) for module in copies("utils.segment.loss")]
    batch = batch_for(criteria[0])
    with cpu_calls() as calls:
        torch.testing.assert_close(
            *(criterion.build_targets(*batch) for criterion in criteria), rtol=0, atol=0
        )
    assert calls == ["build_targets"]


def scene():
    return torch.rand(1, 200, 8) * torch.tensor([100, 100, 40, 40, 1, 1, 1, 1])


def compare_boxes(modules, prediction, *arguments, **options):
    """Whether it was swapped."""
    results = [module.non_max_suppression(prediction, *arguments, **options) for module in modules]
    torch.testing.assert_close(*results)
    assert results[0][0].requires_grad == results[1][0].requires_grad
    return last_verdict("NMS") == "swapped"


def test_nms_takes_the_functions_own_defaults(copies):
    modules = copies(GENERAL, edited(GENERAL, "max_det=300", "max_det=3"))
    with cpu_calls() as calls:
        assert compare_boxes(modules, scene(), 0.3, agnostic=True)
    assert "nms" in calls
    for module in modules:
        module.non_max_suppression.__defaults__ = (0.8, *module.non_max_suppression.__defaults__[1:-2], 99, 0)
    assert compare_boxes(modules, scene())
    for module in modules:
        module.non_max_suppression.__code__ = (lambda prediction, *_: [prediction]).__code__
        module.non_max_suppression.__defaults__ = None
    assert not compare_boxes(modules, scene())


@pytest.mark.parametrize(
    "options", [{"max_det": None}, {"max_det": -2}, {"classes": [0, 80]}, {"classes": []}]
)
def test_nms_arguments_that_upstream_takes(copies, options):
    compare_boxes(copies(GENERAL), scene(), **options)


def test_nms_inputs_that_only_upstream_reproduces(copies):
    modules = copies(GENERAL)
    assert not compare_boxes(modules, scene().double())
    assert not compare_boxes(modules, scene().requires_grad_())
    far_apart = torch.tensor([[[7780, 7780, 20, 20, 0.9, 1, 0], [100, 100, 20, 20, 0.8, 0, 1]]])
    assert not compare_boxes(modules, far_apart)
    with pytest.raises(AssertionError, match="Invalid IoU"):
        modules[1].non_max_suppression(scene(), iou_thres=2)


@pytest.mark.parametrize(("width", "threshold"), [(6, 0.6), (5, 0.5), (7, 0.7), (1, 0.1)])
def test_an_iou_that_equals_the_threshold(copies, width, threshold):
    pair = torch.tensor([[[50, 50, 10, 10, 0.9, 1], [50, 50, width, 10, 0.8, 1]]])
    assert compare_boxes(copies(GENERAL), pair, iou_thres=threshold)


def test_importers_get_the_swap_and_a_saved_reference_does_not(copies, tmp_path, monkeypatch):
    module, script = load(tmp_path, GENERAL, source_of(GENERAL)), types.ModuleType("script")
    script.non_max_suppression = script.saved = stock = module.non_max_suppression
    monkeypatch.setitem(sys.modules, "script", script)
    nms.install(module)
    swapped = script.non_max_suppression
    assert script.saved is stock is not swapped is module.non_max_suppression
    assert pickle.loads(pickle.dumps(swapped)) is copy.deepcopy(swapped) is swapped
    assert (swapped.__name__, swapped.__doc__) == (stock.__name__, stock.__doc__)
    assert inspect.signature(swapped) == inspect.signature(stock)
    assert inspect.getsource(swapped) == inspect.getsource(stock)


@pytest.mark.filterwarnings("ignore")
def test_a_swap_can_be_compiled(copies):
    stock, swapped = (module.non_max_suppression for module in copies(GENERAL))
    prediction = scene()
    for function in (swapped, lambda x: swapped(x)):
        torch.testing.assert_close(torch.compile(function, backend="eager")(prediction), stock(prediction))


def compare_averages(modules, model, wrap=lambda model: model):
    """Whether it was swapped."""
    averages = [module.ModelEMA(wrap(model), tau=2) for module in modules]
    for _ in range(2):
        for parameter in model.parameters():
            parameter.data.mul_(1.5)
        for average in averages:
            average.update(wrap(model))
        torch.testing.assert_close(*(average.ema.state_dict() for average in averages))
    assert averages[1].updates == 2
    return last_verdict("EMA") == "swapped"


def test_ema_is_one_operator_and_follows_the_weights_across_validation(copies):
    model = yk.models.build(TINY_MODEL)
    averages = [module.ModelEMA(model, tau=2) for module in copies(TORCH_UTILS)]
    for _ in range(2):
        model(torch.rand(2, 3, 16, 16))
        for average in averages:
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                average.update(model)
        assert [event.name for event in profile.events() if event.cpu_parent is None] == [
            "aten::_foreach_lerp_"
        ]
        torch.testing.assert_close(*(average.ema.state_dict() for average in averages), rtol=2e-3, atol=1e-6)
        with torch.inference_mode():
            for average in averages:
                average.ema.half().float()


def test_ema_calls_an_edited_de_parallel(copies):
    source = edited(TORCH_UTILS, "model.module if is_parallel(model) else model", "model[1]")
    assert compare_averages(copies(TORCH_UTILS, source), nn.Linear(3, 3), lambda model: ["wrapper", model])


def test_ema_of_tied_and_half_weights(copies):
    modules, layer = copies(TORCH_UTILS), nn.Linear(3, 3)
    assert not compare_averages(modules, nn.Sequential(layer, layer))
    assert not compare_averages(modules, layer.half())


def test_a_verdict_is_printed_when_it_changes_and_never_floods(copies, capsys):
    for verdict in "aabababcc":
        verdicts.tell("part", verdict)
    lines = [line.removeprefix("yolo_kernels: part: ") for line in capsys.readouterr().err.splitlines()]
    assert [line[0] for line in lines] == list("abac") and "it varies" in lines[2]
