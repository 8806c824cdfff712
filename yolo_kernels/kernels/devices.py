"""Every query of a GPU that the kernels make, so that they can also run and compile without one."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .recording import recording

_allocators: Any = torch._C._dynamo.guards  # the ones that Inductor's generated code calls
_CPU = torch.device("cpu")  # comparing with it is several times as fast as reading a device's type


def launch(function: Callable[..., Any], device: torch.device, *arguments: Any) -> Any:
    """Call `function(*arguments, stream)` with `device` current, and its current stream as a raw handle."""
    if device == _CPU or device.type != "cuda":
        return function(*arguments, 0)
    index = device.index
    if index == torch._C._cuda_getDevice():
        return function(*arguments, torch._C._cuda_getCurrentRawStream(index))
    with torch.cuda.device(index):
        return function(*arguments, torch._C._cuda_getCurrentRawStream(index))


def allocate(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """`torch.empty_strided` without deterministic mode's fill. Call it through allocation.py."""
    if listener := recording.get():
        return listener.allocate(shape, strides, dtype, device)
    if device == _CPU:
        return _allocators._empty_strided_cpu(shape, strides, dtype)
    if device.type != "cuda":
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    if device.index == torch._C._cuda_getDevice():
        return _allocators._empty_strided_cuda(shape, strides, dtype)
    with torch.cuda.device(device):
        return _allocators._empty_strided_cuda(shape, strides, dtype)


@functools.cache
def _constant_on_gpu(values: tuple[float, ...], device: torch.device) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)


def constant(values: tuple[float, ...], device: torch.device) -> torch.Tensor:
    """On a GPU it is copied once, as a copy synchronises, and never freed, as a graph may point to it."""
    return (_constant_on_gpu if device.type == "cuda" else _constant_on_gpu.__wrapped__)(values, device)


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """Launches that are planned for any other device, such as `meta`, get an H100's."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 132


@functools.cache
def capability(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)
    return 10 * major + minor


@functools.cache
def shared_memory(device: torch.device) -> int:
    """The most bytes that one block may have."""
    if device.type != "cuda":
        return 227 << 10
    properties: Any = torch.cuda.get_device_properties(device)  # its stub lacks the field
    return properties.shared_memory_per_block_optin


def model_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
