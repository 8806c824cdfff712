"""Small detectors with every kind of step, and their comparison with float64."""

import copy

import torch
from torch import nn

import yolo_kernels as yk
from tests.support.tensors import TINY_MODEL
from yolo_kernels.patching.detector import traced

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
    """A model whose normalisation is far from the identity."""
    model = yk.models.build(config)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.uniform_(module.weight, 0.5, 1.5), nn.init.normal_(module.bias, 0, 0.3)
            module.running_mean.normal_(0, 0.1), module.running_var.uniform_(0.2, 0.6)
    return model


def planned_layers(model):
    return [[layer.number for layer in stage.layers] for stage in traced(model).stages if stage.plan]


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
