"""Keeps the BatchNorm and pooling kernels of a patched model under `torch.compile`.

Take `y = silu(batch_norm(x))` in training. `batch_norm` runs as written, and notes on its result how that was
made. `silu` finds the note, and computes `y` from `x` with the fused operator. Unless other code reads the
normalised tensor, the compiler then drops the first computation as dead code. SPPF's concatenation replaces
its pools in the same way.

The mode itself has no state, because Dynamo forbids side effects inside `checkpoint` and autograd Functions.
The functions that keep notes are opaque to Dynamo, and run as ordinary Python when AOTAutograd traces the
graph. Importing this module imports the compiler.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..kernels.arguments import POOL_LARGEST_KERNEL
from ..ops import registered
from ..reference.batch_norm_act import ACTIVATIONS
from ..reference.synchronization import update_running
from ..runtime.dispatch import KERNEL_DTYPES, TransparentMode, takes_registered_op
from ..runtime.torch_compat import function_mode_at, function_mode_count, version_of

_NOTE = "_yolo_kernels_origin"
# Dynamo does not show `F.hardswish` to a mode.
_ACTIVATIONS = {
    getattr(F, name): name for name in ACTIVATIONS if name in ("silu", "relu", "leaky_relu", "mish")
}


class _Normalized(NamedTuple):
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    running: list[Tensor]
    """The running mean and variance, or nothing."""
    running_before: list[Tensor]
    momentum: float
    eps: float


class _Pooled(NamedTuple):
    x: Tensor
    size: int


def _note(result: Tensor, origin: _Normalized | _Pooled, *inputs: Tensor) -> Tensor:
    if not any(tensor.is_inference() for tensor in (result, *inputs)):  # those have no version
        setattr(result, _NOTE, (origin, inputs, [version_of(tensor) for tensor in (result, *inputs)]))
    return result


def _origin(result: Tensor) -> _Normalized | _Pooled | None:
    """How `result` was made, unless it or one of its inputs has been written to since."""
    origin, inputs, versions = getattr(result, _NOTE, (None, (), None))
    return origin if versions and versions == [version_of(tensor) for tensor in (result, *inputs)] else None


@torch.no_grad()
def _overwrite(tensor: Tensor, values: Tensor) -> None:
    """A traced `copy_` reads its destination, which would keep alive the computation of the old values."""
    torch.mul(values, 1, out=tensor)


@torch.compiler.allow_in_graph
def _batch_norm(
    x: Tensor, running: list[Tensor], weight: Tensor | None, bias: Tensor | None, momentum: float, eps: float
) -> Tensor:
    before, after = ([tensor.clone() for tensor in running] for _ in range(2))
    mean, variance = after or (None, None)
    result = F.batch_norm(x, mean, variance, weight, bias, True, momentum, eps)
    for tensor, values in zip(running, after, strict=True):
        _overwrite(tensor, values)
    per_channel = [tensor for tensor in (weight, bias, *running) if tensor is not None]
    if x.numel() and all(
        t.dtype in KERNEL_DTYPES and t.shape == x.shape[1:2] and t.is_contiguous() for t in per_channel
    ):
        _note(result, _Normalized(x, weight, bias, running, before, momentum, eps), x, *per_channel)
    return result


@torch.compiler.allow_in_graph
def _activate(z: Tensor, act: str, inplace: bool = False, negative_slope: float = 0.01) -> Tensor:
    norm = _origin(z)
    if not isinstance(norm, _Normalized) or z.requires_grad != torch.is_grad_enabled():
        return getattr(F, act)(z, *([negative_slope] if act == "leaky_relu" else []), inplace=inplace)
    out, mean, variance = registered.batch_norm_act(
        norm.x,
        None,
        norm.weight,
        norm.bias,
        None,
        None,
        norm.eps,
        ACTIVATIONS.index(act),
        negative_slope,
        True,
    )
    if norm.running:
        for tensor, values in zip(norm.running, norm.running_before, strict=True):
            _overwrite(tensor, values)
        count = torch.full_like(mean, z.numel() // z.shape[1])
        running_mean, running_var = norm.running
        update_running(running_mean, running_var, (count, mean, variance), norm.momentum)
    if not inplace:
        return out
    _overwrite(z.detach_(), out)
    return z.copy_(out)


@torch.compiler.allow_in_graph
def _max_pool(x: Tensor, size: int) -> Tensor:
    return _note(F.max_pool2d(x, size, 1, size // 2), _Pooled(x, size), x)


@torch.compiler.allow_in_graph
def _concatenate(maps: Sequence[Tensor]) -> Tensor:
    x, *others = maps
    pools = [origin for origin in map(_origin, others) if isinstance(origin, _Pooled)]
    if (
        pools
        and len(pools) == len(others)
        and x.numel()
        and all(y.requires_grad == x.requires_grad for y in others)
    ):
        for chained, sources in ((True, maps[:-1]), (False, [x] * len(pools))):
            if all(pool.x is source for pool, source in zip(pools, sources, strict=True)):
                return registered.pool(x, [pool.size for pool in pools], chained)[0]
    return torch.cat(list(maps), 1)


def _has_kernel(op: str, x: Any) -> bool:
    return type(x) is Tensor and x.dim() == 4 and takes_registered_op(op, x)


def call_keeping_kernels(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)` under KeepKernels, which nested modules enter only once."""
    if function_mode_count() and isinstance(function_mode_at(function_mode_count() - 1), KeepKernels):
        return function(*args, **kwargs)
    with KeepKernels():
        return function(*args, **kwargs)


class KeepKernels(TorchFunctionMode, TransparentMode):
    """Sends the calls that may be fused to the functions above. Everything else runs as written."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is F.batch_norm:
            return _try_batch_norm(*args, **kwargs)
        if function is F.max_pool2d:
            return _try_max_pool(*args, **kwargs)
        if function is torch.cat and args and (*args[1:], *kwargs.values()) == (1,):
            if all(_has_kernel("pool", x) for x in args[0]):
                return _concatenate(list(args[0]))
        elif function in _ACTIVATIONS and args and _has_kernel("batch_norm_act", args[0]):
            names = ("negative_slope", "inplace") if function is F.leaky_relu else ("inplace",)
            named = {names[index]: value for index, value in enumerate(args[1:])}
            return _activate(args[0], _ACTIVATIONS[function], **named, **kwargs)
        return function(*args, **kwargs)


def _try_batch_norm(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """In evaluation, BatchNorm is a multiply-add, which the compiler fuses as well as we do."""
    if training and (running_mean is None) == (running_var is None) and _has_kernel("batch_norm_act", input):
        running = [] if running_mean is None else [running_mean, running_var]
        return _batch_norm(input, running, weight, bias, momentum, eps)
    return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


def _try_max_pool(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: Any = False,
) -> Any:
    is_square = isinstance(kernel_size, int) and kernel_size % 2 == 1 and kernel_size <= POOL_LARGEST_KERNEL
    keeps_size = is_square and (stride, padding, dilation) == (1, kernel_size // 2, 1)
    if keeps_size and not return_indices and _has_kernel("pool", input):
        return _max_pool(input, kernel_size)
    return F.max_pool2d(input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)
