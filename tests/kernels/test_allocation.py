import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests.support.tensors import LAYOUTS, ODD_LAYOUTS, arrange, random_targets
from yolo_kernels import ops
from yolo_kernels.kernels.allocation import empty, empty_like


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (1, 3, 1, 1), (2, 1, 4, 5), (0, 3, 4, 5)])
def test_strides_are_torchs(shape):
    x = torch.zeros(shape)
    for layout in (*LAYOUTS, *ODD_LAYOUTS):
        assert empty_like(arrange(x, layout)).stride() == torch.empty_like(arrange(x, layout)).stride()
    assert empty(x, shape).stride() == x.stride()
    wanted = torch.empty(shape, memory_format=torch.channels_last)
    assert empty(x, shape, channels_last=True).stride() == wanted.stride()


def test_fake_and_meta_tensors_give_their_own_kind():
    with FakeTensorMode():
        fake = torch.empty(3)
        assert type(empty(fake, (2, 2))) is type(empty_like(fake)) is type(fake)
    assert empty(torch.empty(3, device="meta"), (2,), torch.uint8).is_meta


def test_deterministic_mode_fills_no_buffer_of_an_op_and_still_fills_the_users():
    x, weight, bias = (torch.rand(shape, requires_grad=True) for shape in [(2, 8, 4, 4), (7, 8, 1, 1), 7])
    logits, a = (torch.rand(shape, requires_grad=True) for shape in [(2, 1, 4, 4, 7), (3, 4)])
    targets, anchors, one = random_targets(5, 2, 2), torch.ones(1, 1, 2), torch.ones(1)
    grad_pooled = torch.ones(2, 32, 4, 4)

    def work():
        torch.autograd.grad(ops.sppf_pool(x.mT), x, grad_pooled)
        torch.autograd.grad(ops.box_iou(a, a), a, one.expand(3))
        torch.autograd.grad(ops.detection_loss([logits], targets, anchors, balance=one)[0], logits, one)
        torch.autograd.grad(ops.head_loss([x], [weight], [bias], targets, anchors, balance=one)[0], x, one)
        aligned, _ = ops.task_aligned_loss([x], [x], targets, [x.shape[2:]], [8])
        torch.autograd.grad(aligned, x, one.expand(3))
        ops.build_targets(targets, anchors, [(4, 4)], 2, 2)
        ops.nms(ops.decode([logits.detach()], anchors, one))

    work()
    torch.use_deterministic_algorithms(True)
    try:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            work()
            assert torch.empty(1).isnan()
    finally:
        torch.use_deterministic_algorithms(False)
    fills = [
        event.cpu_parent for event in profile.events() if event.name == "aten::fill_" and event.cpu_parent
    ]
    assert [parent.name for parent in fills if "empty" in parent.name] == ["aten::empty"]
