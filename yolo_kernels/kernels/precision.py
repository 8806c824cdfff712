"""Where 16-bit convolutions are the faster ones, and who computes them."""

import math

import torch

from . import loading
from .convolver import ConvProblem
from .interfaces import CpuConvKernels

PRECISIONS = (torch.float32, torch.bfloat16, torch.float16)

# An AMX tile is 32 inputs deep and 16 outputs wide. From about these sizes, its speed should repay what
# PyTorch's convolution adds: repacking the weight, and a pass for the activation. They are not measured.
_LEAST_AMX_INPUTS, _LEAST_AMX_DEPTH, _LEAST_AMX_OUTPUTS = 32, 128, 32


def cpu_precision(kernels: CpuConvKernels | None, wanted: torch.dtype) -> torch.dtype:
    """`wanted` if this processor multiplies it faster than float32, and otherwise float32."""
    return wanted if kernels is not None and kernels.has_fast_products(wanted) else torch.float32


def has_fast_bfloat16() -> bool:
    """On a CPU without it, a model that is frozen in bfloat16 runs in float32."""
    return cpu_precision(loading.cpu().cpu_conv, torch.bfloat16) == torch.bfloat16


def uses_amx(kernels: CpuConvKernels, dtype: torch.dtype) -> bool:
    """Whether PyTorch's convolutions, which are oneDNN's, have matrix units for this dtype."""
    has_onednn = torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    return dtype == torch.bfloat16 and kernels.has_amx() and has_onednn


def left_to_onednn(kernels: CpuConvKernels, problem: ConvProblem) -> bool:
    """Whether AMX makes oneDNN the better back end. Stems, narrow layers and depthwise ones stay ours."""
    groups = problem.geometry.groups
    inputs, outputs = problem.inputs // groups, sum(problem.outputs) // groups
    return (
        uses_amx(kernels, problem.dtype)
        and inputs >= _LEAST_AMX_INPUTS
        and inputs * math.prod(problem.geometry.kernel) >= _LEAST_AMX_DEPTH
        and outputs >= _LEAST_AMX_OUTPUTS
    )
