"""A convolution as a GEMM whose left factor, the im2col matrix [pixel, tap x channel], is never written out.

A *tap* is one position of the window, so a 3x3 convolution of 24 channels has 216 *columns*. They are in the
order of a channels-last weight's, and a block of them may straddle taps, so 3 or 24 channels waste no lanes.
Pixels are numbered through the whole batch in 32 bits; only addresses have 64.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from . import parts

# Batch and image size must not cause a compilation.
kernel = triton.jit(do_not_specialize=["pixels", "height", "width", "out_height", "out_width", "is_folded"])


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
    """This many neighbouring pixels are located at once, by the first of them. It divides the output's width.

    Above 1, there is a single operand.
    """


@triton.jit
def locate(pixel, height, width):
    """A pixel's image, row and column. Unsigned division takes half the instructions."""
    line = (pixel.to(tl.uint32) // width.to(tl.uint32)).to(tl.int32)
    image = (line.to(tl.uint32) // height.to(tl.uint32)).to(tl.int32)
    return image, line - image * height, pixel - line * width


@triton.jit
def _is_below(index, size):
    """0 <= index < size, in one comparison."""
    return index.to(tl.uint32) < size.to(tl.uint32)


@triton.jit
def is_inside(row, column, height, width):
    return _is_below(row, height) & _is_below(column, width)


@triton.jit
def _locate_runs(first, height, width, RUN: tl.constexpr, BLOCK_P: tl.constexpr):
    """`locate` of the first pixel of each pixel's run. Counting on from the tile's first saves divisions."""
    lane = tl.arange(0, BLOCK_P)
    image, row, column = locate(tl.cast(first, tl.int32), height, width)
    images, rows, columns = lane * 0 + image, lane * 0 + row, lane * 0 + column
    for run in tl.static_range(1, BLOCK_P // RUN):
        column += RUN
        row, column = tl.where(column == width, row + 1, row), tl.where(column == width, 0, column)
        image, row = tl.where(row == height, image + 1, image), tl.where(row == height, 0, row)
        is_own = lane // RUN == run
        images, rows = tl.where(is_own, image, images), tl.where(is_own, row, rows)
        columns = tl.where(is_own, column, columns)
    return images, rows, columns


@triton.jit
def corners(first, pixels, height, out_height, out_width, WINDOW: tl.constexpr, BLOCK_P: tl.constexpr):
    """Where the window of each pixel's run starts. Past the last pixel, that is below the image."""
    leader = first + tl.arange(0, BLOCK_P) // WINDOW.run * WINDOW.run
    if WINDOW.run == 1:
        image, row, column = locate(leader, out_height, out_width)
    else:
        image, row, column = _locate_runs(first, out_height, out_width, WINDOW.run, BLOCK_P)
    top = tl.where(leader < pixels, row * WINDOW.stride_down - WINDOW.padding_down, height)
    left = column * WINDOW.stride_across - WINDOW.padding_across
    return (image * height)[:, None], top[:, None], left[:, None]


@triton.jit
def gather(
    operands, pixel, pixels, corner, column, channel, height, width, WINDOW: tl.constexpr, SPANS: tl.constexpr
):
    """A tile of the left factor before its normalisation, and which of its elements are not padding."""
    valid = (column < WINDOW.columns)[None, :]
    if WINDOW.is_pointwise:
        source = pixel[:, None]
        valid &= source < pixels
    else:
        first_line, top, left = corner
        tap = column // WINDOW.inputs
        row, across = top + (tap // WINDOW.width)[None, :], left + (tap % WINDOW.width)[None, :]
        source = (first_line + row) * width + across
        for part in tl.static_range(len(SPANS)):
            if SPANS[part].scale > 1:
                line = (first_line + row) // SPANS[part].scale
                small = line * (width // SPANS[part].scale) + across // SPANS[part].scale
                source = tl.where(parts.within(channel, SPANS, part)[None, :], small, source)
        if WINDOW.run == 1:
            valid &= is_inside(row, across, height, width)
    pointers, present = parts.addresses(operands, source, channel, SPANS)
    if WINDOW.run > 1:
        # The rest of a run lies at constant offsets from its first pixel, and only its ends can be padding.
        shift = (tl.arange(0, pixel.shape[0]) % WINDOW.run * WINDOW.stride_across)[:, None]
        last: tl.constexpr = (WINDOW.run - 1) * WINDOW.stride_across
        is_interior = (shift >= WINDOW.padding_across) & (shift <= last - WINDOW.padding_across)
        valid &= _is_below(row, height)
        valid &= is_interior | _is_below(across + shift, width)
        pointers += shift * SPANS[0].step
    return tl.load(pointers, valid & present, other=0.0), valid


@triton.jit
def prologue(x, valid, coefficients, channel, NORMS: tl.constexpr):
    """Applies the previous layer's BatchNorm and activation. Padding is zero after them, not before."""
    if NORMS is not None:
        x = parts.activated(x, valid, coefficients, channel, NORMS).to(x.dtype)
    return x


@triton.jit
def _rounded(factor, PRECISION: tl.constexpr):
    """Rounds to TF32, as cuDNN does. Tensor cores would truncate, which shrinks every layer's output."""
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
def accumulate(product, left, right, TRANSPOSED: tl.constexpr, AWAITS: tl.constexpr, PRECISION: tl.constexpr):
    left, right = _rounded(left, PRECISION), _rounded(right, PRECISION)
    if TRANSPOSED:
        product = tl.dot(tl.trans(right), tl.trans(left), product, input_precision=PRECISION)
    else:
        product = tl.dot(left, right, product, input_precision=PRECISION)
    if AWAITS:  # Triton must wait for a product that is used. LLVM then removes this use, as x * 1 - 0 is x.
        product = tl.fma(product, 1.0, tl.full([], 1 << 31, tl.uint32).to(tl.float32, bitcast=True))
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
