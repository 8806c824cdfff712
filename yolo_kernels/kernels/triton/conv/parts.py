"""Several channels-last maps side by side, read and written as one [pixel, channel] tile.

A convolution of `cat([a, b])` reads `a` and `b` where they are. They are the *parts* of its input, as the
groups of a merged convolution are the parts of its output. Each channel of a tile selects its own part's
pointer and parameters, so a concatenation costs a few selections and no loop.

A kernel takes the parts' tensors as a tuple, and their channel ranges and strides as compile-time constants.
As run-time arguments, those would let layers share kernels, but add up to half to a GEMM's inner loop.
"""

from dataclasses import dataclass
from typing import Generic, TypeVar

import triton
import triton.language as tl

from ..activation import activate, activate_backward

Part = TypeVar("Part")

# The order of each part's vectors in a tuple of norms, and in a tuple of backward sums.
WEIGHT, BIAS, MEAN, VARIANCE = (tl.constexpr(field) for field in range(4))


@dataclass(frozen=True)
class Parts(Generic[Part]):
    """A constant for each part. Triton would take a tuple apart, named or not, but passes this on whole."""

    members: tuple[Part, ...]

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, index: int) -> Part:
        return self.members[index]


@dataclass(frozen=True)
class Span:
    """The channels that one map holds, and the stride between its pixels."""

    start: int
    stop: int
    step: int
    scale: int
    """The factor of its nearest-neighbour upsampling."""
    is_aligned: bool
    """16 divides its address, and 8 its start and step."""


@dataclass(frozen=True)
class Norm:
    """The channels and the activation of one part's normalisation."""

    start: int
    stop: int
    activation: str
    negative_slope: float


@triton.jit
def within(channel, PARTS: tl.constexpr, PART: tl.constexpr):
    return (channel >= PARTS[PART].start) & (channel < PARTS[PART].stop)


@triton.constexpr_function
def _are_several_and_aligned(spans):
    return len(spans) > 1 and all(span.is_aligned for span in spans.members)


@triton.constexpr_function
def _step_type(spans):
    return tl.int32 if max(span.step for span in spans.members) < 2**31 else tl.int64


@triton.jit
def addresses(maps, pixel, channel, SPANS: tl.constexpr):
    """A tile's pointers, and which of its channels some map holds. `pixel` is [pixel, 1] or a whole tile."""
    base = maps[0] + tl.zeros(channel.shape, tl.int32)
    start = tl.full(channel.shape, SPANS[0].start, tl.int32)
    step = tl.full(channel.shape, SPANS[0].step, _step_type(SPANS))
    present = within(channel, SPANS, 0)
    for part in tl.static_range(1, len(SPANS)):
        is_later = channel >= SPANS[part].start
        base = tl.where(is_later, maps[part], base)
        start = tl.where(is_later, SPANS[part].start, start)
        step = tl.where(is_later, SPANS[part].step, step)
        present |= within(channel, SPANS, part)
    if _are_several_and_aligned(SPANS):  # Triton 3.8 loses track of alignment in a selection
        base, start, step = tl.multiple_of(base, 16), tl.multiple_of(start, 8), tl.multiple_of(step, 8)
    return (base + (channel - start))[None, :] + pixel.to(tl.int64) * step[None, :], present[None, :]


@triton.jit
def load(maps, pixel, valid, channel, SPANS: tl.constexpr):
    """Zero outside the maps."""
    pointers, present = addresses(maps, pixel, channel, SPANS)
    return tl.load(pointers, valid & present, other=0.0)


@triton.jit
def store(maps, values, pixel, valid, channel, SPANS: tl.constexpr):
    pointers, present = addresses(maps, pixel, channel, SPANS)
    tl.store(pointers, values, valid & present)


@triton.jit
def per_channel(
    vectors, channel, default, FIELD: tl.constexpr, NORMS: tl.constexpr, FIELDS: tl.constexpr = 4
):
    """Each channel's entry in vector FIELD of its part's FIELDS vectors, or `default` if that is None."""
    result = tl.full(channel.shape, default, tl.float32)
    for part in tl.static_range(len(NORMS)):
        if vectors[FIELDS * part + FIELD] is not None:
            inside = within(channel, NORMS, part)
            pointers = vectors[FIELDS * part + FIELD] + (channel - NORMS[part].start)
            result = tl.where(inside, tl.load(pointers, inside, other=default).to(tl.float32), result)
    return result


@triton.jit
def by_part(values, channel, NORMS: tl.constexpr):
    """Spreads one number per part over the channels."""
    result = tl.zeros(channel.shape, tl.float32) + values[0]
    for part in tl.static_range(1, len(NORMS)):
        result = tl.where(channel >= NORMS[part].start, values[part], result)
    return result


@triton.jit
def inverse_deviation(norms, epsilons, channel, NORMS: tl.constexpr):
    variance = per_channel(norms, channel, 1.0, VARIANCE, NORMS)
    for part in tl.static_range(len(NORMS)):
        if norms[4 * part + VARIANCE] is not None:
            variance += tl.where(within(channel, NORMS, part), epsilons[part], 0.0)
    return tl.rsqrt(variance)


@triton.jit
def _affine(norms, epsilons, channel, NORMS: tl.constexpr):
    scale = per_channel(norms, channel, 1.0, WEIGHT, NORMS)
    scale *= inverse_deviation(norms, epsilons, channel, NORMS)
    centre, shift = (
        per_channel(norms, channel, 0.0, MEAN, NORMS),
        per_channel(norms, channel, 0.0, BIAS, NORMS),
    )
    return centre[None, :], scale[None, :], shift[None, :]


@triton.jit
def affine(norms, epsilons, channel, NORMS: tl.constexpr):
    """The coefficients of z = (x - centre) * scale + shift, or a placeholder if no part has a norm."""
    return 0.0 if NORMS is None else _affine(norms, epsilons, channel, NORMS)


@triton.jit
def activated(x, valid, coefficients, channel, NORMS: tl.constexpr):
    """Normalises and activates, giving zero where not `valid`. Parts' equal activations are computed once."""
    centre, scale, shift = coefficients
    z = tl.where(valid, (x.to(tl.float32) - centre) * scale + shift, 0.0)
    result = z
    for part in tl.static_range(len(NORMS)):
        own = activate(z, NORMS[part].negative_slope, tl.constexpr(NORMS[part].activation))
        result = own if part == 0 else tl.where(channel[None, :] >= NORMS[part].start, own, result)
    return result


@triton.jit
def activated_backward(x, gradient, coefficients, channel, NORMS: tl.constexpr):
    """The gradient at the activation's input, and x - centre."""
    centre, scale, shift = coefficients
    centred, gradient = x.to(tl.float32) - centre, gradient.to(tl.float32)
    z, result = centred * scale + shift, gradient
    for part in tl.static_range(len(NORMS)):
        own = activate_backward(z, gradient, NORMS[part].negative_slope, tl.constexpr(NORMS[part].activation))
        result = own if part == 0 else tl.where(channel[None, :] >= NORMS[part].start, own, result)
    return result, centred
