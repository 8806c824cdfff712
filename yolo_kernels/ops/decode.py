"""Detect's sigmoid, grid, permute and concatenation in one pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels import loading
from ..kernels.allocation import contiguous, empty
from ..kernels.devices import launch
from ..kernels.interfaces import DetectionKernels
from ..reference import decode as reference
from ..reference.decode import Decoding
from ..runtime.checks import ArgumentError, check_floating, check_logits
from ..runtime.dispatch import KERNEL_DTYPES, Op, needs_gradient, sample_values, with_gradients
from ..runtime.higher_order import reference_gradients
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
    decoding = Decoding(anchors, strides, bool(classic))
    check_levels(levels, decoding)
    has_kernel = all(tensor.dtype in KERNEL_DTYPES for tensor in (anchors, *levels))
    kernels = OP.kernels(levels[0]) if has_kernel else None
    if kernels is not None and not needs_gradient(anchors, strides, *levels):
        copies = [empty(logits, logits.shape) for logits in levels] if copy else []
        return _run(kernels, levels, decoding, copies), copies

    levels = [logits.contiguous() for logits in levels] if copy else levels
    if kernels is None:
        decoded = reference.decode(levels, decoding)
    else:
        decoded = Decode.apply(kernels, decoding, anchors, strides, *levels)
    return decoded, list(levels) if copy else []


def check_levels(levels: Sequence[Tensor], decoding: Decoding) -> int:
    """Returns the rows per image."""
    check_logits("levels", levels, decoding.anchors)
    check_floating("strides", decoding.strides, levels[0].device)
    if (shape := decoding.strides.shape) != (len(levels),):
        raise ArgumentError(f"strides must be ({len(levels)},), one per level, not {tuple(shape)}")
    rows = _rows(levels)
    check_size(rows, levels[0].shape[4])
    return rows


def _rows(levels: Sequence[Tensor]) -> int:
    return sum(anchors * height * width for _, anchors, height, width, _ in (x.shape for x in levels))


def check_size(rows: int, channels: int) -> None:
    if rows > INDEX_LIMIT or channels > _MOST_CHANNELS:
        raise ArgumentError(
            f"an image may have {INDEX_LIMIT} rows of {_MOST_CHANNELS} channels, not {rows} of {channels}"
        )


def evenly_spaced(logits: Tensor) -> Tensor:
    """Kernels need all cells to be equally far apart, as they are in a convolution's output of any layout."""
    steps = logits.stride()
    return logits if steps[2] == logits.shape[3] * steps[3] else contiguous(logits)


def _run(
    kernels: DetectionKernels, levels: Sequence[Tensor], decoding: Decoding, copies: list[Tensor]
) -> Tensor:
    anchors, strides, classic = decoding
    batch, _, _, _, channels = levels[0].shape
    decoded = empty(anchors, (batch, _rows(levels), channels), reference.result_dtype(levels, anchors))
    levels = [evenly_spaced(logits) for logits in levels]
    launch(kernels.decode, decoded.device, levels, anchors, readable(strides), classic, decoded, copies)
    return decoded


class Decode(torch.autograd.Function):
    """Training never decodes, so the backward pass has no kernel: it differentiates the reference."""

    @staticmethod
    def forward(
        ctx: Any,
        kernels: DetectionKernels,
        decoding: Decoding,
        anchors: Tensor,
        strides: Tensor,
        *levels: Tensor,
    ) -> Tensor:
        save(ctx, anchors, strides, *levels)
        ctx.decoding = decoding
        return _run(kernels, levels, decoding, [])

    @staticmethod
    def backward(ctx: Any, grad_decoded: Tensor) -> tuple[Tensor | None, ...]:
        def decoded(anchors: Tensor, strides: Tensor, *levels: Tensor) -> Tensor:
            return reference.decode(levels, ctx.decoding._replace(anchors=anchors, strides=strides))

        return None, None, *reference_gradients(decoded, saved(ctx), [grad_decoded], ctx.needs_input_grad[2:])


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


OP: Op[DetectionKernels] = Op("decode", loading.cuda, _sample)
