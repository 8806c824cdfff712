"""Runs an adapter beside one version of upstream's function, on inputs that tell the versions apart.

Each check takes the version and a guess at its traits, and raises if the adapter does not reproduce it.
"""

import ast
import copy
import inspect
import itertools
import re
import textwrap
import types
from unittest import mock

import torch
import torchvision
from torch import nn

from tests.support.backends import cpu_calls
from tests.support.tensors import random_targets
from yolo_kernels.families.swapping import Swap
from yolo_kernels.families.yolov5 import head, versions
from yolo_kernels.families.yolov5.swaps import ema, loss, nms, targets


def _swapped(stock, traits, adapter):
    role = types.SimpleNamespace(match=lambda _: traits)
    return Swap(stock, "parity", role, adapter)


def _same(ours, theirs, **tolerances):
    torch.testing.assert_close(ours, theirs, **tolerances)
    assert _containers(ours) == _containers(theirs)


def _containers(value):
    return (type(value), *map(_containers, value)) if isinstance(value, list | tuple) else None


def _criterion(kind, nc=3, **settings):
    criterion = kind()
    vars(criterion).update(
        nl=3,
        na=2,
        nc=nc,
        anchors=0.2 * 20 ** torch.linspace(0, 1, 12).view(2, 3, 2).transpose(0, 1).flip(0),
        device=torch.device("cpu"),
        hyp={"box": 0.07, "obj": 0.8, "cls": 0.4, "anchor_t": 3.5},
        balance=[3.0, 1.0, 0.5],
        autobalance=False,
        ssi=1,
        gr=1.0,
        cp=0.95,
        cn=0.05,
        sort_obj_iou=False,
        BCEcls=nn.BCEWithLogitsLoss(pos_weight=torch.tensor([0.7])),
        BCEobj=nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1.3])),
    )
    vars(criterion).update(settings)
    return criterion


def _batch(rows, nc=3):
    """With many shared cells, and with centres on and beyond the edges."""
    boxes = random_targets(rows, 2, nc)
    boxes[:6, 2:4] = torch.tensor([[0, 0], [1, 1], [0.5, 0.5], [1.02, 0.25], [-0.02, 0.75], [0.125, 1]])[
        :rows
    ]
    return [(2 * torch.randn(2, 2, side, side + 2, 5 + nc)).requires_grad_() for side in (8, 4, 2)], boxes


def check_targets(kind, traits):
    ours = _swapped(kind.build_targets, traits, targets.build_targets)
    for rows, overlap in itertools.product((0, 1, 300), (False, True)):
        criterion, batch = _criterion(kind, overlap=overlap), _batch(rows)
        with cpu_calls() as calls:
            _same(ours(criterion, *batch), criterion.build_targets(*batch), rtol=0, atol=0)
        assert calls


def check_loss(kind, traits):
    """Target building has its own check, so both sides use ours. An old version's no longer runs."""
    matching = versions.TargetTraits(has_masks=False)
    kind.build_targets = lambda *arguments: targets.build_targets(matching, None, *arguments)
    ours = _swapped(kind.__call__, traits, loss.loss)
    settings = [{}, {"sort_obj_iou": True}, {"gr": 0.6, "autobalance": True}, {"nc": 1}]
    for options, rows in itertools.product(settings, (0, 1, 300)):
        (levels, boxes), results = _batch(rows, options.get("nc", 3)), []
        for call in (kind.__call__, ours):
            criterion = _criterion(kind, **options)
            with cpu_calls() as calls, mock.patch.object(versions.TARGETS, "match", lambda _: matching):
                total, parts = call(criterion, levels, boxes)
            results.append([total, parts, torch.autograd.grad(total, levels), criterion.balance])
        assert "loss_forward" in calls
        _same(*results, rtol=1e-4, atol=2e-7)


def check_focal_loss(kind, _):
    module, logits, wanted = kind(), 4 * torch.randn(50, 3), torch.rand(50, 3)
    module.loss_fcn, module.alpha, module.reduction = nn.BCEWithLogitsLoss(reduction="none"), 0.25, "mean"
    for module.gamma in (0.5, 2.0):
        _same(
            module(logits, wanted),
            torchvision.ops.sigmoid_focal_loss(logits, wanted, 0.25, module.gamma, "mean"),
        )


def check_nms(stock, traits):
    ours, parameters = _swapped(stock, traits, nms.suppress), inspect.signature(stock).parameters
    assert list(parameters) == list(inspect.signature(nms.non_max_suppression).parameters)[: len(parameters)]

    def compare(prediction, wrap=lambda prediction: prediction, **options):
        if options.keys() <= parameters.keys():
            given = prediction.clone(), prediction.clone()
            with cpu_calls() as calls:
                _same(ours(wrap(given[0]), **options), stock(wrap(given[1]), **options), rtol=0, atol=0)
            _same(*given, rtol=0, atol=0)
            assert calls

    # On a grid of eighths, upstream's shift rounds nothing.
    scene = torch.rand(2, 900, 10)
    scene[..., :4] = (scene[..., :4] * torch.tensor([4000, 4000, 500, 500])).round() / 8
    labels = [torch.tensor([[1, 50, 50, 1, 20.0]]), torch.zeros(0, 5)]
    for options in (
        {},
        {"conf_thres": 0.1, "iou_thres": 0.2, "multi_label": True},
        {"agnostic": True, "classes": [0, 2], "labels": labels},
        {"max_det": 7},
        {"nm": 2},
        {"conf_thres": 1.0},
    ):
        compare(scene, **options)
    if traits.takes_tuple:
        compare(scene, lambda prediction: (prediction, None))

    # The 30,000th best candidate takes part, and the next does not.
    crowd = torch.tensor([50, 50, 20, 20, 1, 1.0]).repeat(1, 30001, 1)
    crowd[0, :, 4], crowd[0, -2:, 0] = torch.linspace(1, 0.5, 30001), torch.tensor([200, 400])
    compare(crowd)
    # Boxes of two classes meet when they are the shift apart.
    far = 100 + traits.class_offset
    pair = torch.tensor([[[far, far, 20, 20, 0.9, 1, 0], [100, 100, 20, 20, 0.8, 0, 1]]])
    assert len(stock(pair.clone())[0]) == 1
    compare(pair)
    compare(torch.tensor([[[50, 50, 20, far, 0.9, 1]]]))


def check_ema(kind, traits):
    model, results = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3)), []
    scope = inspect.unwrap(kind.update).__globals__
    scope.pop("de_parallel", None), scope.pop("is_parallel", None)
    scope["de_parallel" if traits.has_de_parallel else "is_parallel"] = lambda wrapper: wrapper.module
    averages = [
        types.SimpleNamespace(ema=copy.deepcopy(model), updates=2, decay=lambda n: 1 - 1 / n) for _ in "ab"
    ]
    for tensor in model.state_dict().values():
        tensor.copy_(9 * torch.rand(tensor.shape))
    wrapper = types.SimpleNamespace(module=model)
    for update, average in zip(
        (lambda *both: ema.update(traits, kind.update, *both), kind.update), averages, strict=True
    ):
        assert update(average, wrapper) is None
        results.append([average.updates, average.ema.state_dict()])
    _same(*results)


def _head(kind, traits):
    module, anchors = kind(), 1 + 5 * torch.rand(2, 3, 2)
    module.nl, module.na, module.nc, module.no, module.stride = 2, 3, 2, 7, torch.tensor([8.0, 12.0])
    module.inplace, module.export, module.dynamic, module.onnx_dynamic = True, False, False, False
    module.m, module.grid = nn.ModuleList(nn.Conv2d(4, 21, 1) for _ in range(2)), [torch.zeros(1)] * 2
    module.register_buffer("anchors", anchors)
    if traits.anchors == "cached":
        module.anchor_grid = [torch.zeros(1)] * 2
    else:
        module.register_buffer("anchor_grid", 11 * anchors.view(2, 1, 3, 1, 1, 2))
    return module


def check_head(kind, traits):
    stock = _head(kind, traits)
    ours = copy.deepcopy(stock)
    head.switch_on(ours)

    def compare(change, height=4, kernel_runs=True, **tolerances):
        features, results = [3 * torch.randn(2, 4, height // step, 6) for step in (1, 2)], []
        for module in (stock, ours):
            change(module)
            given = [x.to(module.anchors.dtype) for x in features]
            with (
                cpu_calls() as calls,
                torch.no_grad(),
                mock.patch.object(head, "head_traits", lambda _: traits),
            ):
                output = module(given)
            results.append([output, given, module.grid, module.anchor_grid])
            assert all(level.is_contiguous() for level in given)
        _same(*results, **tolerances)
        assert bool(calls) == kernel_runs

    compare(nn.Module.train, kernel_runs=False)
    compare(nn.Module.eval)
    compare(lambda module: module.anchors.mul_(2))  # the cached anchors are now stale
    compare(nn.Module.eval, height=6)
    for inplace in (False, True):
        with torch.autocast("cpu"):
            compare(lambda module, inplace=inplace: setattr(module, "inplace", inplace), rtol=0.05, atol=0.3)
    compare(nn.Module.half, height=8, rtol=0.01, atol=0.1)
    compare(lambda module: setattr(module.float(), "export", True), kernel_runs=traits.has_export)


def check_keeps_no_state(function):
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
        assert not isinstance(node, ast.Global | ast.Nonlocal)
        assert not (isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load))


def check_model_loop(kind, _):
    model, seen = kind(), []
    model.model, model.save = [], [0, 1]
    for index, source in enumerate((-1, -1, 0, [-1, 1])):
        layer = mock.Mock(i=index, f=source, side_effect=lambda x, i=index: seen.append(x) or (i,))
        model.model.append(layer)
    assert model.forward("images") == (3,)
    assert seen == ["images", (0,), (0,), [(2,), (1,)]]
    for function in filter(inspect.isfunction, vars(kind).values()):
        check_keeps_no_state(function)


def check_block(kind, _):
    """A block is never swapped, so we only read it. It may call torch and its children, and store nothing."""
    (function,) = (getattr(kind, name) for name in vars(kind) if "forward" in name)
    check_keeps_no_state(function)
    text = inspect.getsource(inspect.getmodule(function))
    assert text.count("def ") == 1 and "#" not in text and "import time" not in text, (
        "it calls more than torch"
    )
    for node in ast.walk(ast.parse(text)):
        assert not (isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)), (
            "it writes to an item"
        )
        if isinstance(node, ast.Attribute):
            assert not re.search(r"_$|rand|dropout|^append|^apply", node.attr), f"it uses {node.attr}"
