"""Inputs for the task-aligned loss."""

from typing import Any, NamedTuple

import torch

from tests.support.tensors import random_targets
from yolo_kernels import ops
from yolo_kernels.runtime.torch_compat import tree_leaves

STRIDES = [8, 16, 32]


class Scene(NamedTuple):
    boxes: Any
    scores: Any
    targets: torch.Tensor
    grids: list

    def with_logits(self, change):
        boxes, scores = (change(x) if torch.is_tensor(x) else [*map(change, x)] for x in self[:2])
        return self._replace(boxes=boxes, scores=scores)

    def as_maps(self):
        def split(logits):
            levels = logits.split([height * width for height, width in self.grids], 2)
            return [level.unflatten(2, grid) for level, grid in zip(levels, self.grids, strict=True)]

        return self.with_logits(split)


def random_scene(device, bins, classes, grids=((8, 12), (4, 6), (2, 3)), images=2, rows=10):
    """The predicted boxes are a few cells wide. With one bin, some of their distances are negative."""
    anchors = sum(height * width for height, width in grids)
    boxes, scores = torch.randn(images, 4 * bins, anchors), 2 * torch.randn(images, classes, anchors) - 2
    boxes = boxes + 1.5 if bins == 1 else boxes - 0.5 * (torch.arange(4 * bins) % bins)[:, None]
    return Scene(
        boxes.to(device), scores.to(device), random_targets(rows, images, classes, device), list(grids)
    )


def loss_and_gradients(scene, options=ops.AlignedLossOptions(), loss_of=ops.task_aligned_loss):  # noqa: B008
    """The loss, its parts, and the gradient of each tensor of logits. Each part gets a different factor."""
    scene = scene.with_logits(lambda logits: logits.detach().requires_grad_())
    loss, parts = loss_of(*scene, STRIDES[: len(scene.grids)], options)
    factors = torch.arange(2, 5, device=loss.device).to(loss.dtype)
    return [loss.detach(), parts, *torch.autograd.grad(loss, tree_leaves(scene[:2]), factors)]
