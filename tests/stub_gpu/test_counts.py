"""What a GPU would be asked to do for YOLOv5s, as benchmarks/counts reports it."""

import pytest
import torch

from yolo_kernels.bench.case import Setup

host = pytest.importorskip("benchmarks.counts.host")
traffic = pytest.importorskip("benchmarks.counts.traffic", reason="Triton is not installed")

pytestmark = pytest.mark.stub_gpu

SETUP = Setup(torch.device("cuda", 0), model="yolov5s", batch=16, size=640)


def test_the_fused_step_moves_at_most_280_million_elements_per_image():
    fused = traffic.of_fused(SETUP, "triton")
    assert 100e6 < fused.elements_per_image <= 280e6
    assert fused.counts.waits == 0
    assert 2 * 49 < fused.counts.launches < 500


def test_what_operators_are_charged():
    x, weight = torch.ones(2, 3, 4, 4, requires_grad=True), torch.ones(5, 3, 1, 1, requires_grad=True)
    gradient = torch.ones(2, 5, 4, 4)
    with traffic.Meter() as meter:
        torch.autograd.grad(torch.conv2d(x.mT, weight), [x, weight], gradient)
    assert meter.elements == 3 * (96 + 15 + 160)


def test_deterministic_steps_fill_nothing_and_a_replayed_one_makes_under_20_launches():
    with host.deterministic():
        _, eager, *replayed = host.training(SETUP).values()
        counts = eager.count()
        assert (counts.waits, counts.replays) == (0, 0) and counts.fills < 5
        for entrant in replayed:
            counts = entrant.count()
            assert (counts.waits, counts.replays) == (0, 2) and counts.launches < 20, counts.kernels


def test_replayed_inference_is_a_graph_and_its_copies():
    _, _, *replayed = host.inference(SETUP).values()
    for entrant in replayed:
        counts = entrant.count()
        assert (counts.waits, counts.replays) == (0, 1) and counts.launches < 5, counts.kernels
