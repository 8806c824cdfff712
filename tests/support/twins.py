"""Two copies of a small detector, which take the same training steps: one graphed and one eager."""

import contextlib
import copy

import torch
from torch.utils._pytree import tree_leaves

import yolo_kernels as yk
from tests.support.tensors import random_targets

TWO_LEVELS = {
    "nc": 3,
    "depth_multiple": 1,
    "width_multiple": 1,
    "anchors": [[4, 6, 10, 8], [14, 12, 20, 24]],
    "backbone": [
        [-1, 1, "Conv", [8, 6, 4, 2]],
        [-1, 1, "Conv", [16, 3, 2]],
        [-1, 1, "C3", [16]],
        [-1, 1, "Conv", [16, 3, 2]],
        [-1, 1, "SPPF", [16, 5]],
    ],
    "head": [
        [-1, 1, "nn.Upsample", [None, 2, "nearest"]],
        [[-1, 2], 1, "Concat", [1]],
        [-1, 1, "Conv", [16, 1]],
        [[7, 4], 1, "Detect", ["nc", "anchors"]],
    ],
}


def small_detector(device):
    return yk.patch(yk.models.build(TWO_LEVELS).to(device))


def batch(device, side=32, rows=7, images=2):
    return torch.rand(images, 3, side, side + 16).to(device), random_targets(rows, images, 3, device)


def assert_agree(actual, expected, device=None, is_half=False):
    """A CPU runs the same kernels both ways. A GPU may choose others, or split its sums elsewhere."""
    device = device or tree_leaves(expected)[0].device
    tolerance = 1e-5 if device.type == "cpu" else 2e-2 if is_half else 1e-3
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance / 100, equal_nan=True)


class Learner:
    def __init__(self, model, is_graphed, wrap, make_loss):
        self.model, self.wrapped, self.loss = model, wrap(model), make_loss(model)
        self.optimizer = torch.optim.SGD(model.parameters(), 0.02, 0.9)
        self.scaler = torch.amp.GradScaler(enabled=False)
        self.forward = yk.graphed(self.wrapped, self.loss) if is_graphed else self.eager

    def eager(self, images, targets):
        if type(self.loss) is yk.ComputeLoss:
            return self.loss.from_images(self.wrapped, images, targets)
        return self.loss(self.wrapped(images), targets)

    def step(self, images, targets, update=True, precision=None):
        is_held_back = self.wrapped is not self.model and not update
        with self.wrapped.no_sync() if is_held_back else contextlib.nullcontext():
            with torch.autocast(images.device.type, precision, enabled=precision is not None):
                loss, parts = self.forward(images, targets)
            loss *= 2  # as upstream does
            self.scaler.scale(loss).backward()
        gradients = [parameter.grad for parameter in self.model.parameters()]
        if update:
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
        return loss, parts, gradients


class Twins:
    """Results are compared at each step, and again at the end, when a replay could have overwritten them."""

    def __init__(self, model, wrap=lambda model: model, make_loss=yk.ComputeLoss):
        self.graphed, self.eager = self.both = [
            Learner(copy.deepcopy(model), is_graphed, wrap, make_loss) for is_graphed in (True, False)
        ]
        self.device, self.results = next(model.parameters()).device, []
        self.has_used_half = False

    def step(self, side=32, rows=7, images=2, **options):
        """Whether the step was replayed."""
        inputs, results = batch(self.device, side, rows, images), []
        generator = torch.cuda if self.device.type == "cuda" else torch
        start = generator.get_rng_state()
        for learner in self.both:
            generator.set_rng_state(start)
            result = learner.step(*inputs, **options)
            results.append((result, generator.get_rng_state(), getattr(learner.loss, "balance", 0)))
        self.results.append(results)
        self.has_used_half |= "precision" in options
        assert_agree(*results, is_half=self.has_used_half)
        assert_agree(*(learner.model.state_dict() for learner in self.both), is_half=self.has_used_half)
        return self.graphed.forward.obstacle is None

    def steps(self, count, **options):
        replayed = [self.step(**options) for _ in range(count)]
        assert_agree(*zip(*self.results, strict=True), is_half=self.has_used_half)
        return replayed
