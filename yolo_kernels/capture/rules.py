"""Says, for each of PyTorch's functions that can be recorded, which operator a call of it is.

A rule has the function's own signature, and gets a `Value` for each tensor. It runs once for each place in a
model, since its verdict is cached. It gives `Stock` for a call that no plan takes, or None for one that must
run at once. A faulty call always gets None, so that PyTorch raises its own error in the usual place.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from ..kernels.arguments import POOL_LARGEST_KERNEL
from ..kernels.convolver import Geometry
from ..runtime.dispatch import KERNEL_DTYPES
from .operators import Activation, Channels, Concat, Conv, Kind, Known, MaxPool, Norm, Stock, Sum, Upsample
from .spec import Spec


class Value(NamedTuple):
    slot: int
    spec: Spec


class Verdict(NamedTuple):
    kind: Kind
    specs: Sequence[Spec] | None = None
    """None if they are learned by running the operator once, as for a `Stock` one."""
    container: Callable[[list[Any]], Any] | None = None
    """What holds the results, if the function does not return one tensor."""
    offsets: Sequence[int] = ()
    """If the results are views of the first argument: where in its memory each one starts."""


class Opaque(NamedTuple):
    """A hashable argument of one of our own functions, which the recorder keeps as it is."""

    value: Any


Rule = Callable[..., Verdict | None]

RULES: dict[Any, Rule] = {}
OUT_OF_PLACE: dict[Any, Callable[..., Any]] = {
    **{
        getattr(Tensor, f"{name}_"): getattr(Tensor, name)
        for name in "add mul sub div relu sigmoid tanh".split()
    },
    **{torch.relu_: torch.relu, F.leaky_relu_: F.leaky_relu, F.hardtanh_: F.hardtanh},
}
"""A function that overwrites its first argument is recorded as the one that does not."""


def _rule_for(*functions: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(functions, rule))
        return rule

    return register


def _stock(reason: str) -> Verdict:
    return Verdict(Stock(reason))


def _slot(value: Value | None) -> int | None:
    return None if value is None else value.slot


def _pair(size: Any) -> tuple[int, int]:
    first, second = (size,) * 2 if type(size) is int else size * 2 if len(size) == 1 else size
    if type(first) is not int or type(second) is not int:
        raise TypeError(size)
    return first, second


def _plan_dtype(spec: Spec) -> torch.dtype:
    """The dtype in which a plan that reads this tensor would work."""
    kind = spec.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else spec.dtype


def _fits_plan(*values: Any, may_be_wider: bool = False) -> bool:
    """Whether a plan can hold these maps without rounding them. Only a copy may have a wider result."""
    return all(
        type(value) is Value
        and value.spec.is_regular
        and value.spec.precision in KERNEL_DTYPES
        and value.spec.precision == _plan_dtype(values[0].spec)
        and (may_be_wider or value.spec.dtype == value.spec.precision)
        for value in values
    )


@_rule_for(torch.conv2d)
def _conv2d(
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Verdict | None:
    x, dtype = input.spec, _plan_dtype(input.spec)
    dtypes = {value.spec.dtype for value in (input, weight, bias) if value is not None}
    if len(x.shape) != 4 or 0 in x.shape or not dtypes <= KERNEL_DTYPES:
        return None
    outputs, inputs, *kernel = weight.spec.shape
    if isinstance(padding, str):
        reach = [step * (size - 1) for step, size in zip(_pair(dilation), kernel, strict=True)]
        if padding != "same" or _pair(stride) != (1, 1) or any(size % 2 for size in reach):
            return _stock(f"conv2d pads with {padding!r}")
        padding = tuple(size // 2 for size in reach)
    geometry = Geometry(_pair(tuple(kernel)), _pair(stride), _pair(padding), _pair(dilation), groups)
    if (
        min(*geometry.stride, *geometry.dilation, groups, outputs, *kernel) < 1
        or min(geometry.padding) < 0
        or min(geometry.output_size(*x.shape[2:])) < 1
        or (inputs * groups, outputs % groups) != (x.shape[1], 0)
        or (bias is not None and bias.spec.shape != (outputs,))
        or (len(dtypes) > 1 and not torch.is_autocast_enabled(x.device.type))
    ):
        return None
    shape = x.shape[0], outputs, *geometry.output_size(*x.shape[2:])
    out = x.dense(shape, x.is_channels_last or weight.spec.is_channels_last)
    kind = Conv(input.slot, weight.slot, _slot(bias), geometry)
    if not out.is_map:  # the two layouts coincide, and the strides depend on which kernel PyTorch picks
        is_worth_it = x.is_map and shape[2] * shape[3] > 1 and not torch.is_grad_enabled()
        return (
            Verdict(kind)
            if is_worth_it
            else _stock("conv2d of one pixel or to one channel has no fused form")
        )
    return Verdict(kind, [out._replace(dtype=dtype, precision=dtype)])


def batch_norm(
    *args: Any, counter: Tensor | None = None, group: Opaque | None = None, **kwargs: Any
) -> Tensor:
    """`F.batch_norm`, with BatchNorm's count of batches, and with SyncBatchNorm's process group."""
    if group is not None:
        kwargs |= {"act": "none", "num_batches_tracked": counter, "process_group": group.value}
        return ops.batch_norm_act(*args, **kwargs)
    if counter is not None:
        counter.add_(1)
    return F.batch_norm(*args, **kwargs)


@_rule_for(batch_norm)
def _batch_norm(
    input: Value,
    running_mean: Value | None,
    running_var: Value | None,
    weight: Value | None = None,
    bias: Value | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    counter: Value | None = None,
    group: Opaque | None = None,
) -> Verdict | None:
    """With `momentum=None`, BatchNorm has no `counter` left, and a new momentum on every step."""
    x, tensors = input.spec, (running_mean, running_var, weight, bias)
    vectors = [value.spec for value in tensors if value is not None]
    if (
        not _fits_plan(input)
        or any(vector.shape != x.shape[1:2] or vector.strides != (1,) for vector in vectors)
        or not any({vector.dtype for vector in vectors} <= {dtype} for dtype in (torch.float32, x.dtype))
        or (running_mean is None) != (running_var is None)
        or (running_mean is None and not training)
        or any(value is not None and value.spec.requires_grad for value in (running_mean, running_var))
        or (counter is not None and not training)
        or (counter is None and training and running_mean is not None)
        or not (isinstance(momentum, int | float) and isinstance(eps, int | float) and eps > 0)
    ):
        return None
    mean, variance, scale, shift = map(_slot, tensors)
    kind = Norm(
        input.slot,
        mean,
        variance,
        scale,
        shift,
        _slot(counter),
        training,
        momentum,
        eps,
        group and group.value,
    )
    return Verdict(kind, [x.dense(x.shape)])


def _activated(x: Value, name: str, negative_slope: Any = 0.0) -> Verdict:
    if not _fits_plan(x) or not isinstance(negative_slope, int | float):
        return _stock(f"{name} of a small or irregular map has no fused form")
    return Verdict(Activation(x.slot, name, float(negative_slope)), [x.spec.dense(x.spec.shape)])


def _activation_rule(name: str) -> Rule:
    return lambda input, inplace=False: _activated(input, name)


# Each goes by its own name, in case a program has already said `F.mish = F.silu`.
_PLAIN_ACTIVATIONS = ("silu", "relu", "relu6", "hardswish", "mish")
for _function in (F.silu, F.relu, F.relu6, F.hardswish, F.mish):
    if (_name := getattr(_function, "__name__", None)) in _PLAIN_ACTIVATIONS:
        RULES[_function] = _activation_rule(_name)
RULES |= dict.fromkeys((torch.relu, Tensor.relu), _activation_rule("relu"))


@_rule_for(F.leaky_relu)
def _leaky_relu(input: Value, negative_slope: float = 0.01, inplace: bool = False) -> Verdict:
    return _activated(input, "leaky_relu", negative_slope)


@_rule_for(F.hardtanh)
def _hardtanh(input: Value, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Verdict:
    """nn.ReLU6 calls this."""
    return (
        _activated(input, "relu6") if (min_val, max_val) == (0, 6) else _stock("hardtanh has no fused form")
    )


@_rule_for(F.gelu)
def _gelu(input: Value, approximate: str = "none") -> Verdict:
    return _activated(input, {"none": "gelu", "tanh": "gelu_tanh"}[approximate])


@_rule_for(torch.add, Tensor.add)
def _add(input: Any, other: Any, *, alpha: Any = 1) -> Verdict:
    if alpha != 1 or not _fits_plan(input, other) or input.spec.shape != other.spec.shape:
        return _stock("add of anything but two like maps has no fused form")
    return Verdict(Sum(input.slot, other.slot), [input.spec.dense(input.spec.shape)])


@_rule_for(torch.cat, torch.concat)
def _cat(tensors: Sequence[Value], dim: int = 0) -> Verdict:
    specs = [part.spec for part in tensors]
    sizes = {(spec.shape[:1], spec.shape[2:]) for spec in specs}
    if dim not in (1, -3) or len(sizes) > 1 or not _fits_plan(*tensors, may_be_wider=True):
        return _stock("cat of anything but the channels of like maps has no fused form")
    images, _, *size = specs[0].shape
    shape = images, sum(spec.shape[1] for spec in specs), *size
    widest = max(specs, key=lambda spec: spec.dtype.itemsize)
    out = widest.dense(shape, all(spec.is_channels_last for spec in specs))
    return Verdict(Concat(tuple(part.slot for part in tensors)), [out])


def _views(x: Value, dim: int, ranges: Sequence[tuple[int, int]], container: Any = None) -> Verdict | None:
    if dim not in (1, -3) or not _fits_plan(x, may_be_wider=True):
        return None
    images, channels, *size = x.spec.shape
    if not all(0 <= start < stop <= channels for start, stop in ranges):
        return None
    specs = [x.spec._replace(shape=(images, stop - start, *size)) for start, stop in ranges]
    offsets = [start * x.spec.strides[1] for start, _ in ranges]
    return Verdict(Channels(x.slot, tuple(ranges)), specs, container, offsets)


def _split(x: Value, sizes: Any, dim: int) -> Verdict | None:
    channels = x.spec.shape[dim]
    edges = (
        [*range(0, channels, sizes), channels] if type(sizes) is int else [0, *itertools.accumulate(sizes)]
    )
    return _views(x, dim, list(itertools.pairwise(edges)), tuple) if edges[-1] == channels else None


RULES[Tensor.split] = lambda self, split_size, dim=0: _split(self, split_size, dim)
RULES[torch.split] = lambda tensor, split_size_or_sections, dim=0: _split(tensor, split_size_or_sections, dim)


@_rule_for(torch.chunk, Tensor.chunk)
def _chunk(input: Value, chunks: int, dim: int = 0) -> Verdict | None:
    return _split(input, -(-input.spec.shape[dim] // chunks), dim) if chunks > 0 else None


@_rule_for(torch.narrow, Tensor.narrow)
def _narrow(input: Value, dim: int, start: int, length: int) -> Verdict | None:
    return _views(input, dim, [(start, start + length)])


@_rule_for(Tensor.__getitem__)
def _getitem(self: Value, index: Any) -> Verdict | None:
    if type(index) is not tuple or len(index) < 2:
        return None
    images, channels, *rest = index
    is_whole = all(item in (slice(None), ...) for item in rest) and len(rest) <= 2
    if images != slice(None) or type(channels) is not slice or not is_whole:
        return None
    start, stop, step = channels.indices(self.spec.shape[1])
    return _views(self, 1, [(start, stop)]) if step == 1 and stop - start < self.spec.shape[1] else None


@_rule_for(F.interpolate)
def _interpolate(
    input: Value, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **rest: Any
) -> Verdict:
    """PyTorch finds the source pixel in float32, which is exact for powers of two."""
    x = input.spec
    is_plain = rest.get("align_corners") is None and not rest.get("antialias")
    is_plain &= size is None or not rest.get("recompute_scale_factor")
    if mode == "nearest" and is_plain and _fits_plan(input, may_be_wider=True):
        for scale in (2, 4, 8):
            sides = scale * x.shape[2], scale * x.shape[3]
            if (size, scale_factor) in ((None, scale), (None, (scale, scale)), (sides, None)):
                probe = torch.empty(1, 1, 1, 1, dtype=x.dtype, device=x.device)
                out = x.dense((*x.shape[:2], *sides))._replace(dtype=F.interpolate(probe, (1, 1)).dtype)
                return Verdict(Upsample(input.slot, scale), [out])
    return _stock("interpolate is fused only as nearest-neighbour upsampling by 2, 4 or 8")


@_rule_for(F.max_pool2d)
def _max_pool2d(
    input: Value, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, **rest: Any
) -> Verdict:
    size = _pair(kernel_size)[0]
    settings = [_pair(value) for value in (kernel_size, stride or kernel_size, padding, dilation)]
    is_same_size = size % 2 == 1 and settings == [_pair(value) for value in (size, 1, size // 2, 1)]
    if not (is_same_size and 0 < size <= POOL_LARGEST_KERNEL and _fits_plan(input)) or rest.get(
        "return_indices"
    ):
        return _stock("max_pool2d is fused only as in SPP and SPPF")
    return Verdict(MaxPool(input.slot, size), [input.spec.dense(input.spec.shape)])


def known(call: Opaque, inputs: Sequence[Tensor], state: Sequence[Tensor | None], _: Any) -> list[Tensor]:
    """What `deferred_call` records."""
    function, constants = call.value
    return function(list(inputs), list(state), *constants)


@_rule_for(known)
def _known(_: Any, inputs: Sequence[Value], state: Sequence[Value | None], results: Any) -> Verdict:
    first = inputs[0].spec
    specs = [first.dense(shape, False)._replace(dtype=dtype, precision=dtype) for shape, dtype in results]
    return Verdict(Known(tuple(value.slot for value in state if value is not None)), specs, list)


def _stock_rule(name: str) -> Rule:
    return lambda *_, **kwargs: None if "out" in kwargs else _stock(f"{name.strip('_')} has no fused form")


# These are pure, return new tensors whose shapes follow from their arguments', and take any layout.
_ARITHMETIC = (
    "mul sub div neg pow exp sqrt abs sigmoid tanh clamp mean sum amax amin max maximum softmax matmul bmm"
)
_LAYERS = (
    "hardsigmoid softplus elu celu selu prelu softmax pad avg_pool2d adaptive_avg_pool2d adaptive_max_pool2d "
    "conv_transpose2d linear"
)
for _owner, _names in (
    (torch, _ARITHMETIC),
    (Tensor, f"{_ARITHMETIC} __rsub__ __pow__ __matmul__"),
    (F, _LAYERS),
):
    RULES |= {getattr(_owner, name): _stock_rule(name) for name in _names.split()}
RULES |= {function: RULES[other] for function, other in OUT_OF_PLACE.items()}


def _is_plain_argument(item: Any) -> bool:
    """A tensor, a list or a bool among indices would gather, and a dtype would reinterpret the memory."""
    parts = (item.start, item.stop, item.step) if type(item) is slice else (item,)
    return all(type(part) in (int, type(None), type(...)) for part in parts)


def _rearranging(name: str, on_channels: Rule | None) -> Rule:
    """A view that no plan can read in place waits its turn only in inference, where it has no history."""

    def rule(x: Value, *args: Any, **kwargs: Any) -> Verdict | None:
        if on_channels and (verdict := on_channels(x, *args, **kwargs)):
            return verdict
        items = [
            part for item in (*args, *kwargs.values()) for part in (item if type(item) is tuple else [item])
        ]
        if x.spec.requires_grad or not all(map(_is_plain_argument, items)):
            return None
        return _stock(f"{name.strip('_')} has no fused form")

    return rule


_REARRANGING = "view reshape flatten contiguous permute transpose squeeze unsqueeze expand split chunk"
VIEWS = {
    function: name
    for name in (*_REARRANGING.split(), "__getitem__")
    for function in (getattr(Tensor, name), vars(torch).get(name))
    if function is not None
}
"""The functions whose results may share the memory of their first argument."""
RULES |= {function: _rearranging(name, RULES.get(function)) for function, name in VIEWS.items()}

FIRST_OPERATORS = frozenset({torch.conv2d, batch_norm})
"""These are always recorded. The others wait only in known code, or if an argument is deferred."""
