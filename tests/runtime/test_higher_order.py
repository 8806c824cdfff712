"""Second derivatives and batched gradients: the forward pass is a kernel's, and the result is PyTorch's."""

import pytest
import torch
from torch.autograd import grad

from tests.support.backends import cpu_calls
from tests.support.tensors import random_targets
from yolo_kernels import ops

ANCHORS = torch.tensor([[[1.0, 1.5], [3.0, 2.0]]])


def logits(x):
    return [x.unflatten(1, (2, 7)).permute(0, 1, 3, 4, 2)]


def loss_then_overwrite(loss_of):
    """Upstream's `val.py` rescales the targets in place once it has the loss."""

    def op(x):
        targets, anchors, balance = random_targets(5, 2, 2), ANCHORS.clone(), torch.tensor([2.0])
        options = ops.LossOptions(autobalance_level=0, fl_gamma=1.5)
        loss, _ = loss_of(x, targets, anchors, options, balance)
        targets[:, 2:] *= 640
        return loss

    return op


OPS = {
    "pool": ops.sppf_pool,
    "box_iou": lambda x: ops.box_iou(x[..., :4], x[..., 1:]),
    "box_iou of one tensor twice": lambda x: ops.box_iou(y := x[..., :4].contiguous(), y * y),
    "decode": lambda x: ops.decode(logits(x), ANCHORS * x.mean(), torch.ones(1)),
    "detection_loss": loss_then_overwrite(lambda x, *rest: ops.detection_loss(logits(x), *rest)),
    "head_loss": loss_then_overwrite(
        lambda x, *rest: ops.head_loss(
            [x.mT], [x.flatten()[:196].view(14, 14, 1, 1) - 0.5], [x[0, :, 0, 0]], *rest
        )
    ),
    "task_aligned_loss": loss_then_overwrite(
        lambda x, targets, *_: ops.task_aligned_loss([x[:, :12]], [x[:, 12:]], targets, [(4, 5)], [8])
    ),
}


def second_derivative(out, x):
    (first,) = grad(out.square().sum(), x, create_graph=True)
    return first, *grad(first.square().sum(), x)


def batched(out, x):
    return grad(out, x, torch.rand(3, *out.shape), is_grads_batched=True)


def vmapped(out, x):
    return torch.vmap(lambda vector: grad(out, x, vector))(torch.rand(3, *out.shape))


@pytest.mark.parametrize("differentiate", [second_derivative, batched, vmapped])
@pytest.mark.parametrize("name", OPS)
def test_equals_the_reference(name, differentiate):
    def results():
        torch.manual_seed(1)
        x = (0.1 + torch.rand(2, 14, 4, 5)).requires_grad_()
        hooked = []
        x.register_hook(hooked.append)
        return differentiate(OPS[name](x), x), len(hooked)

    with cpu_calls() as calls:
        found, hooks = results()
    expected, expected_hooks = ops.reference_only()(results)()
    assert calls and hooks == expected_hooks
    for actual, wanted in zip(found, expected, strict=True):
        scale = wanted.abs().max().item()
        assert scale > 0
        torch.testing.assert_close(actual, wanted, rtol=1e-4, atol=1e-5 * scale)
