"""Checks the importable release of the `ultralytics` package, and lists the versions of its functions.

A check runs our code beside the package's while every version is taken to be known. If the two agree, the
versions that the check met may be added.
"""

import ast
import contextlib
import copy
import inspect
import io
import itertools
import re
import sys
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

import torch

import yolo_kernels as yk
from tests.support.anchor_free import batch, package, scene, small_model
from tests.support.backends import cpu_calls
from tests.support.datasets import STRONG, anchor_free_dataset, assert_same_data, epoch, write_dataset
from yolo_kernels.families import verdicts
from yolo_kernels.families.fingerprints import NoTraits, Role
from yolo_kernels.families.swapping import running
from yolo_kernels.families.syntax import syntax_of
from yolo_kernels.families.ultralytics import scope, versions
from yolo_kernels.families.ultralytics.recognition import reached
from yolo_kernels.families.ultralytics.swaps import dataset, loss, nms

from .catalogue import Place, Version
from .parity import check_keeps_no_state

_LOSS_CASES = [
    # End to end, rows, classes, and settings of the assigner
    (False, 9, 3, {}),
    (False, 0, 3, {}),
    (False, 30, 1, {"topk": 4, "topk2": 2, "alpha": 1.0, "beta": 2.0, "stride_val": 12}),
    (True, 9, 3, {}),
]
_NMS_CASES = [
    {},
    {"conf_thres": 0.9, "iou_thres": 0.1},
    {"conf_thres": 1.0},
    {"multi_label": True, "classes": [0, 2], "max_det": 20},
    {"agnostic": True, "nc": 2},
]


def assert_same(ours, theirs, tolerance=1e-4):
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def check_loss():
    loss.install(package("utils.loss"))
    for is_end_to_end, rows, classes, settings in _LOSS_CASES:
        model, labels = small_model(is_end_to_end, classes), batch(rows, classes)
        model.class_weights = 0.5 + torch.rand(classes) if rows % 2 else None
        model.args.box, model.args.cls, model.args.dfl = 5.0, 0.7, 2.0
        criterion, preds, results = model.init_criterion(), model(labels["img"]), []
        if settings:
            vars(criterion.assigner).update(settings)
        branches = preds.values() if is_end_to_end else [preds]
        logits = [branch[key] for branch in branches for key in ("boxes", "scores")]
        for is_on in (True, False):
            with scope.entered(is_on):
                total, parts = criterion(preds, labels)
            weighted = total @ torch.tensor([1.0, 2.0, 3.0])
            results.append((total, parts, torch.autograd.grad(weighted, logits, materialize_grads=True)))
        assert_same(*results)
    assert verdicts._told["loss"] == ["swapped"], verdicts._told["loss"]


def check_nms():
    module = package("utils.nms")
    nms.install(module)
    for options, has_torchvision in itertools.product(_NMS_CASES, (True, False)):
        predictions, results = scene(), []
        with _without_torchvision() if not has_torchvision else contextlib.nullcontext():
            for is_on in (True, False):
                with scope.entered(is_on), mock.patch("time.time", lambda: 0.0):
                    results.append((module.non_max_suppression(own := predictions.clone(), **options), own))
        assert_same(*results, tolerance=0)
    assert verdicts._told["NMS"] == ["swapped"], verdicts._told["NMS"]


@contextlib.contextmanager
def _without_torchvision():
    module = sys.modules.pop("torchvision")
    try:
        yield
    finally:
        sys.modules["torchvision"] = module


def check_network():
    """The model loop, the head, attention, and the way from a model's `loss` to its criterion."""
    for is_end_to_end in (False, True):
        stock, labels = small_model(is_end_to_end), batch()
        models = yk.patch(copy.deepcopy(stock)), stock
        for _ in range(3):  # the last one skips known code
            results = [model(labels) for model in models]
        assert_same(*results, 1e-3)
        for total, _ in results:
            total.sum().backward()
        ours, theirs = (
            torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]) for model in models
        )
        assert (ours - theirs).norm() < 3e-3 * theirs.norm()
        logits = [model(labels["img"]) for model in models]
        torch.testing.assert_close(*logits, rtol=1e-3, atol=1e-3, check_stride=True)
        for as_corners, selects in {(False, False), (True, False), (False, is_end_to_end)}:
            for model in models:
                model.eval().model[-1].xyxy, model.model[-1].max_det = as_corners, 10
                model.model[-1].end2end = selects
            with torch.no_grad(), scope.entered(True), cpu_calls() as calls:
                expected = stock(labels["img"])
                assert_same(models[0](labels["img"]), expected, 1e-3)
                assert_same(yk.freeze(stock)(labels["img"]), expected[0], 1e-3)
            assert "bind_network" in calls
    assert verdicts._told["head"] == ["swapped"], verdicts._told["head"]
    for name in ("forward", "predict", "_predict_once"):
        check_keeps_no_state(running(stock, name))


def check_data():
    dataset.install(package("data.dataset"))
    cases = [
        {},
        STRONG | {"copy_paste_mode": "mixup", "bgr": 0.5, "cache": "ram"},
        STRONG | {"mosaic": 0.0, "rect": True},
        STRONG | {"cutmix": 0.5},
        {"augment": False},
        {"augment": False, "rect": True},
    ]
    with tempfile.TemporaryDirectory() as folder:
        images = write_dataset(Path(folder))
        for options in cases:
            results = []
            for is_on in (True, False):
                with scope.entered(is_on):
                    results.append(epoch(anchor_free_dataset(images, **options)))
            assert_same_data(*results)
    told = {
        "training data": ["swapped", "swapped, with `CutMix`, `Albumentations` run as written"],
        "validation data": ["swapped"],
    }
    assert verdicts._told == told, verdicts._told


def check_block(kind, name):
    """A block is never swapped, so we only read it. It may call torch and its children, and store nothing."""
    block = kind.__new__(kind)
    torch.nn.Module.__init__(block)
    function, *helpers = reached(block, name)
    check_keeps_no_state(function)
    roots = {path[0] for path in syntax_of(function).references} - function.__builtins__.keys()
    assert not helpers and roots <= {"torch", "F", "nn", "math"}, "it calls more than torch"
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
        assert not (isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)), (
            "it writes to an item"
        )
        if isinstance(node, ast.Attribute):
            is_local = isinstance(node.value, ast.Name) and node.value.id != "self"
            is_risky = re.search(r"_$|rand|dropout|^apply", node.attr)
            assert not is_risky and (is_local or node.attr not in ("append", "extend")), (
                f"it uses {node.attr}"
            )
    versions.BLOCK.match(function)


def _checks():
    """Each with the roles that it vouches for."""
    yield check_loss, [versions.LOSS]
    yield check_nms, [versions.NMS]
    yield check_data, [versions.DATA]
    yield check_network, [versions.MODEL_LOOP, versions.HEAD, versions.ATTENTION, versions.LOSS_CALLER]
    for module in map(package, ("nn.modules.conv", "nn.modules.block")):
        for kind in vars(module).values():
            if isinstance(kind, type) and kind.__module__ == module.__name__:
                for name in sorted({"forward", "forward_fuse", "forward_split"} & vars(kind).keys()):
                    yield (lambda kind=kind, name=name: check_block(kind, name)), [versions.BLOCK]


@contextlib.contextmanager
def _trusting(roles):
    """Takes any version of these roles to be known, and gives the functions that were met, by digest."""
    met, match = {}, Role.match

    def trust(role, *functions):
        if role not in roles or not all(map(inspect.isfunction, functions)):
            return match(role, *functions)
        if (role, functions) not in met:
            met[role, functions] = role.fingerprint(*functions)
        return NoTraits()

    with mock.patch.object(Role, "match", trust):
        yield met


def judge():
    """A `Version` for each function that a check met."""
    import torchvision  # noqa: F401  (the package's NMS uses it only if it has been imported)

    release = package("utils").__version__
    for check, roles in _checks():
        torch.manual_seed(0)
        failure = ""
        with (
            _trusting(roles) as met,
            contextlib.redirect_stderr(io.StringIO()),
            mock.patch.object(verdicts, "_told", {}),
        ):
            try:
                check()
            except Exception as error:
                failure = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        if failure and not met and versions.BLOCK not in roles:
            yield Version(Place(roles[0], check, "", None, ()), release, "", None, None, failure)
        for (role, functions), fingerprint in met.items():
            sources = [inspect.unwrap(function) for function in functions]
            enclosing = {name for function in sources for name in function.__code__.co_freevars}
            is_opaque = enclosing - {"__class__"} or not fingerprint.has_source
            problem = failure or ("its hash would not cover all its code" if is_opaque else "")
            yield Version(
                Place(role, check, "", None, ()),
                f"{release} {functions[0].__qualname__}",
                "".join(map(inspect.getsource, sources)),
                fingerprint.digest,
                None if problem else NoTraits(),
                problem,
            )
