"""Faults that users of YOLO and of other kernel libraries have met, where no op's own tests hold them."""

import pytest
import torch

from tests.support.backends import threads
from tests.support.tensors import assert_rounded, assert_same_bits, exact, random_targets
from yolo_kernels import ops

ANCHORS = torch.tensor([[[1.0, 1.5], [4.0, 3.0]]])


def loss_of_logits(logits, targets, anchors=ANCHORS):
    return ops.detection_loss([logits], targets.to(logits.device), anchors.to(logits.device))[0]


def loss_of_features(logits, targets, anchors=ANCHORS):
    """The same logits, through a head that changes nothing."""
    x = logits.permute(0, 2, 3, 1, 4).flatten(3).permute(0, 3, 1, 2)
    weight = torch.eye(x.shape[1]).to(x)[..., None, None]
    return ops.head_loss(
        [x], [weight], [x.new_zeros(x.shape[1])], targets.to(x.device), anchors.to(x.device)
    )[0]


@pytest.fixture(params=[loss_of_logits, loss_of_features], ids=["logits", "head"])
def loss(request):
    return request.param


def check(loss, logits, *rest, slack=1e-5):
    wide = exact(logits.requires_grad_())
    found, expected = loss(logits, *rest), loss(wide, *rest)
    (gradient,) = torch.autograd.grad(1024 * found, logits)
    assert_rounded(found, expected, slack)
    assert_rounded(gradient, *torch.autograd.grad(1024 * expected, wide), slack)
    assert gradient.isfinite().all()
    return gradient


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_collapsed_boxes(detection_device, loss, dtype):
    logits = torch.randn(2, 2, 4, 6, 8).to(detection_device, dtype)
    logits[..., 2:4] = -20
    check(loss, logits, random_targets(10, 2, 3))


def test_a_centre_on_the_far_edge_trains_the_last_cell(detection_device, loss):
    logits = torch.randn(1, 2, 4, 6, 8, device=detection_device)
    gradient = check(loss, logits, torch.tensor([[0, 1, 1, 1, 0.3, 0.4]]))
    assert gradient[0, :, :, :, 5:].any(3).any(0).nonzero().tolist() == [[3, 5]]


@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [
        (0, 2, "image index"),
        (0, -3, "image index"),
        (1, 1e9, "class"),
        (2, torch.nan, "NaN"),
        (5, -0.1, "negative"),
    ],
)
def test_a_bad_target_is_named_by_the_next_call_at_the_latest(detection_device, loss, column, value, cause):
    logits, good = torch.randn(2, 2, 4, 6, 8, device=detection_device), random_targets(10, 2, 3)
    expected, bad = loss(logits, good), good.clone()
    bad[7, column] = value
    with pytest.raises(ValueError, match=f"row 7 .*{cause}"):
        loss(logits, bad).item()
        loss(logits, good)
    assert_same_bits(loss(logits, good), expected)


def test_half_precision_across_an_8k_image(detection_device, loss):
    """Columns past 512 are too many for bf16 and for sums in fp16, and so are areas past 256 x 256."""
    logits, anchors = torch.randn(1, 2, 2, 960, 7).to(detection_device, torch.float16), 150 * ANCHORS
    anchors[..., 1] /= 100
    check(loss, logits, torch.tensor([[0, 1, 0.9993, 0.5, 0.3, 0.9], [0, 0, 0.61, 0.3, 0.5, 1]]), anchors)


def test_half_precision_boxes_of_hundreds_of_pixels(detection_device):
    a, b = torch.tensor([[7000, 4000, 900, 800], [7100, 3900, 700, 1000]]).to(detection_device, torch.float16)
    assert_rounded(ops.box_iou(a, b), ops.box_iou(exact(a), exact(b)))


def test_many_candidates_equal_one_image_at_a_time(detection_device, request):
    images, rows = (3, 1500) if "emulated" in request.node.name else (32, 25200)
    prediction = torch.rand(images, rows, 7, device=detection_device)
    prediction[..., :4] *= prediction.new_tensor([640, 640, 60, 60])
    options = {"conf_thres": 0.001, "iou_thres": 0.6, "multi_label": True, "max_det": 100}
    with threads(2):
        together = ops.nms(prediction, **options)
        alone = [ops.nms(image[None], **options).boxes for image in prediction]
    assert_same_bits(together.boxes, torch.cat(alone))
    assert together.counts.tolist() == [100] * images


@pytest.mark.parametrize(
    "op",
    [
        lambda x: ops.box_iou(x[..., :4], x[..., 2:6]),
        lambda x: ops.decode([x], ANCHORS.to(x), x.new_ones(1)),
        lambda x: loss_of_features(x, torch.tensor([[0, 1, 0.5, 0.5, 0.3, 0.4]])),
    ],
    ids=["iou", "decode", "head"],
)
def test_backward_twice(detection_device, op):
    x = torch.rand(2, 2, 4, 6, 8, device=detection_device, requires_grad=True)
    before, out = x.detach().clone(), op(x)
    incoming = torch.rand_like(out)
    first, second = (torch.autograd.grad(out, x, incoming, retain_graph=True) for _ in range(2))
    assert_same_bits((second, x.detach()), (first, before))


@pytest.mark.parametrize(("dtype", "mean", "deviation"), [(torch.bfloat16, 5, 0.1), (torch.float32, 1e4, 1)])
def test_a_convolutions_mean_far_above_its_spread(layer_device, dtype, mean, deviation):
    x = (mean + deviation * torch.randn(4, 12, 12, 16)).to(layer_device, dtype).permute(0, 3, 1, 2)
    running = torch.zeros(2, 16, device=layer_device)
    ops.conv_bn_act(x, torch.eye(16).to(x)[..., None, None], *running, training=True, momentum=1.0)
    variance, centre = torch.var_mean(exact(x), (0, 2, 3))
    torch.testing.assert_close(exact(running[0]), centre, rtol=1e-6, atol=0)
    torch.testing.assert_close(exact(running[1]), variance, rtol=1e-3, atol=0)


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_overflow_passes_through_a_convolution_to_its_gradients(layer_device, value):
    x = torch.randn(2, 8, 8, 16).to(layer_device, torch.float16).permute(0, 3, 1, 2)
    x[1, 3, 4, 4] = value
    weight = torch.randn(16, 16, 3, 3).to(x).requires_grad_()
    (65536 * ops.conv_bn_act(x, weight, training=True).float().mean()).backward()
    assert not weight.grad.isfinite().all()


def test_one_value_per_channel_after_a_convolution(layer_device):
    x, weight = torch.randn(1, 2, 2, 16).permute(0, 3, 1, 2), torch.randn(16, 16, 3, 3)
    tensors = [tensor.to(layer_device) for tensor in (x, weight, torch.zeros(16), torch.ones(16))]
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        ops.conv_bn_act(*tensors, training=True, stride=2)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_rounded(
            ops.conv_bn_act(*tensors, stride=2), ops.conv_bn_act(*map(exact, tensors), stride=2), 1e-5
        )


def inference(device):
    logits = torch.randn(2, 2, 4, 6, 8, generator=torch.Generator().manual_seed(0)).to(device)
    head = [logits], ANCHORS.to(device), torch.ones(1, device=device)
    matches = ops.build_targets(
        torch.tensor([[0, 1, 0.5, 0.5, 0.3, 0.4]]).to(device), head[1], [(4, 6)], 2, 3
    )
    decoded = ops.decode(*head)
    results = [
        decoded,
        ops.box_iou(decoded[0, :, :4], decoded[1, :, :4]),
        *ops.nms_from_logits(*head),
        *matches,
    ]
    return [tensor.cpu() for tensor in results]


@pytest.mark.gpu
def test_the_last_gpu_and_a_side_stream():
    """A kernel on the default stream would run before its input had been written."""
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    expected = inference(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        torch.cuda._sleep(10**8)
        assert_same_bits(inference(device), expected)
    torch.testing.assert_close(expected, inference("cpu"))
