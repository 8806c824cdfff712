"""Each op against its reference in float64, over shapes, strides, dtypes and options.

`YOLO_KERNELS_TEST_SOAK=100` runs a hundred times as many examples, and new ones each time.
"""

import pytest
import torch
from hypothesis import strategies as st

from tests.support.aligned_loss import loss_and_gradients, random_scene
from tests.support.strategies import dtypes, examples, sizes, stored
from tests.support.tensors import assert_rounded, assert_same_bits, exact, random_targets
from yolo_kernels import ops
from yolo_kernels.models.boxes import centres_to_corners
from yolo_kernels.reference.batch_norm_act import ACTIVATIONS
from yolo_kernels.reference.box_iou import FORMATS, KINDS


def one_of(draw, *choices):
    return draw(st.sampled_from(choices))


def options(draw, **choices):
    return draw(st.fixed_dictionaries({name: st.sampled_from(values) for name, values in choices.items()}))


def plain(tensor):
    """With fresh strides: PyTorch's own batch normalisation misreads some gradients of a single image."""
    return None if tensor is None else exact(tensor.clone(memory_format=torch.contiguous_format))


def check(draw, op, tensors, slack=1e-5, weights=1):
    """Compare the result, the gradients, and the inputs afterwards, which an op may update but not spoil."""
    wide = [plain(tensor) for tensor in tensors]
    out, expected = op(*tensors), op(*wide)
    assert_rounded(out, expected, slack)
    if out.requires_grad:
        incoming = stored(draw, (weights * torch.randn(out.shape)).to(out))
        out.backward(incoming), expected.backward(plain(incoming))
    for tensor, oracle in zip(tensors, wide, strict=True):
        if tensor is not None:
            assert_rounded(tensor, oracle, slack)
            if tensor.requires_grad:
                assert_rounded(tensor.grad, oracle.grad, slack)


def leaf(draw, values):
    return stored(draw, values).requires_grad_(one_of(draw, True, True, False))


def pooling(draw, device):
    shape = draw(st.tuples(st.integers(1, 3), sizes(40), sizes(18), sizes(35)))
    values = torch.randint(-4, 4, shape) if draw(st.booleans()) else torch.randn(shape)
    x, odd = leaf(draw, values.to(device, draw(dtypes))), st.sampled_from([5, 1, 3, 7, 9, 13, 15])
    if draw(st.booleans()):
        size, repeats = draw(odd), draw(st.integers(1, 4))
        check(draw, lambda x: ops.sppf_pool(x, size, repeats), [x])
    else:
        kernel_sizes = draw(st.lists(odd, min_size=1, max_size=3))
        check(draw, lambda x: ops.spp_pool(x, kernel_sizes), [x])


def block_tensors(draw, shape, device, dtype):
    """Running statistics, weight, bias and residual, each there or not, and whether to train."""
    training, channels = draw(st.booleans()), shape[1]
    running = [torch.randn(channels, device=device), torch.rand(channels, device=device) + 0.5]
    affine = [torch.randn(channels, device=device).requires_grad_(draw(st.booleans())) for _ in range(2)]
    residual = leaf(draw, torch.randn(shape).to(device, dtype))
    running = [None, None] if training and draw(st.booleans()) else running
    return [*running, *(tensor if draw(st.booleans()) else None for tensor in (*affine, residual))], training


def batch_norm(draw, device):
    shape, dtype = draw(st.tuples(st.integers(1, 3), sizes(70), sizes(9, 3), sizes(35, 3))), draw(dtypes)
    x = leaf(draw, (2 * torch.randn(shape) + 1).to(device, dtype))
    tensors, training = block_tensors(draw, shape, device, dtype)
    settings = options(
        draw, act=ACTIVATIONS, momentum=[0.03, 1.0], eps=[1e-3, 0.1], negative_slope=[0.1, 2.0]
    )

    def op(x, *tensors):
        return ops.batch_norm_act(x, *tensors[:4], training, residual=tensors[4], **settings)

    # At a kink, rounding decides the slope.
    linear = ops.batch_norm_act(
        *map(plain, (x, *tensors[:4])), training, eps=settings["eps"], act="none"
    ).abs()
    check(draw, op, [x, *tensors], 1e-4, weights=(linear > 1e-4) & ((linear - 3).abs() > 1e-4))


def whole_block(draw, device):
    geometry = options(draw, stride=[1, 2], dilation=[1, 1, 2], groups=[1, 1, 2])
    size, groups = one_of(draw, 1, 3, 5), geometry["groups"]
    images, inputs, outputs, height, width = draw(
        st.tuples(st.integers(1, 2), sizes(20), sizes(20), sizes(9, 5), sizes(18, 5))
    )
    x = leaf(draw, torch.randn(images, groups * inputs, height, width, device=device))
    weight = leaf(draw, torch.randn(groups * outputs, inputs, size, size, device=device) / size)
    shape = images, groups * outputs, *(-(-side // geometry["stride"]) for side in (height, width))
    tensors, training = block_tensors(draw, shape, device, torch.float32)

    def op(x, weight, *tensors):
        return ops.conv_bn_act(x, weight, *tensors[:4], training, eps=0.1, residual=tensors[4], **geometry)

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check(draw, op, [x, weight, *tensors], 1e-4)


def iou(draw, device):
    settings, dtype = options(draw, kind=KINDS, fmt=FORMATS), draw(dtypes)
    shape = draw(st.lists(sizes(33, 0), min_size=1, max_size=2))
    pair = [4 * torch.rand(*shape, 4) + 0.5 for _ in range(2)]
    pair = [centres_to_corners(boxes) if settings["fmt"] == "xyxy" else boxes for boxes in pair]
    tensors = [leaf(draw, boxes.to(device, dtype)) for boxes in pair]
    check(draw, lambda a, b: ops.box_iou(a, b, **settings), tensors, 1e-4)


def head(draw, device, dtype):
    """Logits, anchors and strides."""
    images, anchors, classes = draw(st.tuples(st.integers(1, 3), st.integers(1, 4), sizes(40)))
    grids = draw(st.lists(st.tuples(sizes(9), sizes(18)), min_size=1, max_size=3))
    levels = [2 * torch.randn(images, anchors, *grid, 5 + classes) for grid in grids]
    sides, strides = 0.5 + 4 * torch.rand(len(grids), anchors, 2), 8 * 2.0 ** torch.arange(len(grids))
    levels = [stored(draw, logits.to(device, dtype)) for logits in levels]
    return levels, stored(draw, sides.to(device)), stored(draw, strides.to(device))


def targets_for(draw, images, classes, device):
    """Some have their centres on the lines between cells, and on the picture's edges."""
    targets = random_targets(draw(sizes(70, 0)), images, classes)
    targets[::3, 2:4] = (targets[::3, 2:4] * 4).round() / 4
    return stored(draw, targets.to(device))


def target_building(draw, device):
    levels, anchors, _ = head(draw, device, torch.float32)
    targets, grids = (
        targets_for(draw, 4, 9, device).to(draw(dtypes)),
        [logits.shape[2:4] for logits in levels],
    )
    settings = options(draw, anchor_t=[4.0, 1.5, 100.0], classic=[False, True])
    found = ops.build_targets(targets, anchors, grids, 4, 9, **settings)
    with ops.reference_only():
        assert_same_bits(found, ops.build_targets(targets, anchors, grids, 4, 9, **settings))


def loss_options(draw):
    weights = {"obj_pw": [1.0, 1.7], "cls_pw": [1.0, 0.6], "label_smoothing": [0.0, 0.1], "gr": [1.0, 0.4]}
    switches = {"sort_obj_iou": [False, True], "classic": [False, True]}
    return ops.LossOptions(**options(draw, **weights, **switches, fl_gamma=[0.0, 1.5], iou=KINDS))


def loss(draw, device):
    levels, anchors, _ = head(draw, device, draw(dtypes))
    targets, settings = targets_for(draw, len(levels[0]), levels[0].shape[4] - 5, device), loss_options(draw)

    def op(*levels):
        place = levels[0].device
        return ops.detection_loss(levels, targets.to(place), anchors.to(place), settings)[0]

    check(draw, op, [logits.requires_grad_() for logits in levels], 1e-4)


def head_and_loss(draw, device):
    dtype, (levels, anchors, _) = draw(dtypes), head(draw, device, torch.float32)
    images, per_cell, _, _, outputs = levels[0].shape
    targets, settings, tensors = targets_for(draw, images, outputs - 5, device), loss_options(draw), []
    for logits in levels:
        channels = draw(sizes(70))
        x = torch.randn(images, channels, *logits.shape[2:4]).to(device, dtype)
        weight = torch.randn(per_cell * outputs, channels, 1, 1, device=device) / channels**0.5
        tensors += [leaf(draw, values) for values in (x, weight, torch.randn(len(weight), device=device))]

    def op(*tensors):
        place, parts = tensors[0].device, (tensors[first::3] for first in range(3))
        return ops.head_loss(*parts, targets.to(place), anchors.to(place), settings)[0]

    check(draw, op, tensors, 1e-4)


def decoding(draw, device):
    dtype, classic = draw(dtypes), draw(st.booleans())
    levels, anchors, strides = head(draw, device, dtype)
    anchors = anchors.to(one_of(draw, dtype, torch.float32))
    decoded = ops.decode(levels, anchors, strides, classic)
    expected = ops.decode([exact(logits) for logits in levels], exact(anchors), exact(strides), classic)
    for channels in (slice(0, 2), slice(2, 4), slice(4, None)):
        assert_rounded(decoded[..., channels], expected[..., channels], 1e-6)


def aligned_loss(draw, device):
    grids = draw(st.lists(st.tuples(sizes(5), sizes(18)), min_size=1, max_size=2))
    images, classes, bins, dtype = draw(sizes(2)), draw(sizes(33)), draw(sizes(17)), draw(dtypes)
    scene = random_scene(device, bins, classes, grids, images, draw(st.integers(0, 6)))
    scene = scene.as_maps() if draw(st.booleans()) else scene
    scene = scene.with_logits(lambda logits: stored(draw, logits.to(dtype)))
    settings = options(draw, topk=[10, 1, 3], topk2=[None, 1, 2], beta=[6.0, 1.0], tiny_side=[None, 0])
    found, expected = (
        loss_and_gradients(inputs, ops.AlignedLossOptions(**settings))
        for inputs in (scene, scene.with_logits(exact)._replace(targets=scene.targets.cpu()))
    )
    for actual, wanted in zip(found, expected, strict=True):
        assert_rounded(actual, wanted, 1e-4)


def suppression(draw, device):
    """The reference gets the kernel's own decoding, since a last bit can decide between two boxes."""
    levels, anchors, strides = head(draw, device, draw(dtypes))
    thresholds = {"conf_thres": [0.25, 0.0, 0.6], "iou_thres": [0.45, 0.0, 1.0], "max_det": [20, 1]}
    settings = options(
        draw, **thresholds, classes=[None, [0]], agnostic=[False, True], multi_label=[False, True]
    )
    classic = draw(st.booleans())
    decoded = ops.decode(levels, anchors, strides, classic)
    rows = stored(draw, decoded.to(draw(dtypes)))
    masks = draw(st.integers(0, min(3, rows.shape[2] - 6)))
    found = ops.nms_from_logits(levels, anchors, strides, classic=classic, **settings)
    with_masks = ops.nms(rows, nm=masks, **settings)
    with ops.reference_only():
        assert_same_bits(found, ops.nms(decoded, **settings))
        assert_same_bits(with_masks, ops.nms(rows, nm=masks, **settings))


@pytest.mark.parametrize("check", [pooling, batch_norm, whole_block])
def test_layers(layer_device, check, request):
    examples(5 if "interpreted" in request.node.name else 20)(check)(layer_device)


@pytest.mark.parametrize(
    "check", [iou, target_building, loss, head_and_loss, aligned_loss, decoding, suppression]
)
def test_detection(detection_device, check):
    examples(20)(check)(detection_device)
