"""The forward kernels of a convolution.

A program owns one block of output channels (grid axis 0), so the programs that read the same pixels run
together, and find them in the L2 cache. A PERSISTENT program takes every n-th tile of pixels (axis 1). Any
other takes one tile (axes 1 and 2).
"""

import triton
import triton.language as tl

from ..normalization import only_shift_if
from . import implicit_gemm as gemm
from . import parts, sums


@triton.jit
def _columns(step, WINDOW: tl.constexpr, BLOCK_K: tl.constexpr):
    """A step's columns and their input channels, written so that channels that never change are constants."""
    lane = tl.arange(0, BLOCK_K)
    column = step * BLOCK_K + lane
    if WINDOW.columns == WINDOW.inputs:
        channel = column
    else:
        channel = (step * (BLOCK_K % WINDOW.inputs) + lane) % WINDOW.inputs
    return column, channel


@triton.jit
def _weights(weight, column, output, WINDOW: tl.constexpr):
    valid = (column < WINDOW.columns)[:, None] & (output < WINDOW.outputs)[None, :]
    return tl.load(weight + output[None, :] * WINDOW.columns + column[:, None], valid, other=0.0)


# fmt: off
@gemm.kernel
def convolve_kernel(
    weight, operands, norms, outs, out_norms, residuals, partials,
    pixels, height, width, out_height, out_width, epsilons, out_epsilons, is_folded,
    WINDOW: tl.constexpr, OPERANDS: tl.constexpr, NORMS: tl.constexpr,
    OUTS: tl.constexpr, OUT_NORMS: tl.constexpr, RESIDUALS: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
    TRANSPOSED: tl.constexpr, AWAITS: tl.constexpr, PRECISION: tl.constexpr, PERSISTENT: tl.constexpr,
):
    """In inference, the epilogue applies `out_norms` and adds `residuals`. In training, it takes statistics.

    Those are of the rounded outputs, and go to `partials`. They are summed about a pivot, the mean of the
    program's first tile, so that a large mean does not cancel in the variance.

    Where one step of BLOCK_K covers all columns, the weights stay on the chip, and the loop over tiles is
    the one that is pipelined.
    """
    STEPS: tl.constexpr = (WINDOW.columns + BLOCK_K - 1) // BLOCK_K
    output = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    column, channel = _columns(0, WINDOW, BLOCK_K)
    only_weights = _weights(weight, column, output, WINDOW)
    only_coefficients = parts.affine(norms, epsilons, channel, NORMS)
    out_coefficients = parts.affine(out_norms, out_epsilons, output, OUT_NORMS)
    if OUT_NORMS is not None:
        out_coefficients = only_shift_if(is_folded, *out_coefficients)
    count, pivot, slots = 0, tl.zeros([BLOCK_C], tl.float32), sums.zeros(BLOCK_P, BLOCK_C)

    start = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * BLOCK_P
    stop, stride = (pixels, tl.num_programs(1) * BLOCK_P) if PERSISTENT else (start + 1, 1)
    # Loop invariants are computed again for each tile: hoisted, they would spill, except in the stem.
    for first in tl.range(
        start, stop, stride, num_stages=STAGES if STEPS == 1 else 1, disable_licm=WINDOW.run == 1 or STEPS > 1
    ):
        pixel = first + tl.arange(0, BLOCK_P)
        corner = gemm.corners(first, pixels, height, out_height, out_width, WINDOW, BLOCK_P)
        product = gemm.new_product(BLOCK_P, BLOCK_C, TRANSPOSED)
        for step in tl.range(STEPS, num_stages=STAGES):
            column, channel = _columns(step, WINDOW, BLOCK_K)
            x, valid = gemm.gather(
                operands, pixel, pixels, corner, column, channel, height, width, WINDOW, OPERANDS
            )
            weights = only_weights if STEPS == 1 else _weights(weight, column, output, WINDOW)
            coefficients = only_coefficients if STEPS == 1 else parts.affine(norms, epsilons, channel, NORMS)
            x = gemm.prologue(x, valid, coefficients, channel, NORMS)
            product = gemm.accumulate(product, x, weights, TRANSPOSED, AWAITS, PRECISION)

        y, exists = gemm.upright(product, TRANSPOSED), (pixel < pixels)[:, None]
        if OUT_NORMS is not None:
            y = parts.activated(y, True, out_coefficients, output, OUT_NORMS)
        else:
            y += 0.0  # if the accumulator is rounded directly, ptxas serialises the wgmma instructions
        if RESIDUALS is not None:
            y += parts.load(residuals, pixel[:, None], exists, output, RESIDUALS).to(tl.float32)
        if partials is not None:
            count += tl.minimum(pixels - first, BLOCK_P)
            if first == start:
                pivot = tl.sum(y, 0) / count
        y = y.to(weight.dtype.element_ty)
        parts.store(outs, y, pixel[:, None], exists, output, OUTS)
        if partials is not None:
            difference = y.to(tl.float32) - exists.to(tl.float32) * pivot[None, :]  # y is 0 past the end
            slots = sums.add(slots, difference, difference * difference)

    if partials is not None:
        total, squares = sums.totals(slots)
        fields = tl.cast(count, tl.float32), pivot + total / count, squares - total / count * total
        sums.store_partials(partials, fields, output, WINDOW.outputs)


@gemm.kernel
def join_kernel(
    joined, operands, norms,
    pixels, height, width, epsilons,
    WINDOW: tl.constexpr, OPERANDS: tl.constexpr, NORMS: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
):
    """Writes the operands out as one map: activated, upsampled and concatenated."""
    channel = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    coefficients = parts.affine(norms, epsilons, channel, NORMS)
    for first in range(tl.program_id(1) * BLOCK_P, pixels, tl.num_programs(1) * BLOCK_P):
        pixel = first + tl.arange(0, BLOCK_P)
        corner = gemm.corners(first, pixels, height, height, width, WINDOW, BLOCK_P)
        x, valid = gemm.gather(
            operands, pixel, pixels, corner, channel, channel, height, width, WINDOW, OPERANDS
        )
        pointers = joined + pixel.to(tl.int64)[:, None] * WINDOW.inputs + channel[None, :]
        tl.store(pointers, gemm.prologue(x, valid, coefficients, channel, NORMS), valid)
# fmt: on
