"""A whole Conv block (CBS) as one op."""

import functools
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..conv.autotune.backend import forced_choice
from ..kernels.convolver import Geometry
from ..plan.bind import Refusal, bind, runs_on_cpu_kernels
from ..plan.builder import Builder
from ..plan.ir import Plan
from ..plan.params import ConvParams
from ..plan.run import run
from ..runtime.checks import check_feature_map
from ..runtime.dispatch import is_traced
from ..runtime.layout import conform, prefers_channels_last, suggests_channels_last
from ..runtime.normalization import NormActArgs
from .batch_norm_act import OP, run_norm_act

_LEAST_PRODUCTS = 2**21
_LEAST_GPU_ELEMENTS = 2**23  # with fewer, host time and not memory traffic probably bounds a block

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
    args = NormActArgs(running_mean, running_var, weight, bias, *settings)
    convolution: Any = stride, padding, dilation, groups
    if _gains_by_plan(x, conv_weight, groups) and (geometry := geometry_of(conv_weight, convolution)):
        out = _run_as_plan(x, conv_weight, geometry, args)
        if out is not None:
            return out
    return run_norm_act(F.conv2d(x, conv_weight, None, *convolution), args, owns_x=True)


def geometry_of(weight: Tensor, settings: Settings) -> Geometry | None:
    """None for padding by name, and for settings that PyTorch refuses."""
    *sizes, groups = settings
    pairs: Any = [tuple(size) if isinstance(size, (list, tuple)) else (size, size) for size in sizes]
    for pair, least in zip((*pairs, (groups, groups)), (1, 0, 1, 1), strict=True):
        if len(pair) != 2 or any(type(number) is not int or number < least for number in pair):
            return None
    return Geometry._make((tuple(weight.shape[2:]), *pairs, groups)) if weight.dim() == 4 else None


@functools.lru_cache(256)
def _plan(geometry: Geometry, inputs: int, outputs: int, has_residual: bool) -> Plan:
    builder = Builder()
    x, residual = builder.input(inputs), builder.input(outputs) if has_residual else None
    out = builder.convolve(x, geometry, outputs)
    return builder.finish([builder.add(residual, out) if residual else out])


def _gains_by_plan(x: Tensor, weight: Tensor, groups: int) -> bool:
    """Whether a convolution of our own could repay a plan's host time. A GPU's needs channels-last too."""
    if groups != 1 or is_traced(x) or x.dim() != 4:
        return False
    backend = OP.select(x)
    if backend.cpu_conv:
        if weight.shape[2:] == (1, 1) and not prefers_channels_last(x):
            return False  # it would gain no more than the transpositions cost
        return runs_on_cpu_kernels(x) and x.numel() * weight.numel() >= _LEAST_PRODUCTS * x.shape[1]
    if not (backend.triton_conv and prefers_channels_last(x)):
        return False
    return not x.is_cuda or x.numel() >= _LEAST_GPU_ELEMENTS or forced_choice() == "triton"


def _run_as_plan(x: Tensor, weight: Tensor, geometry: Geometry, args: NormActArgs) -> Tensor | None:
    """None if a plan does not take it. The other path will then run it, or say what is wrong."""
    optional = (
        args.running_mean,
        args.running_var,
        args.weight,
        args.bias,
        args.residual,
        args.num_batches_tracked,
    )
    if not (x.numel() and weight.numel() and all(isinstance(own, (Tensor, type(None))) for own in optional)):
        return None
    inputs = [x] if args.residual is None else [x, args.residual]
    plan = _plan(geometry, x.shape[1], weight.shape[0], len(inputs) > 1)
    bound = bind(plan, [ConvParams(weight, None, args._replace(residual=None))], inputs)
    if isinstance(bound, Refusal) or any(residual.dtype != bound.schedule.dtype for residual in inputs[1:]):
        return None
    (out,) = run(bound, inputs)
    return out if suggests_channels_last(x) or suggests_channels_last(weight) else conform(out, False)
