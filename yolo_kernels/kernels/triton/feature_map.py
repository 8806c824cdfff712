"""Addresses in a feature map of either layout (see runtime/layout.py), as [pixel, channel] tiles.

A map may be a slice of a wider one's channels, so its *step* is passed with it: the stride between pixels in
channels-last, or between images in the planar layout. `x[:, :32]` of 64 channels-last channels has step 64.
"""

import math
from typing import Any

import triton
import triton.language as tl


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def pixel_step(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The step of a channels-last map. An axis of length 1 is skipped, as its stride can be anything."""
    return next((strides[axis] for axis in (3, 2, 0) if shape[axis] > 1), shape[1])


def describe(
    shape: tuple[int, ...], channels_last: bool, **strides: tuple[int, ...] | None
) -> dict[str, Any]:
    """The scalar arguments that `tile_pointers` needs, with a `<name>_step` for each map's strides."""
    _, channels, height, width = shape
    steps = {
        f"{name}_step": 0 if not stride else pixel_step(shape, stride) if channels_last else stride[0]
        for name, stride in strides.items()
    }
    # Triton learns only whether 16 divides an argument, and would read 24 channels two bytes at a time.
    alignment = math.gcd(8, channels if channels_last else height * width, *steps.values())
    return dict(steps, pixels=height * width, channels=channels, CHANNELS_LAST=channels_last, ALIGN=alignment)


@triton.jit
def aligned(value, ALIGN: tl.constexpr):
    """`value` itself, in a form that tells the compiler that ALIGN divides it."""
    return value // ALIGN * ALIGN


@triton.jit
def tile_pointers(
    base, step, pixels, image, pixel, channel, CHANNELS_LAST: tl.constexpr, ALIGN: tl.constexpr
):
    image, pixel, channel = image.to(tl.int64), pixel.to(tl.int64)[:, None], channel.to(tl.int64)[None, :]
    if CHANNELS_LAST:
        offsets = (image * pixels + pixel) * aligned(step, ALIGN) + channel
    else:
        offsets = image * aligned(step, ALIGN) + channel * aligned(pixels, ALIGN) + pixel
    return base + offsets


@triton.jit
def tile_mask(pixels, pixel, channel, channels, CHANNELS_LAST: tl.constexpr, ALIGN: tl.constexpr):
    if CHANNELS_LAST:
        channels = aligned(channels, ALIGN)
    else:
        pixels = aligned(pixels, ALIGN)
    return (pixel < pixels)[:, None] & (channel < channels)[None, :]
