"""Reads a layer into a plan, by running its own code on symbols.

A patched Conv is one unit of weights. Any other block is traced through, if its code names nothing that
could hide state, and if all that it does to its children's results is to add, concatenate, pool and upsample.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from ..capture.wrapping import forward_of, has_hooks, original
from ..ops.conv_bn_act import geometry_of
from ..plan.ir import Builder, Value
from .blocks import conv_arguments_of, pool_size, unit_reader
from .layout import BLOCK_NAMES, mentions_only


class UntraceableError(Exception):
    """Its text says why."""


class _Symbol:
    """A symbolic tensor. Anything that a plan cannot do to it raises."""

    __slots__ = ()

    def __bool__(self) -> bool:
        raise UntraceableError("it depends on the data")

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> "Map":
        return _concatenation(*args, **(kwargs or {})) if function is torch.cat else NotImplemented


class Map(_Symbol):
    __slots__ = ("_builder", "_value")

    def __init__(self, builder: Builder, value: Value) -> None:
        self._builder, self._value = builder, value

    def __add__(self, other: Any) -> "Map":
        return Map(self._builder, self._builder.add(self._value, value_of(other)))

    def __iadd__(self, other: Any) -> "Map":
        raise UntraceableError("it adds in place")


class _Pooled(_Symbol):
    """A max-pool, which a plan has only in a concatenation with what it pools."""

    __slots__ = ("_of", "_size")

    def __init__(self, of: Any, size: int) -> None:
        self._of, self._size = of, size


def value_of(symbol: Any) -> Value:
    if type(symbol) is not Map:
        raise UntraceableError("it is not made of convolutions, sums, concatenations, SPP and upsampling")
    return symbol._value


def _concatenation(tensors: Any, dim: int = 0) -> Map:
    if dim != 1:
        raise UntraceableError("it concatenates along another axis than the channels")
    first, *rest = tensors
    value, builder = value_of(first), first._builder
    if rest and all(type(part) is _Pooled for part in rest):
        for chained, sources in ((True, tensors), (False, [first] * len(rest))):
            if all(part._of is source for part, source in zip(rest, sources, strict=False)):
                return Map(builder, builder.pool(value, tuple(part._size for part in rest), chained))
    return Map(builder, sum(map(value_of, rest), value))


class _Self:
    """A block's `self`, whose children are traced when they are called, and which cannot be written to."""

    __slots__ = ("_block", "_tracer")

    def __init__(self, tracer: "Tracer", block: nn.Module) -> None:
        self._tracer, self._block = tracer, block

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._block, name)
        if type(attribute) is nn.ModuleList:
            return tuple(functools.partial(self._tracer.trace, child) for child in attribute)
        if isinstance(attribute, nn.Module):
            return functools.partial(self._tracer.trace, attribute)
        if name not in vars(self._block) or type(attribute) not in (bool, int):
            raise UntraceableError(f"a {type(self._block).__name__} in it reads `{name}`")
        return attribute


class Tracer(NamedTuple):
    builder: Builder
    readers: list[Callable[[], Any]]
    """Each unit's `unit_reader`."""

    def copy(self) -> "Tracer":
        return Tracer(self.builder.copy(), self.readers.copy())

    def trace(self, module: Any, x: Any) -> Any:
        kind, forward = type(module), forward_of(module)
        if has_hooks(module):
            raise UntraceableError(f"a {kind.__name__} in it has hooks")
        if forward is None or (kind.__call__, kind._call_impl) != (nn.Module.__call__, nn.Module._call_impl):
            raise UntraceableError(f"its {kind.__name__} is called in a way of its own")
        if forward is nn.Sequential.forward:
            return functools.reduce(lambda x, child: self.trace(child, x), module, x)
        if forward is nn.Identity.forward:
            return x
        if forward is nn.Upsample.forward:
            return Map(self.builder, self.builder.upsample(value_of(x), _scale_of(module)))
        if kind is nn.MaxPool2d and type(size := pool_size("a pool", module)) is int:
            return _Pooled(x, size)
        if (arguments := conv_arguments_of(module)) is not None:
            return self._convolve(module, arguments, value_of(x))
        if mentions_only(forward, BLOCK_NAMES):
            try:
                return original(forward)(_Self(self, module), x)
            except (TypeError, AttributeError, ValueError, LookupError):
                pass
        raise UntraceableError(f"its {kind.__name__} has no fused form")

    def _convolve(self, block: nn.Module, arguments: Any, value: Value) -> Map:
        if type(arguments) is str:
            raise UntraceableError(arguments)
        unit, settings = arguments
        if (geometry := geometry_of(unit.weight, settings)) is None:
            raise UntraceableError("a convolution in it is padded by name")
        self.readers.append(unit_reader(block))
        # A rank with an empty batch runs block by block, and its collectives must come in the same order.
        may_merge = type(block._modules.get("bn")) is not nn.SyncBatchNorm
        return Map(self.builder, self.builder.convolve(value, geometry, may_merge))


def _scale_of(upsample: Any) -> int:
    """PyTorch finds the source pixel in float32, which is exact for powers of two."""
    scale = upsample.scale_factor
    if upsample.mode != "nearest" or upsample.size is not None or scale not in (1, 2, 4, 8):
        raise UntraceableError("it is not nearest-neighbour upsampling by 2, 4 or 8")
    return int(scale)
