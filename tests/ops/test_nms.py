import random

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import yolo_kernels as yk
from tests.support.backends import cpu_calls, threads
from tests.support.brute_force import brute_force_nms
from tests.support.tensors import DTYPES, assert_same_bits, far_apart
from yolo_kernels import ops
from yolo_kernels.bench.memory import peak_bytes
from yolo_kernels.kernels.loading import REFERENCE
from yolo_kernels.runtime import dispatch
from yolo_kernels.runtime.checks import ArgumentError


def scene(images=2, rows=60, classes=3, masks=0, side=100):
    prediction = torch.rand(images, rows, 5 + classes + masks)
    prediction[..., :2] *= side
    prediction[..., 2:4] = 10 + 50 * prediction[..., 2:4]
    prediction[..., 5 + classes :] -= 0.5
    return prediction


def boxes(*rows):
    """One image, from rows of corners and class probabilities, with an objectness of one."""
    rows = torch.tensor(rows, dtype=torch.float32)
    centres = yk.models.boxes.corners_to_centres(rows[:, :4])
    return torch.cat([centres, torch.ones(len(rows), 1), rows[:, 4:]], 1)[None]


def run(prediction, device, **options):
    return [found.cpu() for found in yk.non_max_suppression(prediction.to(device), **options)]


def by_reference(prediction, **options):
    with dispatch.use(REFERENCE):
        return run(prediction, "cpu", **options)


def random_problem(seed):
    """Every option, on boxes and scores so coarse that many tie, some of them degenerate."""
    torch.manual_seed(seed)
    pick = random.Random(seed).choice
    images, classes, masks = pick([1, 2]), pick([1, 2, 5, 17]), pick([0, 0, 3])
    prediction = scene(images, pick([1, 7, 33]), classes, masks, side=pick([20, 100]))
    if pick([True, False]):
        prediction[..., :4] = (prediction[..., :4] / 10).round() * 10
        prediction[..., 4:] = (prediction[..., 4:] * 4).round() / 4
    for value in pick([[], [0.0, -20.0], [torch.nan, torch.inf, -torch.inf, 3e38]]):
        prediction[torch.rand(prediction.shape) < 0.02] = value
    known = [torch.tensor([[classes - 1, 20, 20, 30, 30], [0, 50, 60, 20, 40.0]]), torch.zeros(0, 5)]
    return prediction, {
        "conf_thres": pick([0, 0.001, 0.25, 0.25, 0.5]),
        "iou_thres": pick([0, 0.25, 0.45, 0.5, 0.6, 1]),
        "classes": pick([None, None, [0], [classes - 1, classes // 2]]),
        "agnostic": pick([False, True]),
        "multi_label": pick([False, True]),
        "labels": pick([(), known[:images], known[::-1][:images]]),
        "max_det": pick([1, 5, 300, 300]),
        "nm": masks,
    }


def check_against_brute_force(seeds, device):
    for seed in seeds:
        prediction, options = random_problem(seed)
        assert_same_bits(run(prediction, device, **options), brute_force_nms(prediction, **options))


def test_random_problems_equal_brute_force(detection_device):
    check_against_brute_force(range(24), detection_device)


def test_many_more_random_problems_on_the_cpu():
    with cpu_calls() as calls:
        check_against_brute_force(range(24, 500), "cpu")
    assert calls.count("nms") == 476


def test_the_reference_equals_brute_force():
    with dispatch.use(REFERENCE):
        check_against_brute_force(range(150), "cpu")


@pytest.mark.parametrize("agnostic", [False, True])
def test_thousands_of_candidates_equal_the_reference(detection_device, agnostic):
    prediction = scene(1, 600, 5, side=150)
    options = {"conf_thres": 0.01, "multi_label": True, "agnostic": agnostic, "max_det": 400}
    assert_same_bits(run(prediction, detection_device, **options), by_reference(prediction, **options))


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
def test_any_dtype_and_strides_give_the_result_of_float32(detection_device, dtype):
    prediction = scene(classes=19, rows=25, side=900).to(dtype)
    transposed = prediction.to(detection_device).permute(2, 0, 1).contiguous().permute(1, 2, 0)
    for view in (prediction, transposed, transposed[:, 1::2], prediction[:1].expand(2, -1, -1)):
        before = view.clone()
        assert_same_bits(run(view, detection_device), brute_force_nms(view))
        assert torch.equal(view, before)


def test_rows_beyond_two_billion_elements(detection_device):
    prediction = scene().half()
    found = run(far_apart(prediction.to(detection_device), 0), detection_device)
    assert_same_bits(found, brute_force_nms(prediction))


def test_only_an_iou_above_the_threshold_suppresses(detection_device):
    half_covered = boxes([0, 0, 10, 10, 0.9], [0, 0, 10, 5, 0.8])
    assert [len(run(half_covered, detection_device, iou_thres=limit)[0]) for limit in (0.5, 0.499)] == [2, 1]


def test_a_suppressed_box_suppresses_nothing_and_ties_go_by_row(detection_device):
    chain = boxes(*([3 * step, 0, 3 * step + 10, 10, 0.5] for step in range(300)))
    assert run(chain, detection_device)[0][:, 0].tolist() == list(range(0, 900, 6))


def test_classes_stay_apart_in_an_image_of_any_size(detection_device):
    """Shifting each class by 7,680 pixels would lay the second box on the first."""
    prediction = boxes([7680, 7680, 7780, 7780, 0.9, 0], [0, 0, 100, 100, 0, 0.8])
    assert run(prediction, detection_device)[0][:, 5].tolist() == [0, 1]


@pytest.mark.parametrize("size", [(0, 0), (0, 10), (-10, -10), (-10, 10), (torch.nan, 10), (torch.inf, 10)])
def test_a_degenerate_box_is_kept_and_suppresses_nothing(detection_device, size):
    prediction = torch.tensor([[[5, 5, *size, 1, 0.9], [5, 5, 10, 10, 1, 0.8], [5, 5, *size, 1, 0.7]]])
    assert len(run(prediction, detection_device, iou_thres=0)[0]) == 3


@pytest.mark.parametrize("scores", ["rising", "equal"])
def test_exactly_the_best_30000_take_part(detection_device, scores):
    """All boxes are the same but for those of the candidates ranked 30,000 and 30,001."""
    prediction = torch.ones(1, 1000, 85)
    prediction[0, :, 5:] = torch.linspace(0.3, 0.9, 80000).view(1000, 80) if scores == "rising" else 0.5
    last, dropped = (625, 624) if scores == "rising" else (374, 375)
    prediction[0, last, 0], prediction[0, dropped, 0] = 100, 200
    (found,) = run(prediction, detection_device, multi_label=True)
    assert found[:, 0].tolist() == [0.5] * 80 + [99.5] * 80


def test_each_image_of_a_batch_has_its_own_best_30000_in_any_order(detection_device):
    """All boxes are the same but for those of every 500th rank, whose x is their rank."""
    ranks = torch.stack([torch.randperm(90000) + 1 for _ in range(2)]).float()
    prediction = torch.ones(2, 90000, 6)
    prediction[..., 0] = torch.where(ranks % 500 == 0, ranks, 0) + 0.5
    prediction[..., 4] = (1 - ranks / 2**17) * torch.tensor([[1], [0.25]])
    for found in run(prediction, detection_device, conf_thres=0.001):
        assert found[:, 0].tolist() == list(range(0, 30001, 500))


def test_a_large_batch_equals_one_image_at_a_time_on_any_threads():
    prediction = scene(32, 25200, 4, side=640)
    prediction[..., 4] **= torch.arange(1, 33)[:, None] ** 2
    options = {"conf_thres": 0.001, "iou_thres": 0.6, "multi_label": True}
    with threads(3), cpu_calls() as calls:
        together = run(prediction, "cpu", **options)
        assert_same_bits(together, [run(image[None], "cpu", **options)[0] for image in prediction])
    with threads(5):
        assert_same_bits(together[:2], run(prediction[:2], "cpu", **options))
    with threads(1):
        assert_same_bits(together, run(prediction, "cpu", **options))
        assert_same_bits(together[::31], by_reference(prediction[::31], **options))
    assert calls.count("nms") == 33
    assert [len(found) for found in together] == [300] * 32


def test_memory_does_not_grow_with_the_scores_that_pass():
    prediction = scene(2, 25200, 80)
    with threads(2):
        peak = peak_bytes(lambda: ops.nms(prediction, 0.001, multi_label=True), prediction.device)
    assert peak < 2 * 2**20


def test_the_padded_form(detection_device):
    prediction = scene(3, 20, masks=2)
    prediction[1, :, 4] = 0
    padded, counts = ops.nms(prediction.to(detection_device), max_det=25, nm=2)
    assert (padded.shape, counts.dtype) == ((3, 25, 8), torch.int32)
    for rows, count, expected in zip(
        padded.cpu(), counts.tolist(), brute_force_nms(prediction, nm=2), strict=True
    ):
        assert_same_bits(rows[:count], expected)
        assert not rows[count:].any()


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((0, 9), {}),
        ((2, 0), {}),
        ((2, 9), {"max_det": 0}),
        ((2, 9), {"classes": []}),
        ((2, 9), {"conf_thres": 1}),
    ],
)
def test_nothing_to_find(shape, options):
    assert [found.shape for found in run(scene(*shape), "cpu", **options)] == [(0, 6)] * shape[0]


def test_upstreams_ways_to_call_it():
    prediction = scene().requires_grad_()
    expected = brute_force_nms(prediction.detach(), classes=[1])
    for classes in (1, (1,), {1}, torch.tensor([1])):
        found = yk.non_max_suppression((prediction, []), 0.25, 0.45, classes, labels=[[], []], max_det=10**9)
        assert_same_bits(found, expected)
    found[0][:, :4] *= 2  # as its scripts rescale boxes
    assert_same_bits(found[1], expected[1])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
def test_a_trace_holds_for_other_inputs():
    traced = torch.jit.trace(lambda x: tuple(ops.nms(x, max_det=8)), scene() * 0, check_trace=False)
    prediction = scene()
    assert_same_bits(traced(prediction), tuple(ops.nms(prediction, max_det=8)))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
@pytest.mark.parametrize("trace", [torch.jit.trace, lambda function, example: make_fx(function)(example)])
def test_a_trace_does_not_keep_its_examples_number_of_boxes(trace):
    def detect(prediction):
        return tuple(yk.non_max_suppression(prediction, max_det=4))

    prediction = scene()
    prediction[1, 2:, 4] = 0
    traced = trace(detect, scene() * 0)
    assert len(detect(prediction)[0]) == 4
    assert_same_bits(traced(prediction), detect(prediction))
    with pytest.raises(ArgumentError, match="max_det must be a number under tracing"):
        trace(lambda x: ops.nms(x, max_det=None).counts, prediction)


def test_no_limit_on_boxes(detection_device):
    prediction = scene(1, 400, side=10**5)
    (found,) = run(prediction, detection_device, conf_thres=0, max_det=None)
    assert len(found) > 300
    assert_same_bits([found], brute_force_nms(prediction, conf_thres=0, max_det=400))


def test_a_number_that_is_no_class_matches_nothing(detection_device):
    prediction = scene()
    found = run(prediction, detection_device, classes=[-1, 0.5, 1, 80])
    assert len(found[0]) > 0
    assert_same_bits(found, brute_force_nms(prediction, classes=[1]))


def test_compiled_code_still_runs_the_kernel():
    prediction = scene()
    with cpu_calls() as calls:
        found = torch.compile(lambda x: yk.non_max_suppression(x * 1), backend="eager")(prediction)
    assert_same_bits(found, brute_force_nms(prediction))
    assert calls.count("nms") == 1


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"prediction": None}, TypeError, "prediction must be a tensor"),
        ({"prediction": torch.zeros(1, 4, 8, dtype=torch.int32)}, TypeError, "floating-point"),
        ({"prediction": torch.zeros(4, 8)}, ValueError, r"\(batch, rows, 5 \+ classes\), not \(4, 8\)"),
        ({"prediction": [torch.zeros(1, 3, 4, 4, 8)]}, ValueError, "evaluation mode"),
        ({"prediction": torch.zeros(1, 1, 85).expand(1, 2**25, 85)}, ValueError, "scores per image"),
        ({"conf_thres": 25}, ValueError, "conf_thres must be from 0 to 1, not 25"),
        ({"iou_thres": torch.nan}, ValueError, "iou_thres must be from 0 to 1"),
        ({"iou_thres": "0.5"}, TypeError, "iou_thres must be a number"),
        ({"max_det": -1}, ValueError, "max_det must be a whole number from 0"),
        ({"max_det": 1.5}, TypeError, "max_det must be a whole number"),
        ({"nm": 3}, ValueError, "leave no class"),
        ({"classes": ["person"]}, ValueError, "classes has 'person'"),
        ({"labels": [torch.zeros(1, 5)]}, ValueError, "each of the 2 images"),
        ({"labels": [[], torch.zeros(1, 6)]}, ValueError, r"labels\[1\] must be a \(rows, 5\)"),
        ({"labels": [[], torch.full((1, 5), 7.0)]}, ValueError, r"row 0 of labels\[1\] has class 7"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message) as refusal:
        yk.non_max_suppression(**{"prediction": scene()} | arguments)
    assert isinstance(refusal.value, ArgumentError)


@pytest.mark.gpu
def test_the_padded_form_never_waits_and_replays_in_a_graph():
    prediction, options = scene(4, 2000, 80).cuda(), {"multi_label": True, "classes": range(70)}
    ops.nms(prediction, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # a synchronisation would end the capture with an error
        found = ops.nms(prediction, **options)
    prediction.copy_(scene(4, 2000, 80))
    graph.replay()
    assert_same_bits([rows.cpu() for rows in found.unpadded()], run(prediction, "cpu", **options))


@pytest.mark.gpu
def test_the_list_form_waits_once():
    prediction = scene().cuda()
    yk.non_max_suppression(prediction)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing CUDA operation") as caught:
            yk.non_max_suppression(prediction)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(caught) == 1
