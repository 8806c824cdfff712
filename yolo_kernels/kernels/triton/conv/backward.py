"""The dgrad and wgrad kernels. `dy` is the gradient at the convolution's output, before its BatchNorm.

A kernel that completes an operand's gradient can also take that operand's BatchNorm backward sums (SUMMED).
Sums and weight gradients are left as one partial result per program, and added up later in a fixed order.
"""

import triton
import triton.language as tl

from . import implicit_gemm as gemm
from . import parts, sums


@triton.jit
def _weights(weight, output, tap, channel, WINDOW: tl.constexpr):
    valid = (output < WINDOW.outputs)[:, None] & (channel < WINDOW.inputs)[None, :]
    offsets = output[:, None] * WINDOW.columns + tap * WINDOW.inputs + channel[None, :]
    return tl.load(weight + offsets, valid, other=0.0)


@triton.jit
def _class_taps(remainder, SIZE: tl.constexpr, STRIDE: tl.constexpr, PADDING: tl.constexpr):
    """Which taps of one axis read the input positions n * STRIDE + remainder: (count, first, shift).

    With size 3, stride 2 and padding 1, input 2n + 1 is read by tap 0 of output n + 1 and tap 2 of output n,
    which gives (2, 0, 1). In general, tap first + i * STRIDE belongs to output n + shift - i.
    """
    shift, first = (remainder + PADDING) // STRIDE, (remainder + PADDING) % STRIDE
    return (SIZE - first + STRIDE - 1) // STRIDE, first, shift


@triton.jit
def _in_map(
    member, members, row_class, column_class, height, width, DOWN: tl.constexpr, ACROSS: tl.constexpr
):
    """The pixels of a class's members, and which exist. A class may overhang the last row and column."""
    exists = member < members
    if DOWN * ACROSS > 1:
        image, row, column = gemm.locate(member, tl.cdiv(height, DOWN), tl.cdiv(width, ACROSS))
        row, column = row * DOWN + row_class, column * ACROSS + column_class
        member, exists = (image * height + row) * width + column, exists & (row < height) & (column < width)
    return member, exists


@triton.jit
def _deliver(
    gradient, gradients, addends, pixel, exists, channel, GRADIENTS: tl.constexpr, ADDENDS: tl.constexpr
):
    """Adds what other readers contributed to a tile of the operands' gradients. Stores it, and returns it."""
    if ADDENDS is not None:
        gradient += parts.load(addends, pixel, exists, channel, ADDENDS).to(tl.float32)
    gradient = gradient.to(gradients[0].dtype.element_ty)
    parts.store(gradients, gradient, pixel, exists, channel, GRADIENTS)
    return gradient


@triton.jit
def _add_norm_sums(slots, x, gradient, coefficients, channel, NORMS: tl.constexpr):
    """Adds one tile to the two sums that BatchNorm's `reduce_kernel` takes."""
    inner, centred = parts.activated_backward(x, gradient, coefficients, channel, NORMS)
    return sums.add(slots, inner, inner * centred)


# fmt: off
@gemm.kernel
def input_gradient_kernel(
    weight, dy, gradients, addends, operands, norms, partials,
    pixels, height, width, out_height, out_width, epsilons,
    WINDOW: tl.constexpr, GRADIENTS: tl.constexpr, ADDENDS: tl.constexpr, NORMS: tl.constexpr,
    SUMMED: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr, TRANSPOSED: tl.constexpr, AWAITS: tl.constexpr, PRECISION: tl.constexpr,
):
    """A program owns a block of input channels (grid axis 0) and every n-th tile of pixels (axis 1).

    At stride 2, input pixels fall into four *classes*, by the parity of their row and column. The same taps
    read all pixels of a class, so a tile holds one class, and no product is wasted on zeros. `pixels` counts
    one class. All operands of a launch are upsampled by the same scale. A pixel of theirs collects the
    gradients of its copies, as if those were taps with equal weights.
    """
    SCALE: tl.constexpr = GRADIENTS[0].scale
    DOWN: tl.constexpr = WINDOW.stride_down
    ACROSS: tl.constexpr = WINDOW.stride_across
    BLOCKS: tl.constexpr = (WINDOW.outputs + BLOCK_K - 1) // BLOCK_K
    channel = GRADIENTS[0].start + tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    slots = sums.zeros(BLOCK_P, BLOCK_C)

    items = tl.cdiv(pixels, BLOCK_P) * (DOWN * ACROSS)
    for item in tl.range(tl.program_id(1), items, tl.num_programs(1), disable_licm=True):
        first = item // (DOWN * ACROSS) * BLOCK_P
        row_class, column_class = item // ACROSS % DOWN, item % ACROSS
        taps_down, first_down, shift_down = _class_taps(row_class, WINDOW.height, DOWN, WINDOW.padding_down)
        taps_across, first_across, shift_across = _class_taps(
            column_class, WINDOW.width, ACROSS, WINDOW.padding_across
        )
        if SCALE > 1:
            taps_down, taps_across, shift_down, shift_across = SCALE, SCALE, SCALE - 1, SCALE - 1
        member = first + tl.arange(0, BLOCK_P)
        image, row, column = gemm.locate(member, tl.cdiv(height, DOWN), tl.cdiv(width, ACROSS))
        _, is_real = _in_map(member, pixels, row_class, column_class, height, width, DOWN, ACROSS)
        bottom, right = tl.where(is_real, row * SCALE + shift_down, -1), column * SCALE + shift_across

        product = gemm.new_product(BLOCK_P, BLOCK_C, TRANSPOSED)
        for step in tl.range(taps_down * taps_across * BLOCKS, num_stages=STAGES):
            output = step % BLOCKS * BLOCK_K + tl.arange(0, BLOCK_K)
            per_row = tl.maximum(taps_across, 1)  # a pipeline runs ahead, even into a loop of no steps
            down, across = step // BLOCKS // per_row, step // BLOCKS % per_row
            if WINDOW.is_pointwise:
                source, valid = member, member < pixels
            else:
                source = (image * out_height + bottom - down) * out_width + right - across
                valid = gemm.is_inside(bottom - down, right - across, out_height, out_width)
            pointers = dy + source.to(tl.int64)[:, None] * WINDOW.outputs + output[None, :]
            tile = tl.load(pointers, valid[:, None] & (output < WINDOW.outputs)[None, :], other=0.0)
            tap = (first_down + down * DOWN) * WINDOW.width + first_across + across * ACROSS
            weights = _weights(weight, output, tap if SCALE == 1 else 0, channel, WINDOW)
            product = gemm.accumulate(product, tile, weights, TRANSPOSED, AWAITS, PRECISION)

        coefficients = parts.affine(norms, epsilons, channel, NORMS)
        pieces = gemm.pieces(gemm.upright(product, TRANSPOSED))
        for piece in tl.static_range(len(pieces)):
            gradient = pieces[piece]
            own = tl.arange(0, gradient.shape[0])[:, None] + first + piece * gradient.shape[0]
            pixel, exists = _in_map(own, pixels, row_class, column_class, height, width, DOWN, ACROSS)
            gradient = _deliver(gradient, gradients, addends, pixel, exists, channel, GRADIENTS, ADDENDS)
            if SUMMED is not None:
                x = parts.load(operands, pixel, exists, channel, SUMMED)
                slots = _add_norm_sums(slots, x, gradient, coefficients, channel, NORMS)

    if SUMMED is not None:
        sums.store_partials(partials, sums.totals(slots), channel, WINDOW.inputs)


@gemm.kernel
def weight_gradient_kernel(
    grad_weight, dy, operands, norms, convolved, incoming, out_norms, out_sums,
    weight, gradients, addends, partials,
    pixels, height, width, out_height, out_width, epsilons, out_epsilons, inverse_counts,
    WINDOW: tl.constexpr, OPERANDS: tl.constexpr, NORMS: tl.constexpr,
    CONVOLVED: tl.constexpr, INCOMING: tl.constexpr, OUT_NORMS: tl.constexpr,
    GRADIENTS: tl.constexpr, ADDENDS: tl.constexpr, SUMMED: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
    TRANSPOSED: tl.constexpr, AWAITS: tl.constexpr, PRECISION: tl.constexpr,
):
    """A program owns BLOCK_C outputs by BLOCK_K columns (grid axis 0) and every n-th pixel tile (axis 1).

    Given `convolved` (the forward output) and `incoming` (the gradient after its activation), the prologue is
    BatchNorm's backward pass, and it writes `dy` if that is given. Otherwise the kernel reads `dy`.

    Given `gradients`, one pass computes both wgrad and dgrad, and reads each map once. That takes a pointwise
    convolution, and a BLOCK_C that covers its outputs.
    """
    BLOCKS: tl.constexpr = (WINDOW.columns + BLOCK_K - 1) // BLOCK_K
    output = tl.program_id(0) // BLOCKS * BLOCK_C + tl.arange(0, BLOCK_C)
    column = tl.program_id(0) % BLOCKS * BLOCK_K + tl.arange(0, BLOCK_K)
    channel = column if WINDOW.columns == WINDOW.inputs else column % WINDOW.inputs
    coefficients = parts.affine(norms, epsilons, channel, NORMS)
    if CONVOLVED is not None:
        out_coefficients = parts.affine(out_norms, out_epsilons, output, OUT_NORMS)
        per_pixel = parts.by_part(inverse_counts, output, OUT_NORMS)
        offset = parts.per_channel(out_sums, output, 0.0, parts.BIAS, OUT_NORMS, 2) * per_pixel
        slope = parts.per_channel(out_sums, output, 0.0, parts.WEIGHT, OUT_NORMS, 2) * per_pixel
        slope *= parts.inverse_deviation(out_norms, out_epsilons, output, OUT_NORMS)
    if GRADIENTS is not None:
        weights = _weights(weight, output, 0, channel, WINDOW)
    slots = sums.zeros(BLOCK_P, BLOCK_K)

    start, stride = tl.program_id(1) * BLOCK_P, tl.num_programs(1) * BLOCK_P
    # Without this, ptxas sees a path that skips the loop, and waits for each product before the next.
    tl.assume(start < pixels)
    total = gemm.new_product(BLOCK_C, BLOCK_K, TRANSPOSED)
    for first in tl.range(start, pixels, stride, num_stages=STAGES):
        pixel = first + tl.arange(0, BLOCK_P)
        exists = (pixel < pixels)[:, None]
        offsets = pixel.to(tl.int64)[:, None] * WINDOW.outputs + output[None, :]
        present = exists & (output < WINDOW.outputs)[None, :]
        if CONVOLVED is None:
            tile = tl.load(dy + offsets, present, other=0.0)
        else:
            y = parts.load(convolved, pixel[:, None], exists, output, CONVOLVED)
            outer = parts.load(incoming, pixel[:, None], exists, output, INCOMING)
            inner, centred = parts.activated_backward(y, outer, out_coefficients, output, OUT_NORMS)
            inner = tl.where(exists, inner - offset[None, :] - centred * slope[None, :], 0.0)
            tile = (inner * out_coefficients[1]).to(y.dtype)
            if dy is not None:
                tl.store(dy + offsets, tile, present & (tl.program_id(0) % BLOCKS == 0))

        corner = gemm.corners(first, pixels, height, out_height, out_width, WINDOW, BLOCK_P)
        x, valid = gemm.gather(
            operands, pixel, pixels, corner, column, channel, height, width, WINDOW, OPERANDS
        )
        left = gemm.prologue(x, valid, coefficients, channel, NORMS)
        total = gemm.accumulate(total, tl.trans(tile), left, TRANSPOSED, AWAITS, PRECISION)
        if GRADIENTS is not None:
            product = gemm.new_product(BLOCK_P, BLOCK_K, TRANSPOSED)
            product = gemm.accumulate(product, tile, weights, TRANSPOSED, AWAITS, PRECISION)
            gradient, pixel = gemm.upright(product, TRANSPOSED), pixel[:, None]
            gradient = _deliver(gradient, gradients, addends, pixel, exists, channel, GRADIENTS, ADDENDS)
            if SUMMED is not None:
                slots = _add_norm_sums(slots, x, gradient, coefficients, channel, NORMS)

    row = tl.program_id(1).to(tl.int64) * WINDOW.outputs + output
    is_weight = (output < WINDOW.outputs)[:, None] & (column < WINDOW.columns)[None, :]
    pointers = grad_weight + row[:, None] * WINDOW.columns + column[None, :]
    tl.store(pointers, gemm.upright(total, TRANSPOSED), is_weight)
    if SUMMED is not None:
        sums.store_partials(partials, sums.totals(slots), channel, WINDOW.inputs)
# fmt: on
