import copy

import pytest
import torch
from torch import nn

import yolo_kernels as yk
from tests.support.backends import cpu_calls
from tests.support.tensors import random_targets


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def predictions(model, device="cpu"):
    grids = [(128 // int(stride), 192 // int(stride)) for stride in model.stride]
    return [(2 * torch.randn(3, 3, *grid, 5 + model.nc)).to(device).requires_grad_() for grid in grids]


@pytest.mark.parametrize(
    ("name", "nc", "hyp", "attributes"),
    [
        ("yolov5n", 80, {}, {}),
        ("yolov5n", 1, {"obj_pw": 1.4, "anchor_t": 3.0}, {"gr": 0.5}),
        ("yolov5n", 5, {"fl_gamma": 1.5, "label_smoothing": 0.1, "cls_pw": 0.7}, {"sort_obj_iou": True}),
        ("yolov5n6", 3, {"box": 0.1, "obj": 0.6, "cls": 0.2}, {}),
        ("yolov5n", 3, {}, {"balance": [1.0, 2.0, 3.0]}),
    ],
    ids=["default", "one class", "focal", "four levels", "balance"],
)
def test_equals_upstream(detection_device, upstream, name, nc, hyp, attributes):
    model = yk.models.build(name, nc=nc)
    model.hyp.update(hyp)
    theirs, ours = (
        upstream("utils.loss").ComputeLoss(model),
        yk.ComputeLoss(copy.deepcopy(model).to(detection_device)),
    )
    levels, targets, results = predictions(model), random_targets(40, 3, nc), []
    for criterion, device in ((ours, detection_device), (theirs, "cpu")):
        vars(criterion).update(attributes)
        loss, parts = criterion([level.to(device) for level in levels], targets.to(device))
        results.append((loss.cpu(), parts.cpu(), *torch.autograd.grad(loss, levels)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-8)


def test_autobalance_equals_upstream(upstream):
    model = yk.models.build("yolov5n", nc=3)
    ours, theirs = yk.ComputeLoss(model, autobalance=True), upstream("utils.loss").ComputeLoss(model, True)
    for _ in range(5):
        levels, targets = [level - 8 for level in predictions(model)], random_targets(9, 3, 3)
        torch.testing.assert_close(ours(levels, targets), theirs(levels, targets), rtol=1e-5, atol=0)
    assert ours.balance.tolist() == pytest.approx(theirs.balance, rel=1e-5)
    assert abs(theirs.balance[0] - 4) > 1e-3


def test_gains_and_anchors_are_read_on_each_call():
    model = yk.models.build("yolov5n", nc=3)
    criterion, levels, targets = (
        yk.ComputeLoss(nn.DataParallel(model)),
        predictions(model),
        random_targets(9, 3, 3),
    )
    before = criterion(levels, targets)[1]
    model.hyp["box"] *= 2
    torch.testing.assert_close(criterion(levels, targets)[1], before * torch.tensor([2, 1, 1]))
    model.half().head.anchors *= 1000
    assert criterion(levels, targets)[1][0] == 0


def test_the_classic_model_gets_the_classic_loss():
    model = yk.models.build("yolov5n", nc=3)
    model.head.classic = True
    levels, targets = predictions(model), random_targets(9, 3, 3)
    expected = yk.ops.detection_loss(
        levels, targets, model.head.anchors, yk.ops.LossOptions(iou="giou", classic=True)
    )
    torch.testing.assert_close(yk.ComputeLoss(model)(levels, targets), expected)


def test_bad_models_and_logits():
    model = yk.models.build("yolov5n", nc=3)
    with pytest.raises(ValueError, match="3 classes, but the logits have 7 channels"):
        yk.ComputeLoss(model)([level[..., :7] for level in predictions(model)], torch.zeros(0, 6))
    with pytest.raises(ValueError, match="one anchor-based Detect head"):
        yk.ComputeLoss(nn.Linear(1, 1))
    del model.hyp["obj_pw"]
    with pytest.raises(ValueError, match=r"lacks \['obj_pw'\]"):
        yk.ComputeLoss(model)


@pytest.mark.parametrize("name", ["BCEcls", "BCEobj", "cp", "cn", "build_targets"])
def test_upstreams_attributes_that_would_do_nothing_are_refused(name):
    model = yk.models.build("yolov5n", nc=3)
    with pytest.raises(AttributeError, match=f"`{name}` would have no effect"):
        setattr(yk.ComputeLoss(model), name, 0.5)
    with pytest.raises(AttributeError, match=f"`{name}` would have no effect"):
        type("Mine", (yk.ComputeLoss,), {name: 0.5})(model)(predictions(model), random_targets(9, 3, 3))


def test_upstreams_other_attributes_take_effect(upstream):
    model = yk.models.build("yolov5n", nc=3)
    levels, targets, results = predictions(model), random_targets(9, 3, 3), []
    for criterion in (yk.ComputeLoss(model), upstream("utils.loss").ComputeLoss(model)):
        criterion.anchors, criterion.gr = 2 * criterion.anchors, 1.5
        criterion.balance, model.hyp["box"] = nn.Parameter(torch.ones(3)), nn.Parameter(torch.tensor(0.1))
        loss, parts = criterion(levels, targets)
        results.append([loss, parts, torch.autograd.grad(loss, [criterion.balance, model.hyp["box"]])])
    torch.testing.assert_close(*results, rtol=1e-4, atol=0)


def coco_batch(folder, count, side):
    cv2 = pytest.importorskip("cv2")
    paths = sorted(folder.glob("images/train2017/*.jpg"))[:count]
    pictures = [
        cv2.resize(cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2RGB), (side, side)) for path in paths
    ]
    rows = [
        [index, *map(float, line.split())]
        for index, path in enumerate(paths)
        for line in (folder / "labels/train2017" / f"{path.stem}.txt").read_text().splitlines()
    ]
    images = torch.stack([torch.from_numpy(picture) for picture in pictures]).permute(0, 3, 1, 2)
    return images.contiguous() / 255, torch.tensor(rows)


@pytest.mark.parametrize("patched", ["ours", "upstream"])
def test_real_weights_take_upstreams_training_step(upstream, data, patched):
    loaded = yk.models.load(data / "yolov5n.pt")
    stock = upstream("models.yolo").Model(copy.deepcopy(loaded.yaml))
    stock.load_state_dict(loaded.state_dict())
    stock.hyp = loaded.hyp
    model = yk.patch(loaded if patched == "ours" else copy.deepcopy(stock)).train()
    images, targets = coco_batch(data / "coco128", 8, 320)

    with cpu_calls() as calls:
        loss, parts = yk.ComputeLoss(model)(model(images), targets)
        loss.backward()
    expected, expected_parts = upstream("utils.loss").ComputeLoss(stock)(stock(images), targets)
    expected.backward()

    assert {"batch_norm_backward", "pool_backward", "loss_backward"} <= set(calls)
    torch.testing.assert_close((loss, parts), (expected, expected_parts), rtol=1e-4, atol=0)
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=1e-4, atol=1e-5)
    for (name, ours), theirs in zip(model.named_parameters(), stock.parameters(), strict=True):
        # PyTorch's own two layouts differ by this much.
        assert relative_error(ours.grad, theirs.grad) < 3e-3, name
