"""The task-aligned loss against its reference in float64, and against cases worked out by hand."""

import math

import pytest
import torch

from tests.support.aligned_loss import STRIDES, Scene, loss_and_gradients, random_scene
from tests.support.backends import cpu_calls, running_on, threads
from tests.support.tensors import arrange, assert_rounded, assert_same_bits, exact
from yolo_kernels import ops
from yolo_kernels.ops import AlignedLossOptions as Options
from yolo_kernels.ops.task_aligned_loss import OP
from yolo_kernels.runtime.checks import ArgumentError


def check(scene, options=Options(), slack=2e-5):  # noqa: B008
    found = loss_and_gradients(scene, options)
    wide = scene.with_logits(exact)._replace(targets=scene.targets.cpu())
    weights = options.class_weights
    expected = loss_and_gradients(wide, options._replace(class_weights=exact(weights)))
    for actual, wanted in zip(found, expected, strict=True):
        assert_rounded(actual, wanted, slack)
    for actual, wanted in zip(found[0], expected[0], strict=True):  # the class loss dwarfs the others
        assert_rounded(actual, wanted, slack)
    return found


@pytest.mark.parametrize(
    ("bins", "classes", "options"),
    [
        (16, 35, Options()),
        (1, 1, Options(topk=7, topk2=1)),
        (19, 3, Options(1.0, 2.0, 3.0, topk=3, topk2=5, alpha=1.0, beta=2.5, tiny_side=8)),
        (2, 2, Options(topk=1, alpha=0.0, tiny_side=0)),
    ],
    ids=["dfl", "l1", "odd", "single"],
)
def test_agrees_with_float64(detection_device, bins, classes, options):
    weights = 0.5 + torch.rand(classes, device=detection_device) if bins > 16 else None
    scene = random_scene(detection_device, bins, classes)
    loss, parts, *_ = check(scene, options._replace(class_weights=weights))
    assert (parts > 0).all() and not parts.requires_grad
    torch.testing.assert_close(loss, 2 * parts)


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [(torch.float32, "channels_last_slice"), (torch.float16, "planar_slice"), (torch.bfloat16, "cropped")],
    ids=str,
)
def test_maps_in_any_dtype_and_layout(detection_device, dtype, layout):
    scene = random_scene(detection_device, 16, 18, grids=[(5, 7), (3, 1)], rows=5).as_maps()
    _, _, *gradients = check(scene.with_logits(lambda level: arrange(level.to(dtype), layout)))
    assert all(gradient.is_contiguous(memory_format=torch.channels_last) for gradient in gradients)


def test_one_tensor_with_any_strides_and_the_references_gradient_strides(detection_device):
    scene = random_scene(detection_device, 4, 3, rows=4)
    scene = scene._replace(
        boxes=scene.boxes.mT.contiguous().mT.half(), scores=scene.scores.repeat_interleave(2, 2)[..., ::2]
    )
    found, expected = check(scene), ops.reference_only()(loss_and_gradients)(scene)
    assert [x.stride() for x in found] == [x.stride() for x in expected]


@pytest.mark.parametrize("topk2", [None, 2])
def test_contested_anchors_in_boxes_of_several_hundred(detection_device, topk2):
    scene = random_scene(detection_device, 1, 2, grids=[(17, 19), (9, 10)], images=1, rows=4)
    scene.targets[:, 2:] = torch.tensor([0.5, 0.5, 0.9, 0.9]) + 0.05 * torch.rand(4, 4)
    check(scene._replace(boxes=scene.boxes + 5), Options(topk=40, topk2=topk2))


@pytest.mark.parametrize("rows", [0, 3])
def test_without_targets_every_anchor_is_background(detection_device, rows):
    scene = random_scene(detection_device, 2, 3, grids=[(3, 4)], rows=rows)
    scene.targets[:, :4], scene.targets[:, 4] = torch.nan, 0
    _, parts, grad_boxes, _ = check(scene)
    background = 0.5 * torch.nn.functional.softplus(scene.scores).sum()
    torch.testing.assert_close(parts, background * parts.new_tensor([0, 1, 0]))
    assert not grad_boxes.any()


def strip(device, boxes, cells=6):
    """One row of cells of 8 px, each of which predicts a box of 16 by 8 px. Target i is of class i."""
    rows = [[0, i, (a + b) / (16 * cells), 0.5, (b - a) / (8 * cells), 1] for i, (a, b) in enumerate(boxes)]
    distances = torch.tensor([1, 0.5, 1, 0.5]).view(1, 4, 1).repeat(1, 1, cells)
    tensors = distances, torch.zeros(1, len(boxes), cells), torch.tensor(rows)
    return Scene(*(tensor.to(device) for tensor in tensors), [(1, cells)])


def foreground(scene, **settings):
    """The anchors of each class whose class target is not zero."""
    gradient = check(scene, Options(tiny_side=0)._replace(**settings))[3][0]
    background = gradient / scene.scores[0].sigmoid()
    return [(row < 0.9999 * background.nan_to_num().max()).nonzero()[:, 0].tolist() for row in background]


def test_ties_go_to_the_lower_anchor_and_the_earlier_row(detection_device):
    one, twins = (strip(detection_device, [(16, 32)] * count, cells=8) for count in (1, 2))
    assert foreground(one, topk=1) == [[2]]
    assert foreground(one, topk=2, topk2=1) == [[2]]
    assert foreground(twins, topk=2) == [[2, 3], []]


def test_a_contested_anchor_may_go_to_a_target_that_did_not_claim_it(detection_device):
    scene = strip(detection_device, [(17, 23), (16, 24), (13, 30)])
    scene.scores[0, 2, 3] = 9
    scene.scores[0, 2, 2] = -12  # so the third target claims anchor 3, though it overlaps anchor 2's box most
    assert foreground(scene, topk=1, beta=1.0) == [[], [], [2, 3]]


def test_a_centre_on_the_edge_is_outside_and_a_tiny_box_grows(detection_device):
    for box in (12, 27), (13, 28):
        assert foreground(strip(detection_device, [box], cells=8)) == [[2]]
    tiny = strip(detection_device, [(13, 19)], cells=8)
    assert foreground(tiny, beta=1.0) == [[]]
    assert foreground(tiny, beta=1.0, tiny_side=7, grown_side=12) == [[1, 2]]


@pytest.mark.parametrize("start", [0, 24])
def test_a_metric_of_zero_is_claimed_only_among_the_first_anchors(detection_device, start):
    """The first target's scores underflow. Where it still claims, it wins the anchors, with no weight."""
    scene = strip(detection_device, [(start + 1, start + 15), (start + 3, start + 13)], cells=8)
    scene.scores[0, 0] = -1000
    _, parts, *_ = check(scene, Options(topk=2, tiny_side=0))
    assert (parts[0] > 0) == (start > 0)


def test_a_metric_of_zero_ranks_behind_lower_anchors_outside_the_box(detection_device):
    """The first target takes anchors 2 and 0. Were it to claim anchor 1, it would win it from the second."""
    scene = strip(detection_device, [(9, 23), (10, 14)], cells=8)
    scene.scores[0, 0, 1] = -1000
    assert foreground(scene, topk=2, beta=1.0) == [[2], [1]]


@pytest.mark.parametrize(("name", "value"), [("boxes", math.inf), ("boxes", math.nan), ("scores", math.nan)])
def test_an_overflow_reaches_the_loss_and_the_gradients(detection_device, name, value):
    scene = strip(detection_device, [(0, 48)])
    getattr(scene, name)[0, 0, 4] = value
    loss, _, _, grad_scores = loss_and_gradients(scene, Options(topk=1))
    assert loss.isnan().all() and grad_scores.isnan().all()


def test_rows_in_any_order_from_the_end_and_far_outside(detection_device):
    scene = random_scene(detection_device, 1, 3, grids=[(5, 6)], rows=5)
    odd = [[0, 0, 9, 9, 1, 1], [0, 0, -0.1, 0.05, 0.9, 0.9], [1, 1, 3e38, 0.5, 3e38, 1]]
    shuffled = scene.targets.flip(0) - scene.targets.new_tensor([2, 3, 0, 0, 0, 0])
    other = scene._replace(targets=torch.cat([shuffled, shuffled.new_tensor(odd)]).double())
    assert_same_bits(loss_and_gradients(other), check(scene))


@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [(0, 2, "image"), (1, 0.5, "class"), (2, math.inf, "NaN"), (5, -1, "negative")],
)
def test_the_earliest_bad_row_is_named(detection_device, column, value, cause):
    scene = random_scene(detection_device, 1, 3, grids=[(2, 2)], rows=4)
    good = scene._replace(targets=scene.targets.clone())
    scene.targets[2:, column] = value
    for candidate in (scene, scene.with_logits(torch.Tensor.double)):
        with pytest.raises(ValueError, match=f"row 2 .*{cause}"):
            loss_and_gradients(candidate)[0].cpu()
            loss_and_gradients(good)  # a GPU reports with the next call


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"boxes": torch.ones(2, 6, 4)}, "4 \\* bins"),
        ({"boxes": torch.ones(2, 4, 5)}, "boxes must be"),
        ({"boxes": [torch.ones(2, 4, 4, 1)]}, "boxes must be"),
        ({"boxes": []}, "list of 1 maps"),
        ({"scores": torch.ones(3, 3, 4)}, "batch size"),
        ({"scores": torch.ones(2, 0, 4)}, "not empty"),
        ({"scores": torch.ones(2, 3, 4, dtype=torch.int32)}, "floating-point"),
        ({"scores": torch.ones(2, 3, 4, device="meta")}, "meta"),
        ({"scores": torch.ones(1).expand(2**30, 3, 4)}, "no more than"),
        ({"targets": torch.ones(3, 5)}, "rows, 6"),
        ({"grids": [(-2, -2)]}, "grids"),
        ({"strides": [0]}, "strides"),
        ({"strides": [8, 16]}, "strides"),
        ({"options": Options(topk=0)}, "topk"),
        ({"options": Options(topk2=1.5)}, "topk2"),
        ({"options": Options(beta=0)}, "beta"),
        ({"options": Options(grown_side=math.nan)}, "grown_side"),
        ({"options": Options(box=torch.ones(2))}, "box must be one"),
        ({"options": Options(class_weights=torch.ones(2))}, "3 weights"),
    ],
)
def test_bad_arguments(change, cause):
    arguments = random_scene("cpu", 1, 3, grids=[(2, 2)])._asdict() | {"strides": [8]}
    with pytest.raises(ArgumentError, match=cause):
        ops.task_aligned_loss(**arguments | change)


def test_what_the_kernels_cannot_do_takes_the_reference():
    gain, weights = torch.tensor(2.0, requires_grad=True), torch.ones(3, requires_grad=True)
    with cpu_calls() as calls:
        check(random_scene("cpu", 65, 3))
        scene = random_scene("cpu", 4, 3)
        check(scene, Options(topk=257))
        loss, _ = ops.task_aligned_loss(*scene, STRIDES, Options(box=gain))
        torch.testing.assert_close(torch.autograd.grad(loss.sum(), gain)[0], loss[0] / 2)
        loss, _ = ops.task_aligned_loss(*scene, STRIDES, Options(class_weights=weights))
        torch.testing.assert_close(torch.autograd.grad(loss.sum(), weights)[0].sum(), loss[1])
    assert not calls


def test_the_kernels_limits(detection_device):
    scene = random_scene(detection_device, 64, 1, grids=[(15, 18)], images=1, rows=1)
    scene.targets[0, 2:] = torch.tensor([0.5, 0.5, 1, 1])
    check(scene, Options(topk=256))


def test_large_gradients_and_any_number_of_threads():
    """These gradients are large enough to be streamed past the cache."""
    scene = random_scene("cpu", 16, 80, grids=[(48, 48), (24, 24), (12, 12)], images=6, rows=40)
    with cpu_calls() as calls:
        with threads(1):
            expected = check(scene)
        with threads(3):
            assert_same_bits(loss_and_gradients(scene), expected)
    assert calls.count("aligned_loss_backward") == 2


def test_memory_grows_with_anchors_plus_targets(detection_device):
    def workspace(images, rows):
        maps = [torch.empty(1, 64, 8400).expand(images, -1, -1)]
        problem = maps, maps, torch.empty(rows, 6), [(84, 100)], [8], Options().resolved([8])
        return OP.kernels(torch.empty(1, device=detection_device)).aligned_loss_workspace_bytes(*problem)

    assert workspace(16, 9600) == pytest.approx(72 * 16 * 8400 + 40 * 9600, rel=2e-3)


@pytest.mark.gpu
def test_same_bits_without_synchronising_and_from_a_graph():
    scene = random_scene("cuda", 16, 80, grids=[(80, 80), (40, 40), (20, 20)], images=4, rows=2400)
    options = Options(topk=7, topk2=1, class_weights=torch.rand(80, device="cuda"))
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with running_on("gpu"):
        expected = loss_and_gradients(scene, options)
        torch.cuda.set_sync_debug_mode("error")
        try:
            again = loss_and_gradients(scene, options)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        with torch.cuda.graph(graph, stream=stream):
            replayed = loss_and_gradients(scene, options)
    graph.replay()
    assert_same_bits([again, replayed], [expected, expected])
    on_cpu = scene.with_logits(torch.Tensor.cpu)._replace(targets=scene.targets.cpu())
    found = loss_and_gradients(on_cpu, options._replace(class_weights=options.class_weights.cpu()))
    for actual, wanted in zip(expected, found, strict=True):
        assert_rounded(actual, wanted, 1e-5)
