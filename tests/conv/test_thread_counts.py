"""Every layer has tasks for a large machine, and gives the same bits on any threads."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import yolo_kernels as yk
from tests.support.backends import threads, without_plan_replays
from tests.support.tensors import assert_same_bits, random_targets
from yolo_kernels.bench.cases.frozen import enliven
from yolo_kernels.kernels import loading
from yolo_kernels.kernels.precision import cpu_precision, uses_amx
from yolo_kernels.runtime import dispatch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the kernels have one thread")

MANY = 32


def traced(function, on_helpers=True):
    """Its result, and how many threads each of its loops had tasks for."""
    result = []
    loops = loading.cpu().kernels.trace_loops(lambda: result.append(function()), on_helpers)
    return result[0], loops


class Tracer:
    """Passes calls on to the CPU kernels, and keeps each call's loops under the kernel's name."""

    def __init__(self, on_helpers):
        self.on_helpers, self.loops = on_helpers, {}

    def __getattr__(self, name):
        function = getattr(loading.cpu().kernels, name)

        def call(*arguments):
            result, loops = traced(lambda: function(*arguments), self.on_helpers)
            self.loops.setdefault(name, []).append(loops)
            return result

        return call


def step(model, images, on_helpers=True):
    """A training step on a copy of the model. Returns statistics and gradients, and the kernels' loops."""
    tracer, model = Tracer(on_helpers), yk.patch(copy.deepcopy(model))
    torch.manual_seed(0)
    targets = random_targets(40, len(images), model.nc)
    with dispatch.use(loading.cpu()._replace(kernels=tracer, cpu_conv=tracer)), without_plan_replays():
        yk.ComputeLoss(model).from_images(model, images, targets)[0].backward()
    return [*model.buffers(), *(parameter.grad for parameter in model.parameters())], tracer.loops


def test_every_layer_of_a_step_has_tasks_for_32_threads():
    with threads(MANY):
        _, loops = step(yk.models.build("yolov5s"), torch.rand(4, 3, 640, 640))
    # Packing a small weight, before a convolution, and adding up its gradient, after one, need few threads.
    assert {count for own in loops["convolve_with_stats"] for count in own[1:]} == {MANY}
    assert {own[0] for own in loops["convolution_gradients"]} == {MANY}
    for kernel in ("batch_norm_forward", "batch_norm_backward", "pool_forward", "pool_backward"):
        assert {count for own in loops[kernel] for count in own} == {MANY}, kernel


def test_every_convolution_of_one_image_has_tasks_for_32_threads():
    frozen, images = yk.freeze(yk.models.build("yolov5s").eval()), torch.rand(1, 3, 640, 640)
    with threads(MANY):
        frozen(images)  # packs the weights
        _, loops = traced(lambda: frozen(images))
    *body, _ = loops  # the head's last level is small
    assert len(body) > 49 and [count for count in body if count < MANY] in (
        [],
        [16],
    )  # SPPF's pools, by the register's width


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_same_bits_on_any_threads(dtype):
    kernels = loading.cpu().cpu_conv
    if cpu_precision(kernels, dtype) != dtype or uses_amx(kernels, dtype):
        pytest.skip("on this processor, PyTorch runs a step in 16 bits")
    model, images = yk.models.build("yolov5n"), torch.rand(3, 3, 224, 352)
    enliven(model, images[:1])
    frozen, results = yk.freeze(copy.deepcopy(model).eval(), dtype), []
    for count, on_helpers in ((1, False), (2, True), (5, False), (MANY, True)):
        with threads(count):
            with torch.autocast("cpu", enabled=dtype != torch.float32):
                trained, loops = step(model, images, on_helpers)
            results.append([*trained, traced(lambda: frozen(images), on_helpers)[0]])
        assert max(map(max, loops["convolution_gradients"])) == count
    assert_same_bits(results[1:], results[:1] * 3)


@pytest.mark.parametrize("prepare", [yk.patch, yk.freeze])
def test_a_new_thread_honours_set_num_threads(prepare):
    run = torch.no_grad()(prepare(yk.models.build("yolov5n").eval()))
    images = torch.rand(1, 3, 256, 256)
    run(images)
    with threads(3), ThreadPoolExecutor(1) as thread:
        _, loops = thread.submit(traced, lambda: run(images)).result()
    assert loops[0] == max(loops) == 3
