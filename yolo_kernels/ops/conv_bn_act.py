"""A whole Conv block (CBS) as one op."""

import functools
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..conv.autotune.backend import forced_choice
from ..kernels.convolver import Geometry
from ..plan.bind import job_for, runs_in_float32
from ..plan.ir import Builder, Plan
from ..plan.params import ConvParams
from ..plan.run import run
from ..runtime.checks import check_feature_map
from ..runtime.dispatch import is_traced
from ..runtime.layout import prefers_channels_last
from ..runtime.normalization import NormActArgs
from .batch_norm_act import OP, run_block

_LEAST_PRODUCTS = 2**21
_LEAST_GPU_ELEMENTS = 2**23  # with fewer, the host and not the memory should bound a block

Size = int | tuple[int, ...]
Settings = tuple[Size, Any, Size, int]
"""A convolution's stride, padding, dilation and groups."""


def conv_bn_act(
    x: Tensor,
    conv_weight: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    act: str = "silu",
    *,
    stride: Size = 1,
    padding: Size | str | None = None,
    dilation: Size = 1,
    groups: int = 1,
    negative_slope: float = 0.1,
    residual: Tensor | None = None,
    num_batches_tracked: Tensor | None = None,
    process_group: Any = None,
) -> Tensor:
    """A convolution without bias, then `batch_norm_act`. `padding` defaults to half the dilated kernel.

    With neither `training` nor running statistics the block is folded: nothing is normalised, and `bias` is
    the convolution's.
    """
    if padding is None:
        check_feature_map("conv_weight", conv_weight)
        steps = (dilation, dilation) if isinstance(dilation, int) else dilation
        padding = tuple((d * (k - 1) + 1) // 2 for k, d in zip(conv_weight.shape[2:], steps, strict=True))
    settings = training, momentum, eps, act, negative_slope, residual, num_batches_tracked, process_group
    unit = ConvParams(conv_weight, NormActArgs(running_mean, running_var, weight, bias, *settings))
    return run_unit(x, unit, (stride, padding, dilation, groups))


def geometry_of(weight: Tensor, settings: Settings) -> Geometry | None:
    """None for padding by name, and for settings that PyTorch refuses."""
    *sizes, groups = settings
    pairs: Any = [tuple(size) if isinstance(size, list | tuple) else (size, size) for size in sizes]
    for pair, least in zip((*pairs, (groups, groups)), (1, 0, 1, 1), strict=True):
        if len(pair) != 2 or any(type(number) is not int or number < least for number in pair):
            return None
    return Geometry._make((tuple(weight.shape[2:]), *pairs, groups)) if weight.dim() == 4 else None


@functools.cache
def _plan(geometry: Geometry, has_residual: bool) -> Plan:
    builder = Builder()
    x, residual = builder.input(), builder.input() if has_residual else None
    out = builder.convolve(x, geometry)
    return builder.finish([builder.add(residual, out) if residual else out])


def _gains_by_plan(x: Tensor, weight: Tensor, groups: int) -> bool:
    """Whether a convolution of our own could repay a plan's host time. A GPU's needs channels-last too."""
    if groups != 1 or is_traced(x) or x.dim() != 4:
        return False
    kernels = OP.kernels(x)
    if hasattr(kernels, "pack_weight"):
        if weight.shape[2:] == (1, 1) and not prefers_channels_last(x):
            return False  # it would gain no more than the transpositions cost
        return runs_in_float32(x) and x.numel() * weight.numel() >= _LEAST_PRODUCTS * x.shape[1]
    if not (hasattr(kernels, "convolve_with_stats") and prefers_channels_last(x)):
        return False
    return not x.is_cuda or x.numel() >= _LEAST_GPU_ELEMENTS or forced_choice() == "triton"


def run_unit(x: Tensor, unit: ConvParams, settings: Settings) -> Tensor:
    if _gains_by_plan(x, unit.weight, settings[3]) and (geometry := geometry_of(unit.weight, settings)):
        inputs = [x] if unit.block.residual is None else [x, unit.block.residual]
        job = job_for(_plan(geometry, len(inputs) > 1), [unit], inputs)
        if job and all(residual.dtype == job.dtype for residual in inputs[1:]):
            (out,) = run(job, inputs)
            return out if prefers_channels_last(x) or prefers_channels_last(unit.weight) else out.contiguous()
    return run_block(F.conv2d(x, unit.weight, None, *settings), unit.block, owns_x=True)
