"""The grids that upstream's Detect caches, and decodes with in place of its `anchors`.

It rebuilds a level's `grid` and `anchor_grid` only when that level's size changes, so an edit of the anchors
takes effect only then. We keep the caches exactly as it would, and read the anchors from them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...runtime.torch_compat import version_of
from ..swapping import require
from .versions import HeadTraits

_ODD_CACHE = "its cached grids are not those that it would build"

_checked = WeakIdKeyDictionary()  # cached tensors that hold what the kernel assumes, with their versions


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version_of(tensor)


def _build(head: Any, traits: HeadTraits, level: int, height: int, width: int) -> tuple[Tensor, ...]:
    """A level's grid of cells, and its anchor grid if the version caches one."""
    if traits.anchors == "cached":
        return head._make_grid(width, height, level)
    return (head._make_grid(width, height).to(head.anchors.device),)


def _check(head: Any, traits: HeadTraits, level: int, grid: Tensor, *anchor_grids: Tensor) -> None:
    """A cache may come from another version's checkpoint, or have been edited."""
    expected = _build(head, traits, level, *grid.shape[2:4])[0]
    is_standard = grid.shape == expected.shape and not grid.requires_grad
    require(is_standard and torch.equal(grid, expected.to(grid)), _ODD_CACHE)
    for sizes in anchor_grids:
        require(sizes.shape == grid.shape and bool((sizes == sizes[:, :, :1, :1]).all()), _ODD_CACHE)


def cached_anchors(head: Any, traits: HeadTraits, sizes: Sequence[Sequence[int]]) -> Tensor:
    """The (levels, anchors, 2) sizes in pixels that the head would decode levels of these sizes with."""
    caches = [head.grid, head.anchor_grid] if traits.anchors == "cached" else [head.grid]
    require(all(type(cache) is list and len(cache) == head.nl for cache in caches), _ODD_CACHE)
    for level, grid in enumerate(head.grid):
        tensors: Sequence[Tensor] = [cache[level] for cache in caches]
        if grid.shape[2:4] != sizes[level]:
            tensors = _build(head, traits, level, *sizes[level])
            for cache, tensor in zip(caches, tensors, strict=True):
                cache[level] = tensor
        elif any(_checked.get(tensor) != _version(tensor) for tensor in tensors):
            _check(head, traits, level, *tensors)
        else:
            continue
        _checked.update((tensor, _version(tensor)) for tensor in tensors)

    if traits.anchors == "cached":
        return torch.stack([grid[0, :, 0, 0] for grid in head.anchor_grid])
    pixels = head.anchor_grid.view(head.nl, head.na, 2)
    return pixels.to(torch.promote_types(pixels.dtype, head.grid[0].dtype))
