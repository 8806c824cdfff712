"""Detect's sigmoid, grid, permute and concatenation in one pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels import loading
from ..kernels.arguments import MAX_LEVELS
from ..kernels.devices import launch
from ..reference import decode as reference
from ..runtime.checks import check_first_order, check_floating
from ..runtime.dispatch import KERNEL_DTYPES, Op, sample_values, with_gradients
from ..runtime.saving import save, saved
from ..runtime.target_checks import INDEX_LIMIT, readable

_MOST_CHANNELS = 2**24  # kernels number a tile's logits in 32 bits, and NMS returns classes as float32


def decode(levels: Sequence[Tensor], anchors: Tensor, strides: Tensor, classic: bool = False) -> Tensor:
    """Turn logits into (batch, rows, 5 + classes): xywh in pixels, objectness and class probabilities.

    Rows go by level, anchor, y and x. The arithmetic is in float32, and the result is differentiable.

    Args:
        levels: Each level's (batch, anchors, height, width, 5 + classes) logits, with any strides.
        anchors: (levels, anchors, 2), in each level's grid units.
        strides: (levels,): the pixels per cell.
        classic: YOLOv3's exponential decode instead.
    """
    return decode_and_copy(levels, anchors, strides, classic, copy=False)[0]


def decode_and_copy(
    levels: Sequence[Tensor], anchors: Tensor, strides: Tensor, classic: bool, copy: bool
) -> tuple[Tensor, list[Tensor]]:
    """With `copy`, also the contiguous logits that Detect returns, from the same pass where possible."""
    check_levels(levels, anchors, strides)
    kernels = OP.kernels(levels[0])
    inputs = anchors, strides, *levels
    if kernels is None or any(tensor.dtype not in KERNEL_DTYPES for tensor in (anchors, *levels)):
        kernels = None
    elif not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)):
        copies = [logits.new_empty(logits.shape) for logits in levels] if copy else []
        return _run(kernels, levels, anchors, strides, classic, copies), copies

    levels = [logits.contiguous() for logits in levels] if copy else levels
    if kernels is None:
        decoded = reference.decode(levels, anchors, strides, classic)
    else:
        decoded = Decode.apply(kernels, classic, anchors, strides, *levels)
    return decoded, list(levels) if copy else []


def check_levels(levels: Sequence[Tensor], anchors: Tensor, strides: Tensor) -> int:
    """Returns the rows per image."""
    if not isinstance(levels, list | tuple) or not all(isinstance(logits, Tensor) for logits in levels):
        raise TypeError(
            "levels must be a list of each level's logits. A model in evaluation mode returns "
            "(decoded, logits): pass the second"
        )
    if not 1 <= len(levels) <= MAX_LEVELS:
        raise ValueError(f"there must be 1 to {MAX_LEVELS} levels, not {len(levels)}")
    device, first, rows = levels[0].device, levels[0].shape, 0
    check_floating("anchors", anchors, device)
    check_floating("strides", strides, device)
    sizes = anchors.shape
    if len(sizes) != 3 or sizes[0] != len(levels) or sizes[2] != 2:
        raise ValueError(f"anchors must be ({len(levels)}, anchors per level, 2), not {tuple(sizes)}")
    if strides.shape != (len(levels),):
        raise ValueError(f"strides must be ({len(levels)},), one per level, not {tuple(strides.shape)}")
    for level, logits in enumerate(levels):
        check_floating(f"levels[{level}]", logits, device)
        shape = logits.shape
        if len(shape) != 5 or shape[1] != sizes[1] or shape[4] < 6:
            wanted = f"(batch, {sizes[1]}, height, width, 5 + classes)"
            raise ValueError(f"levels[{level}] must be {wanted}, not {tuple(shape)}")
        if shape[0] != first[0] or shape[4] != first[4]:
            raise ValueError(f"levels differ in batch size or classes: {tuple(first)} and {tuple(shape)}")
        rows += shape[1] * shape[2] * shape[3]
    check_size(rows, first[4])
    return rows


def check_size(rows: int, channels: int) -> None:
    if rows > INDEX_LIMIT or channels > _MOST_CHANNELS:
        raise ValueError(
            f"an image may have {INDEX_LIMIT} rows of {_MOST_CHANNELS} channels, not {rows} of {channels}"
        )


def evenly_spaced(logits: Tensor) -> Tensor:
    """Kernels need all cells to be equally far apart, as they are in a convolution's output of any layout."""
    steps = logits.stride()
    return logits if steps[2] == logits.shape[3] * steps[3] else logits.contiguous()


def _run(
    kernels: Any,
    levels: Sequence[Tensor],
    anchors: Tensor,
    strides: Tensor,
    classic: bool,
    copies: list[Tensor],
) -> Tensor:
    batch, per_cell, _, _, channels = levels[0].shape
    rows = per_cell * sum(logits.shape[2] * logits.shape[3] for logits in levels)
    decoded = anchors.new_empty((batch, rows, channels), dtype=reference.result_dtype(levels, anchors))
    levels = [evenly_spaced(logits) for logits in levels]
    launch(kernels.decode, decoded.device, levels, anchors, readable(strides), bool(classic), decoded, copies)
    return decoded


class Decode(torch.autograd.Function):
    """Training never decodes, so backward has no kernel: it differentiates the reference."""

    @staticmethod
    def forward(
        ctx: Any, kernels: Any, classic: bool, anchors: Tensor, strides: Tensor, *levels: Tensor
    ) -> Tensor:
        save(ctx, anchors, strides, *levels)
        ctx.classic = classic
        return _run(kernels, levels, anchors, strides, classic, [])

    @staticmethod
    def backward(ctx: Any, grad_decoded: Tensor) -> tuple[Tensor | None, ...]:
        check_first_order("decode")
        anchors, strides, *levels = inputs = [tensor.detach().requires_grad_() for tensor in saved(ctx)]
        with torch.enable_grad():
            decoded = reference.decode(levels, anchors, strides, ctx.classic)
        return None, None, *torch.autograd.grad(decoded, inputs, grad_decoded)


def sample_levels(device: torch.device) -> tuple[list[Tensor], Tensor, Tensor]:
    """Logits for two images, two levels and three classes, with their anchors and strides."""
    levels = [8 * sample_values(device, 2, 2, size, size + 1, 8) - 4 for size in (6, 3)]
    return (
        levels,
        1 + 3 * sample_values(device, 2, 2, 2),
        torch.tensor([8, 16], dtype=torch.float32, device=device),
    )


def _sample(device: torch.device) -> list[Tensor]:
    levels, anchors, strides = sample_levels(device)
    _, copies = decode_and_copy(levels, anchors, strides, classic=False, copy=True)
    levels = [logits.requires_grad_() for logits in levels]
    return [*with_gradients(decode(levels, anchors, strides), *levels), *copies]


OP = Op("decode", loading.cuda, _sample)
