"""Argument checks that several ops share. They run before any memory is touched."""

from typing import Any

import torch
from torch import Tensor

from ..kernels.arguments import MAX_LEVELS


class ArgumentError(ValueError):
    """An op does not take these arguments. It has changed nothing, so the caller may try other code."""


class ArgumentTypeError(ArgumentError, TypeError):
    """An `ArgumentError` about an argument's type or dtype."""


def check_floating(name: str, tensor: Any, device: torch.device | None = None) -> None:
    if not isinstance(tensor, Tensor):
        raise ArgumentTypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if not tensor.is_floating_point():
        raise ArgumentTypeError(f"{name} must have a floating-point dtype, not {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise ArgumentError(f"{name} is on {tensor.device}, but the other tensors are on {device}")


def check_feature_map(name: str, tensor: Any) -> None:
    check_floating(name, tensor)
    if tensor.dim() != 4:
        raise ArgumentError(f"{name} must be (batch, channels, height, width), not {tuple(tensor.shape)}")


def check_logits(name: str, levels: Any, anchors: Any) -> None:
    """Each level must be (batch, anchors, height, width, 5 + classes), on the device of the anchors."""
    if not isinstance(levels, (list, tuple)) or not all(isinstance(logits, Tensor) for logits in levels):
        raise ArgumentTypeError(
            f"{name} must be a list of each level's logits. A model in evaluation mode returns "
            "(decoded, logits): pass the second"
        )
    device = levels[0].device if levels else None
    check_anchors(anchors, len(levels), device)
    first, per_cell = levels[0].shape, anchors.shape[1]
    for level, logits in enumerate(levels):
        if not logits.is_floating_point() or logits.device != device:
            check_floating(f"{name}[{level}]", logits, device)
        shape = logits.shape
        if len(shape) != 5 or shape[1] != per_cell or shape[4] < 6:
            wanted = f"(batch, {per_cell}, height, width, 5 + classes)"
            raise ArgumentError(f"{name}[{level}] must be {wanted}, not {tuple(shape)}")
        if shape[0] != first[0] or shape[4] != first[4]:
            raise ArgumentError(f"{name} differ in batch size or classes: {tuple(first)} and {tuple(shape)}")


def check_anchors(anchors: Any, levels: int, device: torch.device | None) -> None:
    if not 1 <= levels <= MAX_LEVELS:
        raise ArgumentError(f"there must be 1 to {MAX_LEVELS} levels, not {levels}")
    check_floating("anchors", anchors, device)
    shape = anchors.shape
    if len(shape) != 3 or shape[0] != levels or shape[1] < 1 or shape[2] != 2:
        raise ArgumentError(f"anchors must be ({levels}, anchors per level, 2), not {tuple(shape)}")


def index_of(name: str, value: str, choices: tuple[str, ...]) -> int:
    if value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return choices.index(value)
