"""`explain`."""

import itertools
from typing import NamedTuple

import torch
from torch import nn

from ..ops.dispatch import KERNEL_DTYPES, Op
from . import detector, head, layout
from .blocks import fusion_of
from .switching import modules_of
from .wrapping import forward_of, is_switched_on


class Row(NamedTuple):
    name: str
    type: str
    kernel: str | None
    """The fused op and its back end, if one runs."""
    reason: str | None
    """Why none does."""


class Explanation(list[Row]):
    """One row per block. It prints as a table."""

    def __repr__(self) -> str:
        cells = [(row.name or "(model)", row.type, row.kernel or f"stock: {row.reason}") for row in self]
        name_width, type_width = (max((len(line[i]) for line in cells), default=0) for i in (0, 1))
        return "\n".join(f"{name:{name_width}}  {kind:{type_width}}  {note}" for name, kind, note in cells)


def _verdict(module: nn.Module) -> tuple[str | None, str | None]:
    is_detector, fusion = detector.is_detector(module), fusion_of(forward_of(module))
    is_head = head.is_head(module)
    if not is_detector and not is_head and fusion is None:
        return None, "its forward has no fused form"
    if not is_switched_on(module):
        return None, "it is not patched"
    if is_head:
        reason = head.obstacle(module)
        return (None, reason) if reason else _kernel(module, "decode", "decode")
    if fusion is None:
        reason = layout.obstacle(module)
        return (None, f"not channels-last, since {reason}") if reason else ("channels-last", None)
    if isinstance(reason := fusion.arguments(module), str):
        return None, reason
    return _kernel(module, fusion.title, fusion.op)


def _kernel(module: nn.Module, title: str, op: str) -> tuple[str | None, str | None]:
    tensor = next(itertools.chain(module.parameters(), [torch.empty(0)]))
    if tensor.dtype not in KERNEL_DTYPES:
        return None, f"{tensor.dtype} has no kernel"
    backend = Op.registry[op].backend(tensor.device)
    if backend.kernels is None:
        return None, backend.problem or f"{tensor.device.type} has no kernel"
    return f"{title}: {backend.name}", None


def explain(model: nn.Module) -> Explanation:
    """For each block, the kernel that a call would run now, or why none would.

    PyTorch's own layers are left out: they belong to the block that holds them.
    """
    return Explanation(
        Row(name, type(module).__name__, *_verdict(module))
        for name, module in modules_of(model)
        if not type(module).__module__.startswith("torch.")
    )
