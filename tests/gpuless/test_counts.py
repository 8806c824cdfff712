"""What a GPU would be asked to do in a YOLOv5s training step."""

import pytest
import torch

from yolo_kernels.bench.case import Setup

counts = pytest.importorskip("benchmarks.counts", reason="Triton is not installed")
CPU = torch.device("cpu")


def test_the_fused_step_moves_at_most_280_million_elements_per_image():
    setup = Setup(CPU, model="yolov5s", batch=16, size=640)
    fused, _ = counts.count_fused(setup, "triton")
    assert 100e6 < fused.elements / setup.batch <= 280e6
    assert fused.waits == 0
    assert 2 * 49 < fused.launches < 500


def test_what_operators_are_charged():
    x, weight = torch.ones(2, 3, 4, 4, requires_grad=True), torch.ones(5, 3, 1, 1, requires_grad=True)
    gradient, mask = torch.ones(2, 5, 4, 4), torch.ones(2, dtype=torch.bool)
    with counts.Counts() as counted:
        torch.autograd.grad(torch.conv2d(x.mT, weight), [x, weight], gradient)
    assert (counted.elements, counted.launches, counted.waits) == (3 * (96 + 15 + 160), 3, 0)
    with counts.Counts() as counted:
        gradient[mask].sum().item()
    assert counted.waits == 2
