"""A convolution as a matrix product whose left factor, [pixel, tap x channel], is never written out.

Its columns are in the order of a channels-last weight's, so 3 or 24 channels waste no lanes. Pixels are
numbered through the whole batch in 32 bits; only addresses have 64.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from . import parts

# Batch and image size must not cause a compilation.
kernel = triton.jit(do_not_specialize=["pixels", "height", "width", "out_height", "out_width"])


@dataclass(frozen=True)
class Window:
    """A convolution's compile-time shape."""

    inputs: int
    outputs: int
    height: int
    width: int
    stride_down: int
    stride_across: int
    padding_down: int
    padding_across: int
    columns: int
    is_pointwise: bool
    """Each output pixel reads the input pixel of the same number, and no other."""
    run: int = 1
    """Divides the output's width, so that this many neighbouring pixels are located at once."""


@triton.jit
def locate(pixel, height, width):
    """Image, row and column. Unsigned division takes half the instructions."""
    line = (pixel.to(tl.uint32) // width.to(tl.uint32)).to(tl.int32)
    image = (line.to(tl.uint32) // height.to(tl.uint32)).to(tl.int32)
    return image, line - image * height, pixel - line * width


@triton.jit
def is_inside(row, column, height, width):
    return (row.to(tl.uint32) < height.to(tl.uint32)) & (column.to(tl.uint32) < width.to(tl.uint32))


@triton.jit
def corners(first, pixels, height, out_height, out_width, WINDOW: tl.constexpr, BLOCK_P: tl.constexpr):
    """Where the windows of a tile's output pixels start. Past the last pixel, that is below the image."""
    lane = tl.arange(0, BLOCK_P)
    leader = first + lane // WINDOW.run * WINDOW.run
    image, row, column = locate(leader, out_height, out_width)
    top = tl.where(leader < pixels, row * WINDOW.stride_down - WINDOW.padding_down, height)
    left = (column + lane % WINDOW.run) * WINDOW.stride_across - WINDOW.padding_across
    return (image * height)[:, None], top[:, None], left[:, None]


@triton.jit
def gather(
    operands, pixel, pixels, corner, column, channel, height, width, WINDOW: tl.constexpr, SPANS: tl.constexpr
):
    """A tile of the left factor before its normalisation, and which of its elements are not padding."""
    if WINDOW.is_pointwise:
        source, valid = pixel[:, None], (pixel < pixels)[:, None]
    else:
        first_line, top, left = corner
        tap = column // WINDOW.inputs
        row, across = top + (tap // WINDOW.width)[None, :], left + (tap % WINDOW.width)[None, :]
        source, valid = (first_line + row) * width + across, is_inside(row, across, height, width)
        for part in tl.static_range(len(SPANS)):
            if SPANS[part].scale > 1:
                line = (first_line + row) // SPANS[part].scale
                small = line * (width // SPANS[part].scale) + across // SPANS[part].scale
                source = tl.where(parts.within(channel, SPANS, part)[None, :], small, source)
    valid &= (column < WINDOW.columns)[None, :]
    return parts.load(operands, source, valid, channel, SPANS), valid


@triton.jit
def prologue(x, valid, coefficients, channel, NORMS: tl.constexpr):
    """The padding is zero after the activation."""
    if NORMS is not None:
        x = parts.activated(x, valid, coefficients, channel, NORMS).to(x.dtype)
    return x


@triton.jit
def coefficients_of(norms, channel, NORMS: tl.constexpr):
    return 0.0 if NORMS is None else parts.affine(norms, channel, NORMS)


@triton.jit
def _rounded(factor, PRECISION: tl.constexpr):
    """Tensor cores cut a float32 off, which would shrink every layer's output. cuDNN rounds, as this does."""
    if PRECISION == "tf32":
        bits = tl.where(factor == factor, factor, 0.0).to(tl.int32, bitcast=True)
        factor = tl.where(factor == factor, ((bits + 0x1000) & -0x2000).to(tl.float32, bitcast=True), factor)
    return factor


# With TRANSPOSED, a product is accumulated as its transpose. Tensor cores then give each thread two to four
# channels of many pixels, so whatever is kept per channel takes few registers, and sums stay within a warp.


@triton.jit
def new_product(ROWS: tl.constexpr, COLUMNS: tl.constexpr, TRANSPOSED: tl.constexpr):
    return tl.zeros([COLUMNS, ROWS], tl.float32) if TRANSPOSED else tl.zeros([ROWS, COLUMNS], tl.float32)


@triton.jit
def accumulate(product, left, right, TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr):
    left, right = _rounded(left, PRECISION), _rounded(right, PRECISION)
    if TRANSPOSED:
        product = tl.dot(tl.trans(right), tl.trans(left), product, input_precision=PRECISION)
    else:
        product = tl.dot(left, right, product, input_precision=PRECISION)
    return product


@triton.jit
def upright(product, TRANSPOSED: tl.constexpr):
    return tl.trans(product) if TRANSPOSED else product


@triton.jit
def pieces(tile):
    """A large tile's halves, or a small one whole. An epilogue over all of a large one would spill."""
    if tile.numel > 8192:
        result = tl.split(tl.permute(tl.reshape(tile, 2, tile.shape[0] // 2, tile.shape[1]), 1, 2, 0))
    else:
        result = (tile,)
    return result


@triton.jit
def sum_pair(first, second):
    """Two tiles' sums over their pixels, as [channel, 2]. In one reduction, neither waits in registers."""
    return tl.sum(tl.join(first, second), 0)
