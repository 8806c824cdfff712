"""The task-aligned loss against the `ultralytics` package's own."""

from typing import NamedTuple
from unittest import mock

import pytest
import torch

from tests.support.aligned_loss import loss_and_gradients, random_scene
from tests.support.backends import cpu_calls
from yolo_kernels import ops
from yolo_kernels.bench.cases.aligned_loss import has_package_loss, package_loss
from yolo_kernels.ops import AlignedLossOptions as Options

GRIDS = [(32, 40), (16, 20), (8, 10)]
BRANCHES = {
    "dfl": (16, Options()),
    "one to many": (1, Options()),
    "one to one": (1, Options(topk=7, topk2=1)),
}


@pytest.fixture(autouse=True, scope="module")
def known_release():
    if not has_package_loss():
        pytest.skip("no known version of the ultralytics package's loss is installed")


def theirs(boxes, scores, targets, grids, strides, options):
    loss = package_loss(boxes, scores, targets, grids, strides, options)(boxes, scores)
    return loss, loss.detach() / len(boxes)


def compare(scene, options):
    scene = scene._replace(
        targets=scene.targets[scene.targets[:, 0].argsort(stable=True)]
    )  # as it needs them
    expected = loss_and_gradients(scene, options, theirs)
    with cpu_calls() as calls:
        fused = loss_and_gradients(scene, options)
    assert "aligned_loss_backward" in calls
    for found in (fused, ops.reference_only()(loss_and_gradients)(scene, options)):
        torch.testing.assert_close(found[:2], expected[:2], rtol=1e-4, atol=1e-12)
        for actual, wanted in zip(found[2:], expected[2:], strict=True):
            torch.testing.assert_close(actual, wanted, rtol=1e-4, atol=1e-5 * wanted.abs().max().item())
            assert actual.stride() == wanted.stride()


@pytest.mark.parametrize("case", ["usual", "crowded", "tiny", "none", "weighted", "faint", "underflow"])
@pytest.mark.parametrize("branch", BRANCHES)
def test_loss_and_gradients(branch, case):
    bins, options = BRANCHES[branch]
    scene = random_scene("cpu", bins, 5, GRIDS, images=3, rows={"crowded": 300, "none": 0}.get(case, 40))
    if case == "tiny":
        scene.targets[:, 4:] = 0.003 + 0.07 * torch.rand(40, 2)
    if case == "weighted":
        options = options._replace(box=2.0, cls=3.0, dfl=0.7, class_weights=3 * torch.rand(5))
    if case == "faint":  # the metrics are near the 1e-9 that is added to their maximum
        scene.scores.sub_(32)[:, 0, 0] = 0
    if case == "underflow":
        scene.scores[:, :2] = -200
    compare(scene, options)


class Top(NamedTuple):
    values: torch.Tensor
    indices: torch.Tensor


def stable_topk(values, count, dim, largest):
    return Top(*(x.narrow(dim, 0, count) for x in values.sort(dim=dim, descending=largest, stable=True)))


@pytest.mark.parametrize("branch", BRANCHES)
def test_with_a_stable_topk_it_agrees_where_zero_metrics_are_claimed(branch):
    bins, options = BRANCHES[branch]
    scene = random_scene("cpu", bins, 3, [(4, 6), (2, 3), (1, 2)], images=8, rows=60)
    scene.scores[torch.rand(scene.scores.shape) < 0.6] = -200
    with mock.patch("torch.topk", stable_topk):
        compare(scene, options)
