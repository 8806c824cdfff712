"""Assigns each target to anchors and cells. The arithmetic is float32 whatever the inputs' dtype."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# The centre cell, then its neighbours to the left, above, to the right and below.
NEIGHBOUR_SHIFTS = ((0.0, 0.0), (0.5, 0.0), (0.0, 0.5), (-0.5, 0.0), (0.0, -0.5))

FAULTS = (
    "a value is NaN or infinite",
    "the image index is not a whole number that indexes the batch",
    "the class is not a whole number that indexes the classes",
    "the width or height is negative",
)

LARGEST_INDEX = 2**24  # float32 holds every whole number up to here


class Matches(NamedTuple):
    """Each level's matches, ordered by neighbour, anchor and row, then zeros up to a fixed capacity."""

    indices: Tensor
    """int32 (levels, capacity, 5): image, anchor, y, x and class. A negative class stays negative."""
    boxes: Tensor
    """float32 (levels, capacity, 4): the centre relative to the cell, and the size, in grid units."""
    counts: Tensor
    """int32 (levels,): how many matches each level has."""


def _zeros(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return like.new_zeros(shape, dtype=dtype)


def allocate_matches(targets: Tensor, anchors: Tensor, new: Callable[..., Tensor] = _zeros) -> Matches:
    levels, per_level, _ = anchors.shape
    capacity = len(NEIGHBOUR_SHIFTS) * per_level * targets.shape[0]
    return Matches(
        new(targets, (levels, capacity, 5), torch.int32),
        new(targets, (levels, capacity, 4), torch.float32),
        new(targets, (levels,), torch.int32),
    )


def first_fault(targets: Tensor, images: int, classes: int) -> tuple[int, int] | None:
    """The first bad row, and the position of its cause in `FAULTS`.

    A row of zero width or height is padding, whatever else it holds. A negative index counts from the end.
    With a single class there is no class loss, so any whole number will do as the class.
    """
    targets = targets.detach().float()
    indices, sizes = targets[:, :2], targets[:, 4:]
    limits = targets.new_tensor([images, classes if classes > 1 else LARGEST_INDEX])
    bad_indices = (indices < -limits) | (indices >= limits) | (indices.frac() != 0)
    causes = [~targets.isfinite().all(1), *bad_indices.unbind(1), (sizes < 0).any(1)]
    faults = (torch.stack(causes, 1) & (sizes != 0).all(1, True)).nonzero()
    return (int(faults[0, 0]), int(faults[0, 1])) if len(faults) else None


def match_level(
    targets: Tensor, anchors: Tensor, grid_size: Sequence[int], anchor_t: float, classic: bool
) -> tuple[Tensor, Tensor]:
    """One level's indices and boxes, without padding. `anchors` is (anchors, 2)."""
    targets, anchors = targets.detach().float(), anchors.detach().float()[:, None]
    grid = targets.new_tensor([grid_size[1], grid_size[0]])
    centres, sizes = targets[:, 2:4] * grid, targets[:, 4:] * grid

    from_edges = torch.cat([centres, grid - centres], 1).T
    near = (from_edges > 1) & (from_edges.frac() < 0.5)
    if classic:
        intersection = torch.minimum(sizes, anchors).prod(-1)
        best = (intersection / (sizes.prod(-1) + anchors.prod(-1) - intersection)).argmax(0)
        fits, near = best == torch.arange(len(anchors), device=best.device)[:, None], torch.zeros_like(near)
    else:
        ratios = sizes / anchors
        fits = torch.maximum(ratios, 1 / ratios).amax(-1) < anchor_t
    neighbours = torch.cat([(sizes > 0).all(1)[None], near])
    neighbour, anchor, row = (neighbours[:, None] & neighbours[0] & fits).nonzero().unbind(1)

    shifted = centres[row] - targets.new_tensor(NEIGHBOUR_SHIFTS)[neighbour]
    cells = torch.minimum(shifted.clamp(min=0), grid - 1).long()
    image, label = targets[row, :2].long().unbind(1)
    indices = torch.stack([image, anchor, cells[:, 1], cells[:, 0], label], 1)
    return indices, torch.cat([centres[row] - cells, sizes[row]], 1)


def build_targets(
    targets: Tensor,
    anchors: Tensor,
    grid_sizes: Sequence[Sequence[int]],
    anchor_t: float,
    classic: bool,
    images: int = 0,
) -> Matches:
    """`images` is the batch size, from which a negative image index counts."""
    matches = allocate_matches(targets, anchors)
    for level, grid_size in enumerate(grid_sizes):
        indices, boxes = match_level(targets, anchors[level], grid_size, anchor_t, classic)
        indices[:, 0] += images * (indices[:, 0] < 0)
        count = boxes.shape[0]
        matches.indices[level, :count] = indices
        matches.boxes[level, :count] = boxes
        matches.counts[level] = count
    return matches
