"""The list of convolution back ends. Each convolution goes to the first one that supports it."""

from collections.abc import Sequence

from ..kernels.convolver import ConvBackend, ConvProblem
from ..kernels.loading import Backend
from .aten import AtenConv
from .autotune.backend import AutotunedConv
from .cpu import CpuConv


def available(backend: Backend) -> list[ConvBackend]:
    """The back ends that can be built on a set of kernels, best first. The last supports everything."""
    found: list[ConvBackend] = []
    if backend.cpu_conv:
        found.append(CpuConv(backend.cpu_conv))
    if backend.triton_conv:
        found.append(AutotunedConv(backend.triton_conv))
    return [*found, AtenConv(backend.kernels)]


def choose(backends: Sequence[ConvBackend], problem: ConvProblem) -> ConvBackend:
    return next(backend for backend in backends if backend.supports(problem))


def conv_backends(backend: Backend) -> list[str]:
    """Their names, for `doctor`."""
    return [own.name for own in available(backend)]
