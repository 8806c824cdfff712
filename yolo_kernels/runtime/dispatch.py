"""Chooses the back end for each call."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from ..kernels import devices, loading
from ..kernels.loading import REFERENCE, Backend
from .fallback import report_fallback
from .torch_compat import (
    DefaultDeviceMode,
    constant_when_compiled,
    dispatch_mode_at,
    dispatch_mode_count,
    function_mode_at,
    function_mode_count,
    has_function_modes,
    is_exporting,
    is_transforming,
)

KERNEL_DTYPES = frozenset({torch.float32, torch.float16, torch.bfloat16})

Kernels = TypeVar("Kernels")
Result = TypeVar("Result")

_PLAIN_TYPES = (Tensor, nn.Parameter)


class _Override(threading.local):
    backend: Backend | None = None

    def __init__(self) -> None:
        # This runs once on each thread, before its first kernel. PyTorch passes `set_num_threads` on to a new
        # thread's OpenMP only when it first asks for the number itself.
        torch.get_num_threads()


_override = _Override()


@contextlib.contextmanager
def use(backend: Backend | None) -> Iterator[None]:
    """Run this thread's ops on one back end, whatever their tensors' device. None chooses by device."""
    previous, _override.backend = _override.backend, backend
    try:
        yield
    finally:
        _override.backend = previous


def override() -> Backend | None:
    """The back end that `use` has set on this thread."""
    return _override.backend


def reference_only() -> contextlib._GeneratorContextManager[None]:
    """A context, or a decorator, in which this thread's ops run as plain PyTorch."""
    return use(REFERENCE)


class TransparentMode:
    """A second base class for a function or dispatch mode of ours, under which kernels may still run."""


def has_user_modes() -> bool:
    """Whether a torch function or dispatch mode is active that expects to see every operator."""
    if has_function_modes():
        for index in range(function_mode_count()):
            if not isinstance(function_mode_at(index), (TransparentMode, DefaultDeviceMode)):
                return True
    count = dispatch_mode_count()
    return count > 0 and not all(isinstance(dispatch_mode_at(i), TransparentMode) for i in range(count))


def is_recorded(tensor: Any) -> bool:
    """Whether PyTorch's operators are being traced or transformed, so that Python may not read values."""
    return torch.compiler.is_dynamo_compiling() or type(tensor) not in _PLAIN_TYPES or is_transforming()


def is_traced(tensor: Any) -> bool:
    """Whether anything is watching PyTorch's operators, and would miss a kernel."""
    return is_recorded(tensor) or has_user_modes()


def needs_gradient(*tensors: Tensor | None) -> bool:
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


def is_compiled() -> bool:
    """Whether `torch.compile` is tracing. An export is not that: it must hold standard operators only."""
    return torch.compiler.is_dynamo_compiling() and not is_exporting()


@constant_when_compiled
def _has_kernels(op: str, device: torch.device) -> bool:
    return Op.registry[op].chosen_kernels(device) is not None


def takes_registered_op(op: str, tensor: Tensor) -> bool:
    """Whether a call should go through `torch.ops.yolo_kernels`. See registered.py."""
    return is_compiled() and tensor.dtype in KERNEL_DTYPES and _has_kernels(op, tensor.device)


class Op(Generic[Kernels]):
    """Chooses an op's back end for each device: C++ on the CPU, and what `load_gpu` gives on a GPU.

    `sample(device)` runs the op on a small fixed input, and returns its outputs and gradients. A GPU kernel
    must match the reference on it before it is first used on a device.
    """

    registry: dict[str, "Op[Any]"] = {}  # noqa: RUF012

    def __init__(
        self, name: str, load_gpu: Callable[[], Backend], sample: Callable[[torch.device], Sequence[Tensor]]
    ) -> None:
        self.name, self.load_gpu, self.sample = name, load_gpu, sample
        self._chosen: dict[torch.device, Backend] = {}
        Op.registry[name] = self

    def select(self, tensor: Tensor) -> Backend:
        """The back end for a call on `tensor`."""
        if is_traced(tensor) or tensor.dtype not in KERNEL_DTYPES:
            return REFERENCE
        return self._in_use(tensor.device)

    def kernels(self, tensor: Tensor) -> Kernels | None:
        """The kernels for a call on `tensor`, or None for the reference."""
        return self.select(tensor).kernels

    def chosen_kernels(self, device: torch.device) -> Kernels | None:
        """The kernels for `device`, even while something is tracing."""
        return self._in_use(device).kernels

    def _in_use(self, device: torch.device) -> Backend:
        backend = _override.backend or self._chosen.get(device) or self.backend(device)
        if backend.problem:
            report_fallback("using slower plain PyTorch", backend.problem)
        return backend

    def backend(self, device: torch.device) -> Backend:
        if device in self._chosen:
            return self._chosen[device]
        backend = {"cpu": loading.cpu, "cuda": self.load_gpu}.get(device.type, lambda: REFERENCE)()
        if device.type == "cuda" and backend.kernels:
            if devices.is_capturing(device):
                return backend  # the check synchronises, so it waits for a call outside the graph
            backend = self.verified(backend, device)
        self._chosen[device] = backend
        return backend

    def verified(self, backend: Backend, device: torch.device) -> Backend:
        """`backend` if it runs and agrees with the reference, otherwise the reference and the reason."""

        def results(candidate: Backend) -> list[Tensor]:
            with use(candidate), torch.autograd.set_multithreading_enabled(False):
                return [tensor.detach().cpu() for tensor in self.sample(device)]

        try:
            actual, expected = isolated(lambda: (results(backend), results(REFERENCE)))
            torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            advice = "Check that the driver suits torch's CUDA version and that a C compiler is installed"
            return loading.missing(f"the {backend.name} kernel of {self.name} failed ({error}). {advice}")
        return backend


def isolated(function: Callable[[], Result]) -> Result:
    """Call in a new thread, which has none of the caller's autocast, inference mode or saved-tensor hooks."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def sample_values(device: torch.device, *shape: int) -> Tensor:
    """Values in [0, 1) that leave the global random state alone."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)


def with_gradients(output: Tensor, *inputs: Tensor) -> list[Tensor]:
    return [output, *torch.autograd.grad(output, inputs, sample_values(output.device, *output.shape))]
