"""Random edits of the package's code must give the same results in a patched model as in a stock one."""

import ast
import copy
import functools
import inspect
import random

import pytest
import torch

import yolo_kernels as yk
from tests.families.mutation import mutant
from tests.support.anchor_free import batch, package, scene, small_model
from yolo_kernels.families.ultralytics import scope
from yolo_kernels.families.ultralytics.swaps import nms

pytestmark = pytest.mark.filterwarnings("ignore")

_model = functools.cache(small_model)


@functools.cache
def definition(name, function):
    """The source of the function alone, inside its class if it has one."""
    tree = scope_ = ast.parse(inspect.getsource(package(name)))
    for part in function.split("."):
        scope_.body = [next(node for node in scope_.body if getattr(node, "name", None) == part)]
        scope_ = scope_.body[0]
    return "from __future__ import annotations\n" + ast.unparse(tree)


def put_in(monkeypatch, path, name, function, source):
    path.write_text(source, encoding="utf-8")
    module = package(name)
    exec(compile(source, path, "exec", dont_inherit=True), names := dict(vars(module)))
    owner, _, method = function.rpartition(".")
    monkeypatch.setattr(
        getattr(module, owner, module), method, vars(names[owner])[method] if owner else names[method]
    )


def run_loss(model, is_fused):
    preds = {
        "boxes": torch.randn(2, 64, 120, requires_grad=True),
        "scores": torch.randn(2, 3, 120, requires_grad=True),
        "feats": [torch.empty(2, 1, 8, 12), torch.empty(2, 1, 4, 6)],
    }
    model = copy.copy(model)
    model.criterion = None
    if is_fused:
        yk.patch(copy.deepcopy(model))  # which puts the swap in
    with scope.entered(is_fused):
        total, parts = model.loss(batch(), preds)
    return (
        total,
        parts,
        torch.autograd.grad(total.sum(), [preds["boxes"], preds["scores"]], allow_unused=True),
    )


def run_nms(_, is_fused):
    nms.install(module := package("utils.nms"))
    with scope.entered(is_fused):
        return [module.non_max_suppression(scene(), multi_label=choice) for choice in (False, True)]


def run_model(model, is_fused):
    model, images = copy.deepcopy(model).eval(), torch.rand(1, 3, 16, 24)
    with scope.entered(is_fused), torch.no_grad():
        return (yk.patch(model) if is_fused else model)(images)


RUNS = {"loss": run_loss, "NMS": run_nms, "head": run_model, None: run_model}


def compare(part, model, source):
    """Returns whether the code ran without an error."""
    outcomes = []
    for is_fused in (False, True):
        torch.manual_seed(0)
        try:
            outcomes.append(RUNS[part](model, is_fused))
        except Exception as error:
            outcomes.append(error)
    expected, actual = outcomes
    if isinstance(expected, Exception) or isinstance(actual, Exception):
        assert type(actual) is type(expected), (outcomes, source)
        return False
    torch.testing.assert_close(
        actual, expected, rtol=2e-3, atol=1e-3, equal_nan=True, msg=lambda text: f"{text}\n{source}"
    )
    return True


@pytest.mark.parametrize(
    ("name", "function", "count", "part"),
    [
        ("utils.loss", "v8DetectionLoss.get_assigned_targets_and_loss", 8, "loss"),
        ("utils.loss", "v8DetectionLoss.preprocess", 4, "loss"),
        ("utils.loss", "BboxLoss.forward", 5, "loss"),
        ("utils.loss", "DFLoss.__call__", 4, "loss"),
        ("utils.loss", "v8DetectionLoss.loss", 3, "loss"),
        ("utils.tal", "TaskAlignedAssigner.select_highest_overlaps", 5, "loss"),
        ("utils.tal", "TaskAlignedAssigner.select_candidates_in_gts", 5, "loss"),
        ("utils.tal", "TaskAlignedAssigner.iou_calculation", 3, "loss"),
        ("utils.nms", "non_max_suppression", 20, "NMS"),
        ("nn.modules.head", "Detect.forward", 4, "head"),
        ("nn.modules.head", "Detect._get_decode_boxes", 4, "head"),
        ("nn.modules.block", "DFL.forward", 3, "head"),
        ("nn.modules.block", "Attention.forward", 5, None),
        ("nn.modules.block", "Bottleneck.forward", 4, None),
        ("nn.tasks", "BaseModel._predict_once", 4, None),
    ],
)
def test_a_mutant_keeps_its_own_result(name, function, count, part, told, monkeypatch, tmp_path):
    rng, model, original = random.Random(function), _model(), definition(name, function)
    survivors = 0
    for index in range(1 + count):  # the first is a plain copy, which must be swapped
        source = mutant(rng, original, function) if index else original
        put_in(monkeypatch, tmp_path / f"mutant{index}.py", name, function, source)
        told.clear()
        survivors += compare(part, model, source)
        assert part is None or ("swapped" in told.get(part, ())) == (index == 0), (told, source)
    # Nearly every edit of DFL breaks a shape. Those must fail with us too.
    assert survivors > 1 or function == "DFL.forward"
