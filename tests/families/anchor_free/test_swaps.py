"""The package's loss, head and NMS on the fused ops, and when they run as written."""

import copy
import pickle

import pytest
import torch

import yolo_kernels as yk
from tests.known_versions import releases
from tests.known_versions.releases import assert_same
from tests.support.anchor_free import batch, package, scene, small_model
from tests.support.backends import cpu_calls
from yolo_kernels.families.ultralytics import logits, scope
from yolo_kernels.families.ultralytics.swaps import loss, nms


@pytest.mark.parametrize("check", [releases.check_loss, releases.check_nms, releases.check_network])
def test_parity(check):
    import torchvision  # noqa: F401

    check()


@pytest.mark.parametrize("is_end_to_end", [False, True])
def test_a_training_step_runs_the_kernel_and_joins_no_levels(is_end_to_end, monkeypatch):
    model = yk.patch(small_model(is_end_to_end))
    monkeypatch.setattr(logits.LazyLogits, "__missing__", None)
    monkeypatch.setattr("yolo_kernels.families.ultralytics.head.joined", None)
    with cpu_calls() as calls:
        model(batch())[0].sum().backward()
    assert sum("aligned" in name and "forward" in name for name in calls) == 1 + is_end_to_end


def _shuffle(_, labels):
    labels["batch_idx"] = labels["batch_idx"].flip(0)


LOSS_EDITS = {
    "hooks": lambda criterion, _: criterion.assigner.register_forward_hook(lambda *_: None),
    "BCE": lambda criterion, _: setattr(criterion.bce, "pos_weight", torch.tensor(3.0)),
    "eps": lambda criterion, _: setattr(criterion.assigner, "eps", 0.1),
    "bins": lambda criterion, _: criterion.proj.mul_(0.5),
    "plain number": lambda criterion, _: setattr(criterion.hyp, "box", torch.tensor(2.0)),
    "known version": lambda criterion, _: setattr(
        criterion.assigner, "iou_calculation", lambda a, b: (a[..., 2] / (1 + b[..., 2].abs())).clamp(0, 1)
    ),
    "empty": lambda _, labels: labels["bboxes"][0, 2:].zero_(),
    "order": _shuffle,
}


@pytest.mark.parametrize("cause", LOSS_EDITS)
def test_a_loss_that_we_do_not_reproduce_runs_as_written(cause, told):
    stock, labels, results = small_model(), batch(), []
    labels["batch_idx"] = (torch.arange(9) > 3).float()
    for model in (yk.patch(copy.deepcopy(stock)), stock):
        model.criterion, own = model.init_criterion(), copy.deepcopy(labels)
        LOSS_EDITS[cause](model.criterion, own)
        try:
            results.append(model(own))
        except IndexError:  # the package takes the labels to be in order
            results.append(None)
    assert_same(*results, 1e-3)
    (verdict,) = told["loss"]
    assert verdict.startswith("left as written") and cause in verdict


def test_nothing_is_swapped_outside_the_work_of_a_patched_model(told):
    loss.install(package("utils.loss"))
    nms.install(module := package("utils.nms"))
    with cpu_calls() as calls:
        small_model()(batch())
        module.non_max_suppression(scene())
    assert not calls and not told


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"return_idxs": True}, "numbers"),
        ({"max_nms": 10}, "max_nms"),
        ({"max_wh": 20}, "span"),
        ({"rotated": True, "nc": 2}, "rotated"),
    ],
)
def test_nms_that_we_do_not_reproduce_runs_as_written(options, cause, told):
    nms.install(module := package("utils.nms"))
    predictions = scene()
    expected = module.non_max_suppression(predictions, **options)
    with scope.entered(True):
        assert_same(module.non_max_suppression(predictions, **options), expected, 0)
    assert cause in told["NMS"][0]


def test_hooks_in_the_head_still_fire():
    stock, images, seen = small_model().eval(), torch.rand(1, 3, 32, 32), []
    for name in ("dfl", "cv3.0.2", ""):
        model = yk.patch(copy.deepcopy(stock))
        model.model[-1].get_submodule(name).register_forward_hook(lambda *call: seen.append(call[0]))
        for _ in range(3):
            assert_same(model(images), stock(images), 1e-3)
    assert len(seen) == 9


@pytest.mark.parametrize("is_end_to_end", [False, True])
def test_compute_loss_picks_the_task_aligned_loss(is_end_to_end):
    model, labels = small_model(is_end_to_end), batch()
    model.args.box, model.class_weights = 3.0, torch.rand(3)
    criterion, preds = pickle.loads(pickle.dumps(yk.ComputeLoss(model))), model(labels["img"])
    total, parts = model.loss(labels, preds)
    expected = total.sum(0, keepdim=True), torch.stack(list(parts.values()))
    assert_same(criterion(preds, loss.target_rows(labels)), expected)
    assert_same(criterion(preds, labels), expected)
    labels["cls"][2] = 3
    with pytest.raises(ValueError, match="row 2"):
        criterion(preds, labels)


@pytest.mark.parametrize(("is_end_to_end", "classes"), [(False, 3), (False, 1), (True, 3), (True, 1)])
def test_frozen_boxes_are_the_packages(is_end_to_end, classes):
    model, images = small_model(is_end_to_end, classes).eval(), torch.rand(2, 3, 32, 48)
    model.end2end, model.model[-1].max_det = is_end_to_end, 40
    frozen, suppress = yk.freeze(model), package("utils.nms").non_max_suppression
    with torch.no_grad():
        predictions = model(images)[0]
    assert_same(frozen(images), predictions, 1e-3)
    threshold = (predictions[..., 4] if is_end_to_end else predictions[:, 4:]).quantile(0.7).item() + 1e-5
    label = int(suppress(predictions, 0, end2end=is_end_to_end)[0][0, 5])
    for options in ({}, {"classes": [label], "max_det": 3}, {"multi_label": True, "iou_thres": 0.8}):
        expected = suppress(predictions, threshold, **options, end2end=is_end_to_end)
        assert sum(map(len, expected))
        assert_same(frozen.detect(images, threshold, **options), expected, 1e-3)
        with yk.ops.reference_only():
            assert_same(frozen.detect(images, threshold, **options), expected, 1e-3)
    assert [len(found) for found in frozen.detect(images, 0.98)] == [0, 0]


@pytest.mark.parametrize("accelerated", [yk.patch, yk.freeze])
def test_predictions_come_from_the_decode_kernel(accelerated):
    model, images = small_model().eval(), torch.rand(2, 3, 32, 48)
    with torch.no_grad():
        expected = model(images)[0]
        with cpu_calls() as calls:
            found = accelerated(model)(images)
    assert calls[-1] == "decode_distances"
    assert_same(found[0] if accelerated is yk.patch else found, expected, 1e-3)


def test_a_frozen_model_runs_none_of_its_python_again():
    frozen, images = yk.freeze(small_model()), torch.rand(1, 3, 32, 32)
    frozen(images)
    body = frozen._parts[0]
    assert body.trace_for(images) is not None


@pytest.mark.parametrize("task", ["seg", "pose", "obb"])
def test_other_heads_get_the_fused_network_and_are_refused_our_loss(task):
    stock = package("models").YOLO(f"yolo11n-{task}.yaml").model.eval()
    model, images = yk.patch(copy.deepcopy(stock)), torch.rand(1, 3, 64, 96)
    with cpu_calls() as calls, torch.no_grad():
        assert_same(model(images), stock(images), 1e-3)
    assert calls.count("pack_weight") > 50
    with pytest.raises(ValueError, match="would not train"):
        yk.ComputeLoss(model)
