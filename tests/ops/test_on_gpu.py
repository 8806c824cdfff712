"""What only a real GPU can show."""

import copy

import pytest
import torch

import yolo_kernels as yk
from tests.support.tensors import assert_same_bits, random_targets

pytestmark = pytest.mark.gpu


def training_step(device):
    """A function that runs every op, forward and backward, on fixed inputs."""
    x = torch.randn(2, 3, 8, 8).to(device).requires_grad_()
    weight, anchors = torch.ones(3, device=device, requires_grad=True), torch.ones(1, 2, 2, device=device)
    targets = random_targets(9, 2, 1, device)

    def step():
        features = yk.ops.sppf_pool(yk.ops.batch_norm_act(x, None, None, weight, training=True))
        logits = features.view(2, 2, 6, 8, 8).permute(0, 1, 3, 4, 2)
        loss, parts = yk.ops.detection_loss([logits], targets, anchors)
        return loss.detach(), parts, *torch.autograd.grad(loss, (x, weight))

    return step


def test_no_host_synchronisation():
    step = training_step("cuda")
    expected = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(results, expected)


def test_a_side_stream_and_graph_capture():
    step, stream, graph = training_step("cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        expected = step()
    with torch.cuda.graph(graph, stream=stream):  # a launch on any other stream would be missing from it
        results = step()
    graph.replay()
    assert_same_bits(results, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second GPU")
def test_a_device_that_is_not_current():
    results = []
    for device in ("cuda:0", "cuda:1"):
        torch.manual_seed(0)
        results.append([tensor.cpu() for tensor in training_step(device)()])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_over_two_billion_elements(layout):
    x = torch.empty(33, 64, 1024, 1024, dtype=torch.float16, device="cuda", memory_format=layout).normal_()
    mean, variance = torch.zeros(64, device="cuda"), torch.zeros(64, device="cuda")
    out = yk.ops.batch_norm_act(x, mean, variance, training=True, momentum=1.0)
    torch.testing.assert_close((mean, variance), (mean * 0, mean * 0 + 1), rtol=0, atol=2e-3)
    expected = yk.ops.batch_norm_act(x[-1:].double(), mean.double(), variance.double())
    torch.testing.assert_close(out[-1:], expected.half())


def test_a_patched_model_trains_under_autocast_as_the_stock_one_does():
    stock = yk.models.build("yolov5n").cuda()
    images, targets = torch.rand(4, 3, 128, 160, device="cuda"), random_targets(20, 4, 80, "cuda")
    losses = []
    for model in (yk.patch(copy.deepcopy(stock)), stock):
        with torch.autocast("cuda"):
            losses.append(yk.ComputeLoss(model)(model(images), targets)[0])
        losses[-1].backward()
        assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    torch.testing.assert_close(*losses, rtol=1e-2, atol=0)
