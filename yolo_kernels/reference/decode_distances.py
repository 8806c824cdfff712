"""The predictions of an anchor-free head, whose boxes are four distances from the centre of a cell."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .box_iou import widen


def joined(maps: Sequence[Tensor]) -> Tensor:
    """The levels side by side: (batch, channels, anchors)."""
    return torch.cat([x.flatten(2) for x in maps], 2)


def anchor_table(grids: Sequence[Sequence[int]], strides: Tensor) -> Tensor:
    """(3, anchors): each anchor's x and y in cells, and its stride."""
    tables = []
    for (height, width), stride in zip(grids, strides.float().unbind(), strict=True):
        x, y = (
            torch.arange(side, device=strides.device, dtype=torch.float32) + 0.5 for side in (width, height)
        )
        tables.append(torch.stack(torch.broadcast_tensors(x, y[:, None], stride)).flatten(1))
    return torch.cat(tables, 1)


def decode_boxes(logits: Tensor, bins: Tensor | None, anchors: Tensor, as_corners: bool) -> Tensor:
    """(batch, 4, anchors) in pixels, from (batch, 4 * bins, anchors) and an `anchor_table`.

    A box is four distances from its anchor. Each is the mean of `bins` under a softmax, or without them, the
    logit itself. The arithmetic is in float32 or wider.
    """
    distances = widen(logits)
    if bins is not None:
        with torch.autocast(logits.device.type, enabled=False):
            weights = distances.unflatten(1, (4, -1)).softmax(2)
            distances = (bins.reshape(1, -1).to(weights.dtype) @ weights).squeeze(2)
    centres, strides = anchors[..., :2, :], anchors[..., 2:, :]
    low, high = centres - distances[:, :2], centres + distances[:, 2:]
    return torch.cat([low, high] if as_corners else [(low + high) / 2, high - low], 1) * strides


def decode_distances(
    boxes: Sequence[Tensor],
    scores: Sequence[Tensor],
    grids: Sequence[Sequence[int]],
    strides: Tensor,
    bins: Tensor | None,
    as_corners: bool,
    dtype: torch.dtype,
) -> Tensor:
    decoded = decode_boxes(joined(boxes), bins, anchor_table(grids, strides), as_corners)
    return torch.cat([decoded.to(dtype), joined(scores).sigmoid().to(dtype)], 1)
