"""`explain`."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..capture.wrapping import forward_of, is_switched_on
from ..families.yolov5 import head
from ..runtime.dispatch import KERNEL_DTYPES, Op
from . import detector
from .blocks import fusion_of
from .stages import Stage
from .switching import modules_of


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


def _detector_verdict(module: nn.Module) -> tuple[str | None, str | None]:
    stages = detector.traced(module).stages
    if planned := sum(len(stage.layers) for stage in stages if stage.plan):
        layers = sum(len(stage.layers) for stage in stages)
        return _kernel(_a_weight_of(module), f"fused network, {planned} of {layers} layers", "batch_norm_act")
    return None, "none of its layers can be fused with another"


def _stages_by_module(model: nn.Module) -> dict[nn.Module, Stage]:
    """The stage of each layer of a patched detector, and of each block inside a planned layer."""
    detectors = [
        module for module in model.modules() if is_switched_on(module) and detector.is_detector(module)
    ]
    return {
        block: stage
        for module in detectors
        for stage in detector.traced(module).stages
        for layer in stage.layers
        for block in (layer.module.modules() if stage.plan else [layer.module])
    }


def _verdict(module: nn.Module, stage: Stage | None) -> tuple[str | None, str | None]:
    is_detector, fusion = detector.is_detector(module), fusion_of(forward_of(module))
    is_head = head.is_head(module)
    if stage and stage.plan and str not in map(type, units := stage.units()):
        return _kernel(units[0].weight, "in the fused network", "batch_norm_act")
    if not is_detector and not is_head and fusion is None:
        return None, stage.obstacle if stage else "its forward has no fused form"
    if not is_switched_on(module):
        return None, "it is not patched"
    if is_head:
        reason = head.obstacle(module)
        return (None, reason) if reason else _kernel(_a_weight_of(module), "decode", "decode")
    if fusion is None:
        return _detector_verdict(module)
    if isinstance(reason := fusion.arguments(module), str):
        return None, reason
    return _kernel(_a_weight_of(module), fusion.title, fusion.op)


def _a_weight_of(module: nn.Module) -> Tensor:
    return next(module.parameters(), torch.empty(0))


def _kernel(tensor: Tensor, title: str, op: str) -> tuple[str | None, str | None]:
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
    modules, stages = modules_of(model), _stages_by_module(model)
    return Explanation(
        Row(name, type(module).__name__, *_verdict(module, stages.get(module)))
        for name, module in modules
        if not type(module).__module__.startswith("torch.")
    )
