import pytest
import torch

from tests.support.backends import cpu_calls, running_on, threads
from tests.support.tensors import (
    DTYPES,
    ODD_LAYOUTS,
    arrange,
    assert_rounded,
    assert_same_bits,
    exact,
    far_apart,
    random_targets,
)
from yolo_kernels import ops
from yolo_kernels.bench.memory import peak_bytes
from yolo_kernels.kernels.loading import INSTRUCTION_SETS
from yolo_kernels.ops import LossOptions
from yolo_kernels.reference.head_loss import head_loss as reference

ANCHORS = torch.tensor([[[1.25, 1.625], [4.125, 2.875], [2, 1]], [[1.875, 2.8], [0.7, 0.9], [1, 1]]])
DEFAULTS = LossOptions()
SHAPES = ((16, 7, 10), (8, 4, 5))


def head(
    device, dtype=torch.float32, layout="channels_last", shapes=SHAPES[:1], classes=3, anchors=3, batch=2
):
    """Features, weights and biases."""
    outputs = anchors * (5 + classes)
    features = [arrange(torch.randn(batch, *shape).to(device, dtype), layout) for shape in shapes]
    weights = [(torch.randn(outputs, shape[0], 1, 1) / shape[0] ** 0.5).to(device) for shape in shapes]
    return features, weights, [torch.randn(outputs).to(device) for _ in shapes]


def run(inputs, targets, options=DEFAULTS, scale=300.0, anchors=ANCHORS):
    device, inputs = inputs[0][0].device, [[x.detach().requires_grad_() for x in group] for group in inputs]
    loss, parts = ops.head_loss(*inputs, targets.to(device), anchors[: len(inputs[0])].to(device), options)
    return loss, parts, *torch.autograd.grad(loss * scale, [x for group in inputs for x in group])


def check(inputs, targets, options=DEFAULTS, anchors=ANCHORS):
    """Compare with float64. Each part's parameters have gradients of their own scale, so each goes alone."""
    loss, parts, *gradients = run(inputs, targets, options, anchors=anchors)
    wide, levels = [[exact(x).requires_grad_() for x in group] for group in inputs], len(inputs[0])
    expected = reference(*wide, targets, anchors[:levels], torch.tensor([4.0, 1.0][:levels]), options)
    assert (loss.shape, loss.dtype, parts.requires_grad) == ((1,), torch.float32, False)
    torch.testing.assert_close([loss.cpu(), parts.cpu()], [x.float() for x in expected], rtol=2e-6, atol=0)
    wanted = torch.autograd.grad(expected[0] * 300, [x for group in wide for x in group])
    for pair in zip(gradients[:levels], wanted[:levels], strict=True):
        assert_rounded(*pair, 1e-5)
    for pair in zip(gradients[levels:], wanted[levels:], strict=True):
        for outputs in (slice(0, 4), slice(4, 5), slice(5, None)):
            assert_rounded(*(x.unflatten(0, (anchors.shape[1], -1))[:, outputs] for x in pair), 1e-5)
    return loss, parts, *gradients


@pytest.mark.parametrize("layout", ["planar", "channels_last"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes_and_layouts(detection_device, dtype, layout):
    inputs = head(detection_device, dtype, layout, SHAPES)
    gradient = check(inputs, random_targets(12, 2, 3))[2]
    assert (gradient.dtype, gradient.stride()) == (dtype, inputs[0][0].stride())


@pytest.mark.parametrize("layout", ODD_LAYOUTS)
def test_slices_and_other_strides(detection_device, layout):
    check(head(detection_device, torch.float16, layout), random_targets(6, 2, 3))


@pytest.mark.parametrize("layout", ["planar", "channels_last"])
@pytest.mark.parametrize("shape", [(1, 3, 4), (5, 1, 1), (8, 6, 1), (75, 2, 3)], ids=str)
def test_thin_maps(detection_device, shape, layout):
    check(head(detection_device, layout=layout, shapes=[shape]), random_targets(6, 2, 3), anchors=ANCHORS / 2)


@pytest.mark.parametrize(
    ("shape", "classes", "anchors", "rows", "layout"),
    [
        ((8, 5, 6), 101, 1, 9, "channels_last"),
        ((531, 3, 4), 2, 1, 9, "channels_last"),
        ((8, 33, 35), 2, 1, 70, "planar"),
        ((8, 5, 6), 2, 7, 5, "channels_last"),
        ((9, 5, 6), 2, 4, 5, "planar"),
    ],
    ids=["classes", "channels", "pixels and matches", "anchors", "planar anchors"],
)
def test_more_than_one_tile_of(detection_device, shape, classes, anchors, rows, layout):
    inputs = head(detection_device, layout=layout, shapes=[shape], classes=classes, anchors=anchors)
    check(inputs, random_targets(rows, 2, classes), anchors=shape[1] / 8 * (1 + torch.rand(1, anchors, 2)))


def test_more_pixels_and_matches_than_a_gpu_has_blocks_for(detection_device):
    inputs = head(detection_device, shapes=[(8, 184, 180)], classes=2, anchors=1)
    targets = random_targets(3200, 2, 2)
    targets[:, 4:] = 0.02 + 0.02 * torch.rand(3200, 2)
    check(inputs, targets, anchors=torch.full((1, 1, 2), 4.0))


@pytest.mark.parametrize("layout", ["planar", "channels_last"])
@pytest.mark.parametrize("backend", [*INSTRUCTION_SETS, pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_large_problem_has_the_same_bits_on_any_threads(backend, layout):
    """Large enough that the gradient is streamed, and that an anchor's cells are shared out."""
    with running_on(backend) as device:
        inputs = head(device, layout=layout, shapes=[(144, 48, 40), (272, 9, 7)], classes=20, batch=4)
        targets = random_targets(900, 4, 20)
        with threads(1):
            first = check(inputs, targets)
        with threads(3):
            assert_same_bits(run(inputs, targets), first)


@pytest.mark.parametrize(
    "options",
    [
        {"box": 0.3, "obj": 0.7, "cls": 0.2, "anchor_t": 2.5, "gr": 0.4, "iou": "diou"},
        {"obj_pw": 1.7, "cls_pw": 0.6, "label_smoothing": 0.1, "fl_gamma": 1.5, "sort_obj_iou": True},
        {"iou": "giou", "classic": True},
    ],
    ids=["gains", "focal", "classic"],
)
def test_options_and_crowded_cells(detection_device, options):
    targets = random_targets(20, 2, 3)
    targets[:12, 2:4] = 0.43
    check(head(detection_device), targets, LossOptions(**options))


def test_offsets_past_int32(detection_device):
    features, *parameters = head(detection_device, torch.float16)
    check([[far_apart(features[0], 0)], *parameters], random_targets(6, 2, 3))


def test_one_class_has_no_class_loss(detection_device):
    _, parts, _, weight, _ = check(head(detection_device, classes=1), random_targets(6, 2, 1))
    assert parts[2] == 0
    assert not weight[5::6].any()


def test_without_targets_only_objectness_learns(detection_device):
    _, parts, *_, bias = check(head(detection_device), torch.zeros(0, 6))
    assert parts[0] == parts[2] == 0
    assert bias.nonzero().flatten().tolist() == [4, 12, 20]


def test_zero_rows_are_padding(detection_device):
    inputs, targets = head(detection_device), random_targets(6, 2, 3)
    padded, plain = run(inputs, torch.cat([targets, torch.zeros(30, 6)])), run(inputs, targets)
    torch.testing.assert_close(padded[:2], plain[:2])
    assert_same_bits(padded[2:], plain[2:])


def test_memory_goes_by_neither_the_logits_nor_the_padding_times_the_classes():
    inputs, targets = head("cpu", shapes=[(8, 80, 80)], classes=1000), random_targets(6, 2, 1000)
    padded = torch.cat([targets, torch.zeros(1000, 6)])
    with threads(1):
        plain, more = (
            peak_bytes(lambda rows=rows: run(inputs, rows), targets.device) for rows in (targets, padded)
        )
    assert plain < 2 * 3 * 80 * 80 * 1005 * 4 / 50
    assert more - plain < 1000 * 1100


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_overflow_reaches_the_gradients(detection_device, value):
    inputs = head(detection_device, torch.float16)
    inputs[0][0][1, 3, 0, 0] = value
    grad_x, grad_weight, grad_bias = run(inputs, torch.zeros(1, 6), scale=65536.0)[2:]
    assert not grad_weight.isfinite().all()
    # As in PyTorch, the gradient of an infinite logit is finite, and that of a NaN is NaN.
    assert grad_x.isfinite().all() == grad_bias.isfinite().all() == (value == torch.inf)


def test_autocast_and_half_precision_parameters(detection_device):
    features, *parameters = head(detection_device, torch.bfloat16)
    inputs = features, *([x.bfloat16() for x in group] for group in parameters)
    with torch.autocast(detection_device.type, torch.bfloat16):
        assert {x.dtype for x in check(inputs, random_targets(6, 2, 3))[2:]} == {torch.bfloat16}


def test_frozen_features_and_backward_twice_after_scaling_in_place(detection_device):
    features, weights, biases = inputs = head(detection_device, layout="planar", shapes=SHAPES)
    targets = random_targets(6, 2, 3, detection_device)
    expected, leaves = (
        run(inputs, targets)[3:],
        [x.requires_grad_() for x in (features[1], *weights, *biases)],
    )
    loss, _ = ops.head_loss(*inputs, targets, ANCHORS.to(detection_device))
    loss *= 300
    targets.zero_()
    for _ in range(2):
        assert_same_bits(torch.autograd.grad(loss, leaves, retain_graph=True), expected)


def test_autobalance_follows_the_reference(detection_device):
    inputs, targets = head(detection_device, shapes=SHAPES), random_targets(6, 2, 3)
    balance, expected = torch.tensor([4.0, 1.0], device=detection_device), torch.tensor([4.0, 1.0])
    options = LossOptions(autobalance_level=1)
    ops.head_loss(*inputs, targets.to(detection_device), ANCHORS.to(detection_device), options, balance)
    reference(*([exact(x) for x in group] for group in inputs), targets, ANCHORS, expected, options)
    torch.testing.assert_close(balance.cpu(), expected, rtol=1e-6, atol=0)
    assert abs(balance[0] - 4) > 1e-5


def test_a_bad_row_is_named(detection_device):
    inputs, targets = head(detection_device), random_targets(6, 2, 3)
    targets[4, 1] = 3

    def twice():
        run(inputs, targets)[0].item()
        run(inputs, targets[:4])

    with pytest.raises(ValueError, match=r"row 4 .* class"):
        twice()


def test_saved_tensors_may_be_laid_out_anew_but_not_replaced():
    inputs, targets = head("cpu", layout="channels_last_slice"), random_targets(6, 2, 3)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
        check(inputs, targets)
    loss, _ = ops.head_loss(*inputs[:2], [inputs[2][0].requires_grad_()], targets, ANCHORS[:1])
    inputs[2][0].data = torch.zeros(3)
    with pytest.raises(RuntimeError, match="replaced between forward and backward"):
        loss.backward()


def test_levels_of_different_dtypes_and_the_compiler_take_two_steps():
    inputs, targets = head("cpu", shapes=SHAPES), random_targets(6, 2, 3)
    expected = run(inputs, targets)
    torch.compiler.reset()
    compiled = torch.compile(ops.head_loss, backend="aot_eager", fullgraph=True)
    with cpu_calls() as calls:
        mixed = run([[inputs[0][0], inputs[0][1].bfloat16()], *inputs[1:]], targets)
        leaves = [x.requires_grad_() for group in inputs for x in group]
        loss, parts = compiled(*inputs, targets, ANCHORS)
    assert calls.count("loss_forward") == 2
    torch.testing.assert_close(mixed[:2], expected[:2], rtol=1e-2, atol=0)
    torch.testing.assert_close(
        (loss, parts, *torch.autograd.grad(300 * loss, leaves)), expected, rtol=1e-4, atol=1e-4
    )


@pytest.mark.gpu
def test_a_graph_replays_with_other_targets_and_nothing_synchronises():
    inputs, anchors = head("cuda", torch.float16, shapes=SHAPES), ANCHORS.cuda()
    targets, stream, graph = torch.zeros(64, 6, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run(inputs, targets, anchors=anchors)
    with torch.cuda.graph(graph, stream=stream):  # a synchronisation would fail the capture
        results = run(inputs, targets, anchors=anchors)
    for rows in (64, 0, 9):
        targets.zero_()[:rows] = random_targets(rows, 2, 3, "cuda")
        graph.replay()
        assert_same_bits(results, check(inputs, targets.cpu()))


FEATURES, WEIGHTS, BIASES = head("cpu", shapes=SHAPES)
GOOD = {
    "features": FEATURES,
    "weights": WEIGHTS,
    "biases": BIASES,
    "targets": torch.zeros(1, 6),
    "anchors": ANCHORS,
}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"features": FEATURES[0]}, TypeError, "features must be a list"),
        ({"weights": WEIGHTS[:1]}, ValueError, "2 levels of features, but 1 weights"),
        ({"biases": [None, None]}, TypeError, r"biases\[0\] must be a tensor"),
        ({"features": [FEATURES[0], FEATURES[1][0]]}, ValueError, r"features\[1\] must be \(batch,"),
        ({"features": [FEATURES[0], FEATURES[1][:1]]}, ValueError, "differs in batch size"),
        ({"features": [x[:0] for x in FEATURES]}, ValueError, "is empty"),
        ({"weights": WEIGHTS[::-1]}, ValueError, r"must be \(24, 16, 1, 1\)"),
        ({"biases": [BIASES[0], BIASES[1][:21]]}, ValueError, r"biases\[1\] must be"),
        ({"biases": [x[:15] for x in BIASES]}, ValueError, r"3 \* \(5 \+ classes\)"),
        ({"weights": [WEIGHTS[0], WEIGHTS[1].to("meta")]}, ValueError, r"weights\[1\] is on meta"),
        ({"anchors": ANCHORS[:1]}, ValueError, r"anchors must be \(2,"),
        ({"options": LossOptions(iou="eiou")}, ValueError, "iou must be"),
        ({"balance": [1.0]}, ValueError, "one per level"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        ops.head_loss(**GOOD | change)
