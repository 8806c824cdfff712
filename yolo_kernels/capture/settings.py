"""The thread's settings that decide what an operator does: grad mode, autocast and saved-tensor hooks."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..runtime import torch_compat as compat


class Settings(NamedTuple):
    has_grad: bool
    is_inference: bool
    autocast: torch.dtype | bool
    saved_tensor_hooks: Any
    has_forward_grad: bool
    is_transformed: bool


def current_settings(device_type: str) -> tuple[Any, ...]:
    """The fields of `Settings`, as a plain tuple, which is quicker to make."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type),
        compat.top_saved_tensor_hooks(True),
        compat.is_forward_grad_enabled(),
        compat.are_transforms_active() or compat.dispatch_mode_count(),
    )


@contextlib.contextmanager
def restored(settings: Settings, device_type: str) -> Iterator[None]:
    """Go back to earlier settings for a while, in order to run what was recorded under them."""
    later_hooks = []
    while (hooks := compat.top_saved_tensor_hooks(True)) and hooks != settings.saved_tensor_hooks:
        later_hooks.append(hooks)
        compat.pop_saved_tensor_hooks()
    dtype = settings.autocast if isinstance(settings.autocast, torch.dtype) else None
    try:
        with (
            torch.inference_mode(settings.is_inference),
            torch.set_grad_enabled(settings.has_grad),
            torch.autocast(device_type, dtype, enabled=dtype is not None),
        ):
            yield
    finally:
        for hooks in reversed(later_hooks):
            compat.push_saved_tensor_hooks(*hooks)
