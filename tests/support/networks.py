"""Small detectors with every kind of step, and their comparison with float64."""

import copy

import torch
from torch import nn

import yolo_kernels as yk
from tests.support.backends import cpu_calls
from tests.support.tensors import TINY_MODEL
from yolo_kernels.capture import entry
from yolo_kernels.capture.copying import copy_of
from yolo_kernels.capture.stages import PlanStage
from yolo_kernels.runtime.torch_compat import tree_leaves

NEAREST = [None, 2, "nearest"]
TINY_PYRAMID = TINY_MODEL | {
    "anchors": [[4, 4, 8, 8], [8, 8, 16, 16]],
    "backbone": [
        [-1, 1, "Conv", [8, 6, 2, 2]],
        [-1, 2, "C3", [16]],
        [-1, 1, "Conv", [16, 3, 2]],
        [-1, 1, "SPPF", [16, 3]],
    ],
    "head": [
        [-1, 1, "Conv", [8, 1, 1]],
        [-1, 1, "nn.Upsample", NEAREST],
        [[-1, 1], 1, "Concat", [1]],
        [-1, 1, "C3", [16, False]],
        [-1, 1, "Conv", [8, 3, 2]],
        [[-1, 4], 1, "Concat", [1]],
        [-1, 1, "Conv", [16, 1, 1]],
        [[7, 10], 1, "Detect", ["nc", "anchors"]],
    ],
}


def trained(config=TINY_PYRAMID):
    return enlivened(yk.models.build(config))


def enlivened(model):
    """The model, with its normalisation far from the identity."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d) and module.affine:
            nn.init.uniform_(module.weight, 0.5, 1.5), nn.init.normal_(module.bias, 0, 0.3)
            module.running_mean.normal_(0, 0.1), module.running_var.uniform_(0.2, 0.6)
    return model


def plan_stages(model, images):
    """The plans of one call of a copy of the model."""
    schedules = []
    with entry.using(listeners=(lambda _, recording: schedules.extend(recording.schedules),)):
        copy.deepcopy(model)(images)
    stages = (stage for schedule in schedules for segment in schedule.segments for stage in segment.stages)
    return [stage for stage in stages if isinstance(stage, PlanStage)]


class Between(nn.Module):
    """`code(self, x)` between two fused blocks. It may use a third, `inner`."""

    def __init__(self, code):
        super().__init__()
        self.code, self.inner = code, yk.models.Conv(8, 8, 3)
        self.first, self.last = yk.models.Conv(8, 8, 3), yk.models.C3(8, 8)
        enlivened(self)

    def forward(self, x):
        return self.last(self.code(self, self.first(x)))


def _results(model, x):
    x = x.detach().clone().requires_grad_()
    model.zero_grad()
    outputs = tree_leaves(model(x))
    weighted = (out * torch.arange(out.numel()).view(out.shape).sin() for out in outputs if out.requires_grad)
    sum(out.sum() for out in weighted).backward()
    gradients = {name: tensor.grad for name, tensor in [("x", x), *model.named_parameters()]}
    return dict(enumerate(outputs)), gradients, dict(model.named_buffers())


def assert_like_stock(stock, x=None, calls=2, change=None, is_fused=True, recompute=None, tolerance=2e-4):
    """A patched copy gives float64's outputs, strides, gradients and buffers on each call, as does a
    frozen one. `change(model)` comes after the first call. Returns the patched copy."""
    x = torch.randn(2, 8, 6, 7) if x is None else x
    patched, exact = yk.patch(copy.deepcopy(stock), recompute), copy.deepcopy(stock).double()
    for call in range(calls):
        if change and call == 1:
            change(patched), change(exact)
        with cpu_calls() as kernels:
            actual = _results(patched, x)
        assert bool(kernels) == is_fused
        expected = _results(exact, x.double())
        for own, other in zip(actual, expected, strict=True):
            assert_near(own, other, tolerance)
        assert [out.stride() for out in actual[0].values()] == [out.stride() for out in expected[0].values()]
        assert all(
            torch.equal(out, expected[0][i]) for i, out in actual[0].items() if not out.is_floating_point()
        )
    if not hasattr(patched, "step"):
        with torch.no_grad():
            inferring = yk.freeze(patched), copy_of(patched).eval(), exact.eval()
            *actual, expected = (
                dict(enumerate(tree_leaves(own(x.double() if own is exact else x)))) for own in inferring
            )
        for own in actual:
            assert_near(own, expected, tolerance)
    return patched


def outcome(model, images):
    """The logits, the gradients of a fixed function of them, and the buffers."""
    images = images.detach().clone().requires_grad_(images.requires_grad)
    levels = model(images)
    levels = levels if model.training else levels[1]
    weights = [torch.arange(x.numel(), device=x.device).view(x.shape).sin() for x in levels]
    sum((x * weight).sum() for x, weight in zip(levels, weights, strict=True)).backward()
    gradients = {name: tensor.grad for name, tensor in [("images", images), *model.named_parameters()]}
    return {"logits": torch.cat([x.flatten() for x in levels])} | gradients | dict(model.named_buffers())


def exact_outcome(model, images):
    return outcome(yk.unpatch(copy.deepcopy(model)).cpu().double(), images.cpu().double())


def relative_errors(actual, expected):
    """By each tensor's norm. One that is zero but for rounding is judged by the others'."""
    assert {name: x is None for name, x in actual.items()} == {
        name: x is None for name, x in expected.items()
    }
    exact = {name: x.detach().cpu().double() for name, x in expected.items() if x is not None}
    floor = 0.1 * torch.stack([x.norm() for x in exact.values()]).median()
    assert all(actual[name].shape == x.shape for name, x in exact.items())
    return {
        name: ((actual[name].detach().cpu() - x).norm() / x.norm().clamp(floor)).item()
        for name, x in exact.items()
    }


def assert_near(actual, expected, tolerance=1e-4):
    errors = relative_errors(actual, expected)
    assert not {name: error for name, error in errors.items() if not error <= tolerance}
