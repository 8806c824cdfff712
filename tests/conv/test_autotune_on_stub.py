"""Tuning a whole model under CUDA's rules on memory and capture."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import yolo_kernels as yk
from tests import stub_gpu
from yolo_kernels.conv.autotune import backend, trials
from yolo_kernels.conv.autotune.backend import settle
from yolo_kernels.conv.autotune.tuner import Tuner

pytestmark = pytest.mark.stub_gpu


@pytest.fixture
def model(tmp_path, monkeypatch):
    """The first layers of YOLOv5n, with nothing tuned yet."""
    monkeypatch.setenv("YOLO_KERNELS_CACHE", str(tmp_path))
    monkeypatch.setattr(backend, "_on_gpu", Tuner(trials.time_on_gpu))
    return yk.patch(yk.models.build("yolov5n").model[:4].cuda())


def step(forward, images):
    with torch.autocast("cuda"):
        output = forward(images)
    output.backward(output.detach())


def test_a_choice_may_change_between_a_checkpoints_two_runs(model):
    images = torch.empty(2, 3, 64, 64, device="cuda")
    with stub_gpu.counting() as counts:
        settle(lambda: step(lambda x: checkpoint(model, x, use_reentrant=False), images))
    assert counts.kernels["convolve_kernel"] and counts.kernels["weight_gradient_kernel"]


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_tuning_fits_in_the_memory_that_cudnn_needs(model, is_deterministic):
    images = torch.empty(16, 3, 640, 640, device="cuda")
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with yk.ops.use_convolutions("cudnn"):
        step(model, images)
        step(model, images)
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.max_memory_reserved() + 1) / total)
    try:
        flags = torch.backends.cudnn.flags(enabled=True, deterministic=is_deterministic)
        with flags, stub_gpu.counting() as counts:
            settle(lambda: step(model, images))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert counts.kernels["convolve_kernel"]


def test_the_users_own_capture_in_the_middle_of_tuning_loads_and_times_nothing(model):
    images, graph = torch.empty(2, 3, 64, 64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.autocast("cuda", cache_enabled=False):
        model(images)  # this orders the candidates, and the next call would time them
        with torch.cuda.graph(graph), stub_gpu.counting() as counts:
            model(images)
    assert counts.captured and not (counts.compiled or counts.waits or counts.violations)
