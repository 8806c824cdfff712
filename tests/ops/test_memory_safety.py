"""Whatever a caller does to its tensors, a kernel stays inside them. These also run under ASan."""

import pytest
import torch

import yolo_kernels as yk
from tests.support.backends import cpu_calls
from tests.support.tensors import TINY_MODEL, random_targets
from yolo_kernels import ops


def feature_map(*shape):
    return torch.rand(shape).contiguous(memory_format=torch.channels_last)


def on(tensor, *others):
    return [other.to(tensor.device) for other in others]


def targets_and_anchors(tensor):
    return on(tensor, random_targets(9, 2, 1), torch.ones(1, 2, 2))


# Each is an op, and a function that makes the tensors whose gradients it gives.
LAYERS = {
    "pool": (ops.sppf_pool, lambda: [feature_map(2, 5, 4, 6)]),
    "batch_norm": (
        lambda x, weight, bias: ops.batch_norm_act(x, None, None, weight, bias, training=True),
        lambda: [feature_map(2, 40, 4, 6), torch.rand(40), torch.rand(40)],
    ),
    "block": (
        lambda x, kernel, weight: ops.conv_bn_act(x, kernel, None, None, weight, training=True),
        lambda: [feature_map(2, 16, 4, 6), feature_map(32, 16, 3, 3), torch.rand(32)],
    ),
}
DETECTION = {
    "iou": (ops.box_iou, lambda: [torch.rand(40, 4), torch.rand(40, 4)]),
    "decode": (
        lambda logits, anchors: ops.decode([logits], anchors, *on(logits, torch.ones(1))),
        lambda: [torch.rand(2, 2, 4, 5, 6), torch.rand(1, 2, 2)],
    ),
    "loss": (
        lambda logits: ops.detection_loss([logits], *targets_and_anchors(logits))[0],
        lambda: [torch.rand(2, 4, 5, 2, 6).permute(0, 3, 1, 2, 4)],
    ),
    "head_loss": (
        lambda x, weight, bias: ops.head_loss([x], [weight], [bias], *targets_and_anchors(x))[0],
        lambda: [feature_map(2, 24, 4, 5), torch.rand(12, 24, 1, 1), torch.rand(12)],
    ),
    "aligned_loss": (
        lambda boxes, scores: ops.task_aligned_loss(
            [boxes], scores, targets_and_anchors(boxes)[0], [(4, 5)], [8]
        )[0],
        lambda: [feature_map(2, 12, 4, 5), torch.rand(2, 3, 20)],
    ),
}
REPLACEMENTS = {
    "larger": lambda x: x.repeat([3] * x.dim()),
    "smaller": lambda x: x[:1].clone(),
    "narrower": lambda x: x.half(),
    "expanded": lambda x: x.new_ones(1).expand(x.shape),
}


def forward(case, device):
    torch.manual_seed(0)
    tensors = [tensor.to(device).requires_grad_() for tensor in case[1]()]
    out = case[0](*tensors)
    return out, tensors, torch.rand(out.shape).to(out)


def check_replaced_tensors(case, device):
    """As in PyTorch, new values may spoil the gradients. A new size or dtype may not go unnoticed."""
    expected = torch.autograd.grad(*forward(case, device))
    for position in range(len(expected)):
        for name, replace in REPLACEMENTS.items():
            out, tensors, incoming = forward(case, device)
            tensors[position].data = replace(tensors[position].data)
            try:
                gradients = torch.autograd.grad(out, tensors, incoming)
            except RuntimeError:
                assert name != "expanded"
                continue
            if name != "expanded":  # the op kept nothing of that tensor
                torch.testing.assert_close(gradients, expected, rtol=2e-3, atol=2e-3, check_dtype=False)


def check_hooks(case, device):
    """`save_on_cpu` makes what it keeps contiguous. This one also leaves gaps."""
    expected = torch.autograd.grad(*forward(case, device))
    for repack in (torch.Tensor.contiguous, lambda x: torch.stack([x, x], -1)[..., 0]):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), repack):
            problem = forward(case, device)
        torch.testing.assert_close(torch.autograd.grad(*problem), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("check", [check_replaced_tensors, check_hooks])
def test_layers_between_forward_and_backward(layer_device, check, name):
    check(LAYERS[name], layer_device)


@pytest.mark.parametrize("name", DETECTION)
@pytest.mark.parametrize("check", [check_replaced_tensors, check_hooks])
def test_detection_between_forward_and_backward(detection_device, check, name):
    check(DETECTION[name], detection_device)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_model_pruned_between_forward_and_backward(recompute):
    for name in ("model.1.cv1.conv.weight", "model.1.cv3.bn.weight", "model.2.cv2.bn.bias"):
        model = yk.patch(yk.models.build(TINY_MODEL), recompute=recompute)
        with cpu_calls() as calls:
            (logits,) = model(feature_map(4, 3, 64, 64))
            parameter = model.get_parameter(name)
            parameter.data = parameter.data[:1].clone()
            with pytest.raises(RuntimeError, match="replaced between forward and backward"):
                logits.sum().backward()
        assert calls


@pytest.mark.parametrize("kept_bytes", [0, 64])
@pytest.mark.parametrize(
    ("op", "shape"),
    [(ops.sppf_pool, (3, 5, 4, 6)), (ops.nms, (3, 9, 7)), (lambda x: ops.box_iou(x, x), (30, 4))],
)
def test_storage_that_was_freed(op, shape, kept_bytes):
    x = torch.rand(shape)[1:]
    x.untyped_storage().resize_(kept_bytes)
    with pytest.raises((ValueError, RuntimeError), match="storage"):
        op(x)


def test_a_lazily_negated_view_is_not_misread():
    with pytest.raises(ValueError, match="resolve_neg"):
        ops.nms(torch.rand(1, 9, 7, dtype=torch.complex64).conj().imag)


def test_sizes_that_would_overflow_an_index():
    one = torch.ones(1)
    with pytest.raises(ValueError, match="rows of 16777216 channels"):
        ops.nms(one.expand(1, 1, 2**31 + 9), nm=2**31)
    with pytest.raises(ValueError, match="rows of 16777216 channels"):
        ops.decode([one.expand(1, 1, 2**16, 2**16, 6)], one.expand(1, 1, 2), one)
    with pytest.raises(ValueError, match="scores per image"):
        ops.nms(one.expand(1, 2**20, 2**20))
    with pytest.raises(ValueError, match="matches"):
        ops.build_targets(one.expand(2**30, 6), one.expand(1, 1, 2), [(1, 1)], 2, 2)


def test_levels_without_cells(detection_device):
    (full, anchors, strides) = on(
        torch.ones(1, device=detection_device), torch.randn(2, 2, 3, 4, 7), torch.ones(3, 2, 2), torch.ones(3)
    )
    levels = [full[:, :, :0], full, full[:, :, :, :0]]
    for op in (ops.decode, ops.nms_from_logits):
        torch.testing.assert_close(op(levels, anchors, strides), op([full], anchors[:1], strides[:1]))


def test_a_residual_that_overlaps_the_input(layer_device):
    whole = feature_map(2, 9, 4, 6).to(layer_device)
    x, residual, before = whole[:, :8], whole[:, 1:], whole.clone()
    out = ops.batch_norm_act(x, None, None, training=True, residual=residual)
    torch.testing.assert_close(out, ops.batch_norm_act(x.clone(), None, None, training=True) + residual)
    assert torch.equal(whole, before)
