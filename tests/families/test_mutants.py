"""Random edits of upstream's code must give the same results under `accelerate` as without it."""

import copy
import random

import pytest
import torch

import yolo_kernels as yk
from tests.families.copies import source_of
from tests.families.mutation import mutant
from tests.support.backends import cpu_calls
from tests.support.tensors import random_targets
from yolo_kernels.families import verdicts

MODEL = {
    "nc": 3,
    "depth_multiple": 1,
    "width_multiple": 1,
    "anchors": [[4, 6, 8, 5], [12, 16, 20, 14]],
    "backbone": [
        [-1, 1, "Conv", [16, 3, 2]],
        [-1, 1, "C3", [16]],
        [-1, 1, "Conv", [16, 3, 2]],
        [-1, 1, "SPPF", [16, 3]],
    ],
    "head": [
        [[-1, 2], 1, "Concat", [1]],
        [-1, 1, "C3", [16, False]],
        [[1, 5], 1, "Detect", ["nc", "anchors"]],
    ],
}


def run_loss(module):
    model, results = yk.models.build(MODEL), []
    for gamma in (0.0, 1.5):
        model.hyp.update(fl_gamma=gamma, label_smoothing=0.1)
        levels = [torch.randn(2, 2, side, side + 1, 8, requires_grad=True) for side in (8, 4)]
        loss, parts = module.ComputeLoss(model)(levels, random_targets(30, 2, 3))
        results += [loss, parts, torch.autograd.grad(loss, levels)]
    return results


def run_nms(module):
    scene = torch.rand(1, 200, 8) * torch.tensor([100, 100, 40, 40, 1, 1, 1, 1])
    options = {}, {"multi_label": True, "classes": [0, 2], "max_det": 20}
    return [module.non_max_suppression(scene.clone(), **chosen) for chosen in options]


def run_ema(module):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    average = module.ModelEMA(model, tau=2)
    for _ in range(2):
        model(torch.rand(4, 3))
        model[0].weight.data += 1
        average.update(model)
    return average.updates, average.ema.state_dict()


def run_model(module):
    model, images = module.Model(copy.deepcopy(MODEL)), torch.rand(2, 3, 16, 24)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.reset_running_stats()  # the constructor ran a blank image, which left rounding noise
    levels = model(images)
    loss = sum((level * torch.rand(level.shape)).mean() for level in levels)
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    with torch.no_grad():
        return levels, gradients, model.eval()(images), model.state_dict()


RUNS = {
    "utils.loss": run_loss,
    "utils.general": run_nms,
    "utils.torch_utils": run_ema,
    "models.yolo": run_model,
}


def compare(copies, name, source):
    """Returns whether the code ran without an error, and the kernels that ran under `accelerate`."""
    outcomes = []
    for module in copies(name, source):
        verdicts._told.clear()
        torch.manual_seed(0)
        with cpu_calls() as calls:
            try:
                outcomes.append(RUNS[name](module))
            except Exception as error:
                outcomes.append(error)
    expected, actual = outcomes
    edit = sorted(set(source.splitlines()) - set(source_of(name).splitlines()))
    if isinstance(expected, Exception) or isinstance(actual, Exception):
        # A fused block saves fewer tensors, so an in-place edit may spoil only stock's backward pass.
        is_spoiled = name == "models.yolo" and "modified by an inplace operation" in str(expected)
        assert is_spoiled or type(actual) is type(expected), (outcomes, edit)
    else:
        torch.testing.assert_close(
            actual, expected, rtol=2e-3, atol=2e-4, equal_nan=True, msg=lambda text: f"{text}\n{edit}"
        )
    return not isinstance(expected, Exception), set(calls)


@pytest.mark.parametrize(
    ("name", "part", "kernels"),
    [
        ("utils.loss", "loss", {"loss_forward", "loss_backward"}),
        ("utils.general", "NMS", {"nms"}),
        ("utils.torch_utils", "EMA", set()),
        ("models.yolo", None, {"predict", "pool_backward"}),
    ],
)
def test_unmutated_code_is_swapped(copies, name, part, kernels):
    has_run, calls = compare(copies, name, source_of(name))
    assert has_run and kernels <= calls
    assert part is None or verdicts._told[part] == ["swapped"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "function", "count", "part"),
    [
        ("utils.loss", "ComputeLoss.__call__", 25, "loss"),
        ("utils.loss", "ComputeLoss.build_targets", 20, "target building"),
        ("utils.loss", "bbox_iou", 20, "loss"),
        ("utils.loss", "FocalLoss.forward", 8, None),
        ("utils.general", "non_max_suppression", 30, "NMS"),
        ("utils.general", "xywh2xyxy", 8, "NMS"),
        ("utils.torch_utils", "ModelEMA.update", 12, "EMA"),
        ("models.yolo", "Detect.forward", 14, "head"),
        ("models.yolo", "Detect._make_grid", 6, "head"),
        ("models.yolo", "BaseModel._forward_once", 6, None),
        *(("models.yolo", f"{block}.forward", 6, None) for block in ("Conv", "Bottleneck", "C3", "SPPF")),
    ],
)
def test_a_mutant_keeps_its_own_result(copies, name, function, count, part):
    rng, survivors = random.Random(function), 0
    for _ in range(count):
        has_run, calls = compare(copies, name, mutant(rng, source_of(name), function))
        survivors += has_run
        # Many edits change nothing on these inputs. They must not be swapped either.
        assert (
            calls.isdisjoint(("decode", "predict"))
            if part == "head"
            else "swapped" not in verdicts._told.get(part, ())
        )
        if has_run and part == "loss":
            assert "build_targets" in calls
    assert survivors > 0
