"""A plan with all that a run of it needs, checked."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..conv import operands as maps
from ..conv.aten import AtenConv
from ..conv.autotune.backend import AutotunedConv
from ..conv.cpu_training import CpuTrainingConv
from ..kernels.convolver import ConvBackend, Operand
from ..runtime.dispatch import KERNEL_DTYPES, Op, is_traced
from ..runtime.layout import conform
from ..runtime.normalization import check_block
from ..runtime.pooling import pooled
from .ir import Add, Convolve, Plan, Pool, Shape, Step, shapes_of
from .params import ConvParams


def convolver_for(kernels: Any) -> ConvBackend:
    if hasattr(kernels, "pack_weight"):
        return CpuTrainingConv(kernels)
    return AutotunedConv(kernels) if hasattr(kernels, "convolve_with_stats") else AtenConv(kernels)


class BoundPlan(NamedTuple):
    plan: Plan
    units: Sequence[ConvParams]
    shapes: dict[int, Shape]
    dtype: torch.dtype
    kernels: Any
    convolver: ConvBackend

    def admit(self, x: Tensor) -> Tensor:
        """An input in the plan's dtype and layout."""
        return (
            conform(x, True) if x.dtype == self.dtype else x.to(self.dtype, memory_format=torch.channels_last)
        )

    def derive(self, step: Step, operands: Sequence[Operand], positions: Tensor | None = None) -> Tensor:
        """The output of a step that has no weights."""
        if isinstance(step, Add):
            return maps.summed(self.kernels, *operands)
        x = maps.joined(self.kernels, operands)
        if isinstance(step, Pool):
            return pooled(x, positions, self.kernels, True, step.sizes, step.chained)
        return x


def runs_in_float32(x: Tensor) -> bool:
    """Whether a convolution of this CPU tensor would, as our own for the CPU do."""
    return x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def _dtype_of(inputs: Sequence[Tensor], units: Sequence[ConvParams]) -> torch.dtype | None:
    """The dtype that the convolutions would run in, if they agree and it has kernels."""
    device = inputs[0].device
    dtypes = {tensor.dtype for tensor in inputs} | {unit.weight.dtype for unit in units}
    if not dtypes <= KERNEL_DTYPES:
        return None
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return dtypes.pop() if len(dtypes) == 1 else None


def job_for(plan: Plan, units: Sequence[ConvParams], inputs: Sequence[Any]) -> BoundPlan | None:
    """None if the kernels cannot take it, or it is wrong. Block by block, it will run or say why not."""
    if any(is_traced(x) or x.dim() != 4 or not x.numel() for x in inputs):
        return None
    kernels, device = Op.registry["batch_norm_act"].kernels(inputs[0]), inputs[0].device
    weights = [unit.weight for unit in units]
    if kernels is None or {tensor.device for tensor in (*inputs, *weights)} != {device}:
        return None
    if any(map(is_traced, {type(weight): weight for weight in weights}.values())):
        return None
    if (dtype := _dtype_of(inputs, units)) is None:
        return None
    try:
        shapes = shapes_of(plan, tuple(x.shape for x in inputs), tuple(weight.shape for weight in weights))
        for step in plan.steps:
            if isinstance(step, Pool) and Op.registry["pool"].kernels(inputs[0]) is None:
                return None
            if isinstance(step, Convolve):
                for unit, output in zip(step.units, step.outputs, strict=True):
                    if not check_block(units[unit].block, shapes[output], device):
                        return None
    except (TypeError, ValueError):
        return None
    return BoundPlan(plan, units, shapes, dtype, kernels, convolver_for(kernels))
