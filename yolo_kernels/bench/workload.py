"""Built-in inputs: a model's shapes, and targets like COCO's."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from .. import ComputeLoss, models
from ..ops import reference_only
from . import upstream
from .case import Setup

TARGETS_PER_IMAGE = 28  # a mosaic of four COCO images


@functools.cache
def skeleton(name: str) -> models.DetectionModel:
    """A model to read shapes and settings from."""
    return models.build(name).eval()


def normalized_shapes(setup: Setup) -> list[tuple[int, ...]]:
    """The distinct shapes that the model's BatchNorm layers see, largest first."""
    model, shapes = skeleton(setup.model), set()
    hooks = [
        module.register_forward_hook(lambda _, __, out: shapes.add((setup.batch, *out.shape[1:])))
        for module in model.modules()
        if isinstance(module, nn.BatchNorm2d)
    ]
    with torch.no_grad():
        model(torch.empty(0, model.yaml.get("ch", 3), setup.size, setup.size))
    for hook in hooks:
        hook.remove()
    return sorted(shapes, key=lambda shape: (torch.Size(shape).numel(), shape), reverse=True)


def random_targets(setup: Setup, classes: int) -> Tensor:
    """Boxes whose sides are log-uniform from 1.5% to 60% of the image."""
    rows = setup.batch * TARGETS_PER_IMAGE
    images = torch.arange(rows)[:, None] // TARGETS_PER_IMAGE
    sizes = 0.02 * 22 ** torch.rand(rows, 1) * 0.75 * 1.8 ** torch.rand(rows, 2)
    centres = sizes / 2 + (1 - sizes) * torch.rand(rows, 2)
    return torch.cat([images, torch.randint(classes, (rows, 1)), centres, sizes], 1).to(setup.device)


def stock_loss(model: models.DetectionModel) -> tuple[str, Any]:
    """Upstream's loss if it is installed and applies, otherwise ours in plain PyTorch, and which it is."""
    if upstream.is_installed() and not getattr(model.head, "classic", False):
        return "upstream", upstream.load("utils.loss").ComputeLoss(model)
    return "reference", reference_only()(ComputeLoss(model))
