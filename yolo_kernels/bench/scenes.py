"""Built-in inputs for decode and NMS: the logits of an imaginary detector that is as sure as a trained one.

At 640 px, an image has about 3,400 candidates at a threshold of 0.001 and 75 at 0.25, which is a little more
than yolov5n finds on COCO.
"""

import torch
from torch import Tensor

from ..models import Detect
from ..reference.nms import MOST_CANDIDATES

_OBJECTS_PER_IMAGE = 7


def _level(
    centres: Tensor, sizes: Tensor, labels: Tensor, anchors: Tensor, side: int, classes: int
) -> Tensor:
    """Each cell and anchor predicts the object that suits it best, and doubts it by distance and misfit."""
    cells = torch.cartesian_prod(torch.arange(side), torch.arange(side)).flip(1)
    offsets = centres[:, None, None] - cells[:, None]  # (images, 1, cells, objects, 2)
    scales = sizes[:, None, None] / anchors[:, None, None]  # (images, anchors, 1, objects, 2)
    doubts = 2 * (offsets - 0.5).norm(dim=4) + 1.3 * scales.log().square().sum(4)
    doubt, chosen = doubts.min(3, keepdim=True)
    fractions = torch.cat(torch.broadcast_tensors((offsets + 0.5) / 2, scales.sqrt() / 2), 4)
    box = fractions.take_along_dim(chosen[..., None], 3)[..., 0, :].logit(0.02)
    objectness = (1.7 - doubt + 0.5 * torch.randn_like(doubt)).maximum(2 * torch.randn_like(doubt) - 11.3)
    scores = 1.4 * torch.randn(*doubt.shape[:3], classes) - 7.5
    scores.scatter_add_(3, labels[:, None, None].take_along_dim(chosen, 3), torch.full_like(doubt, 9.5))
    return torch.cat([box + 0.15 * torch.randn_like(box), objectness, scores], 3).unflatten(2, (side, side))


def typical_logits(head: Detect, batch: int, size: int) -> list[Tensor]:
    """Each level's (batch, anchors, height, width, 5 + classes) logits, on the CPU."""
    shape = batch, _OBJECTS_PER_IMAGE
    centres, labels = size * torch.rand(*shape, 2), torch.randint(head.nc, shape)
    sizes = size * 0.03 * 18 ** torch.rand(*shape, 1) * (0.7 + 0.6 * torch.rand(*shape, 2))
    return [
        _level(centres / stride, sizes / stride, labels, anchors, int(size // stride), head.nc)
        for anchors, stride in zip(head.anchors, head.stride.tolist(), strict=True)
    ]


def crowd(classes: int, people: int = 250, size: int = 1280) -> Tensor:
    """One decoded image of 30,000 candidates of one class. So few are kept that NMS must see them all."""
    centres = size * torch.rand(people, 2)
    boxes = torch.cat([centres, (30 + 20 * torch.rand(people, 1)) * torch.tensor([1, 2.5])], 1)
    rows = torch.zeros(MOST_CANDIDATES, 5 + classes)
    rows[:, :4] = boxes[torch.randint(people, (MOST_CANDIDATES,))] + torch.randn(MOST_CANDIDATES, 4)
    rows[:, 4], rows[:, 5] = torch.linspace(0.3, 1, MOST_CANDIDATES)[torch.randperm(MOST_CANDIDATES)], 1
    return rows[None]
