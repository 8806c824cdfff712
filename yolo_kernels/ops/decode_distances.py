"""An anchor-free head's softmax, grid, sigmoid and concatenation in one pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels import loading
from ..kernels.allocation import empty
from ..kernels.devices import launch
from ..kernels.interfaces import DetectionKernels
from ..reference import decode_distances as reference
from ..reference.task_aligned_loss import Logits
from ..runtime.anchor_free import checked_logits, kernels_can_read, with_even_cells
from ..runtime.checks import ArgumentError, check_floating
from ..runtime.dispatch import KERNEL_DTYPES, Op, is_traced, needs_gradient, sample_values
from ..runtime.target_checks import readable


def decode_distances(
    boxes: Logits,
    scores: Logits,
    grids: Sequence[Sequence[int]],
    strides: Tensor,
    bins: Tensor | None = None,
    as_corners: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Turn an anchor-free head's logits into (batch, 4 + classes, anchors): xywh in pixels, then scores.

    Training never decodes, so the reference runs wherever a gradient is needed.

    Args:
        boxes: (batch, 4 * bins, anchors) logits, or a list of each level's (batch, 4 * bins, height, width).
        scores: (batch, classes, anchors) logits, or such a list.
        grids: Each level's (height, width).
        strides: (levels,): the pixels per cell.
        bins: The distance in cells that each of a side's logits stands for. Without them, a side has one
            logit, which is its distance.
        as_corners: Give xyxy instead.
        dtype: Of the result. By default, that of `scores`.
    """
    sizes = [tuple(grid) for grid in grids]
    box_maps, score_maps = checked_logits(boxes, scores, sizes)
    first, dtype = box_maps[0], dtype or score_maps[0].dtype
    _check_constants(first, len(sizes), strides, bins)

    maps, constants = [*box_maps, *score_maps], [strides] if bins is None else [strides, bins]
    has_kernel = (
        kernels_can_read(maps)
        and dtype in KERNEL_DTYPES
        and len(first) > 0
        and (bins is None or bins.numel() > 1)
        and not (any(map(is_traced, constants)) or needs_gradient(*maps, *constants))
    )
    if (kernels := OP.kernels(first) if has_kernel else None) is None:
        return reference.decode_distances(box_maps, score_maps, sizes, strides, bins, as_corners, dtype)
    anchors = sum(height * width for height, width in sizes)
    decoded = empty(first, (len(first), 4 + score_maps[0].shape[1], anchors), dtype)
    logits = with_even_cells(box_maps), with_even_cells(score_maps)
    values = None if bins is None else readable(bins).flatten()
    launch(
        kernels.decode_distances,
        first.device,
        *logits,
        sizes,
        readable(strides),
        values,
        bool(as_corners),
        decoded,
    )
    return decoded


def _check_constants(boxes: Tensor, levels: int, strides: Tensor, bins: Tensor | None) -> None:
    if not (isinstance(strides, Tensor) and strides.shape == (levels,) and strides.device == boxes.device):
        raise ArgumentError(f"strides must be a ({levels},) tensor on {boxes.device}, not {strides!r}")
    if bins is not None:
        check_floating("bins", bins, boxes.device)
    if boxes.shape[1] != (channels := 4 if bins is None else 4 * bins.numel()):
        raise ArgumentError(f"for these bins, boxes must have {channels} channels, not {boxes.shape[1]}")


def _sample(device: torch.device) -> list[Tensor]:
    """Bins and logits in one piece, then plain distances and channels-last maps."""
    grids, strides = [(6, 7), (3, 4)], 8 + 8 * sample_values(device, 2)
    boxes, scores = (4 * sample_values(device, 2, size, 54) - 2 for size in (16, 3))
    maps = [sample_values(device, 2, *grid, 7).permute(0, 3, 1, 2) for grid in grids]
    return [
        decode_distances(boxes, scores, grids, strides, sample_values(device, 4)),
        decode_distances([x[:, :4] for x in maps], [x[:, 4:] for x in maps], grids, strides, as_corners=True),
    ]


OP: Op[DetectionKernels] = Op("decode_distances", loading.cuda, _sample)
