"""Argument checks that several ops share. They run before any memory is touched."""

from typing import Any

import torch
from torch import Tensor


def check_floating(name: str, tensor: Any, device: torch.device | None = None) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, not {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the other tensors are on {device}")


def check_feature_map(name: str, tensor: Any) -> None:
    check_floating(name, tensor)
    if tensor.dim() != 4:
        raise ValueError(f"{name} must be (batch, channels, height, width), not {tuple(tensor.shape)}")


def index_of(name: str, value: str, choices: tuple[str, ...]) -> int:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return choices.index(value)


def check_first_order(op: str) -> None:
    """Called from a backward pass, where autograd is on only under `create_graph=True`."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"yolo_kernels' {op} has no double backward. For create_graph=True, run the forward pass "
            "under `with yolo_kernels.ops.reference_only():`"
        )
