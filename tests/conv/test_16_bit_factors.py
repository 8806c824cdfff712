"""The CPU's forward convolutions with bfloat16 and int16 factors, and on maps of mixed dtypes."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.conv.test_cpu_convolution import KINDS, PLAIN, channels_last, exact, weight_for
from tests.support.backends import running_on, threads
from tests.support.tensors import assert_same_bits
from yolo_kernels.conv.cpu import pack
from yolo_kernels.kernels import loading
from yolo_kernels.kernels.convolver import Operand, Result
from yolo_kernels.ops.batch_norm_act import OP
from yolo_kernels.reference.batch_norm_act import ACTIVATIONS

BFLOAT16, INT16 = 16, 32  # what the bindings add to an algorithm's number for these factors
DIRECT_KINDS = [kind for kind, (algorithm, _) in KINDS.items() if algorithm == 0]
TILED_KINDS = [kind for kind, (algorithm, _) in KINDS.items() if algorithm in (1, 2, 3)]
SHAPES = (1, 1, 2, 2, 1), (3, 3, 13, 22, 17), (1, 16, 27, 23, 48), (2, 37, 5, 9, 255), (1, 80, 9, 70, 80)
ROUNDING = 2.4e-3  # the relative error that rounding both factors to bfloat16 gives a sum of random terms


@pytest.fixture
def kernels():
    with running_on("avx512"):
        if not (kernels := OP.kernels(torch.empty(1))).has_fast_products(torch.bfloat16):
            pytest.skip("this processor has no 16-bit dot products")
        yield kernels


def convolve(kernels, operands, weight, kind, result=None):
    algorithm, geometry = KINDS[kind]
    algorithm += INT16 if algorithm else BFLOAT16
    x, scale = operands[0]
    size = geometry.output_size(scale * x.shape[2], scale * x.shape[3])
    result = result or Result(channels_last(len(x), len(weight), *size), PLAIN)
    packed = pack(kernels, weight, [len(weight)], algorithm).values
    kernels.convolve(
        [Operand(x, None, scale) for x, scale in operands], packed, geometry, algorithm, [result]
    )
    return result.out


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("kind", DIRECT_KINDS)
def test_bfloat16_factors_are_rounded_once_and_summed_in_float32(kernels, kind):
    for (*shape, outputs), is_planar in itertools.product(SHAPES, (False, True)):
        x, weight = (
            torch.randn(shape) if is_planar else channels_last(*shape),
            weight_for(kind, outputs, shape[1]),
        )
        expected = exact([(x.bfloat16(), 1)], weight.bfloat16(), kind)
        for own, own_weight in ((x, weight), (x.bfloat16(), weight.bfloat16())):
            assert error(convolve(kernels, [(own, 1)], own_weight, kind), expected) < 1e-6


@pytest.mark.parametrize("kind", TILED_KINDS)
def test_int16_factors_are_as_exact_as_bfloat16_ones(kernels, kind):
    for *shape, outputs in SHAPES[1:]:
        x, weight = channels_last(*shape), weight_for(kind, outputs, shape[1])
        for own in (x, x.bfloat16()):
            assert (
                1e-5
                < error(convolve(kernels, [(own, 1)], weight, kind), exact([(own, 1)], weight, kind))
                < ROUNDING
            )


@pytest.mark.parametrize("kind", TILED_KINDS)
@pytest.mark.parametrize("channels", [1, 16, 600])
def test_no_int16_sum_overflows(kernels, kind, channels):
    """Every channel is alike, so that the sums reach the bound of Cauchy-Schwarz."""
    x = (
        torch.randn(4, 1, 24, 24)
        .sign()
        .repeat(1, channels, 1, 1)
        .contiguous(memory_format=torch.channels_last)
    )
    x[0], x[1] = 1, x[1] * (torch.rand(24, 24) < 0.03)
    weight = weight_for(kind, 64, 1).sign().repeat(1, channels, 1, 1)
    expected = exact([(x, 1)], weight, kind)
    assert (convolve(kernels, [(x, 1)], weight, kind) - expected).abs().max() < 0.02 * expected.abs().max()


@pytest.mark.parametrize("kind", TILED_KINDS)
def test_int16_scales_follow_the_values(kernels, kind):
    """Images, output channels and input channels each differ by many orders of magnitude."""
    by_image = torch.tensor([1e-22, 1e-9, 1, 1e22]).view(-1, 1, 1, 1)
    by_input, by_output = torch.logspace(-3, 3, 32).view(-1, 1, 1), torch.logspace(-6, 6, 20).view(-1, 1, 1)
    x, weight = (
        channels_last(4, 32, 16, 16) * by_image * by_input,
        weight_for(kind, 20, 32) / by_input * by_output[..., None],
    )
    actual, expected = convolve(kernels, [(x, 1)], weight, kind), exact([(x, 1)], weight, kind)
    assert ((actual - expected).norm(dim=(2, 3)) / expected.norm(dim=(2, 3))).max() < 2 * ROUNDING
    assert not convolve(kernels, [(x * 0, 1)], weight, kind).any()
    assert not convolve(kernels, [(x, 1)], weight * 0, kind).any()


@pytest.mark.parametrize("kind", DIRECT_KINDS + TILED_KINDS)
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_value_that_is_not_finite_reaches_its_outputs_and_no_other_image(kernels, kind, value):
    for channels, (y, x) in itertools.product((3, 16), ((0, 0), (4, 5), (7, 7))):
        images, weight = channels_last(3, channels, 8, 8), weight_for(kind, 20, channels)
        images[1, 0, y, x] = value
        actual, expected = convolve(kernels, [(images, 1)], weight, kind), exact([(images, 1)], weight, kind)
        assert not actual[~expected.isfinite()].isfinite().any() and actual[::2].isfinite().all()


@pytest.mark.parametrize("kind", ["pointwise", "direct", "tiles_of_4", "strided_tiles"])
@pytest.mark.parametrize("activation", ["silu", "hardswish"])
def test_any_mix_of_dtypes(kernels, kind, activation):
    norm = PLAIN._replace(bias=torch.randn(40), activation=ACTIVATIONS.index(activation))
    for first, second, out, added in itertools.product((torch.float32, torch.bfloat16), repeat=4):
        operands = [
            (channels_last(2, 22, 10, 12).to(first)[:, 3:21], 1),
            (channels_last(2, 6, 5, 6).to(second), 2),
        ]
        weight = weight_for(kind, 40, 24) / 8
        sums = exact(operands, weight, kind) + norm.bias[:, None, None]
        residual = channels_last(*sums.shape).to(added)
        actual = convolve(
            kernels, operands, weight, kind, Result(channels_last(*sums.shape).to(out), norm, residual)
        )
        assert error(actual, getattr(F, activation)(sums) + residual) < 2 * ROUNDING


@pytest.mark.parametrize("kind", ["pointwise", "tiles_of_4", "strided_tiles"])
def test_threads_change_no_bit(kernels, kind):
    operands, weight = [(channels_last(2, 48, 40, 36).bfloat16(), 1)], weight_for(kind, 96, 48)
    with threads(1):
        expected = convolve(kernels, operands, weight, kind)
    with threads(3):
        assert_same_bits(convolve(kernels, operands, weight, kind), expected)


def test_the_choice_of_factors(kernels):
    def factors(kernels, kind, inputs, precision):
        weight = weight_for(kind, 64, inputs)
        return kernels.choose_algorithm(weight, KINDS[kind][1], (1, 80, 80), True, precision) // 16 * 16

    kinds = ("pointwise", 64), ("tiles_of_4", 64), ("strided_tiles", 64), ("folded_tiles", 3)
    assert [factors(kernels, *own, torch.bfloat16) for own in kinds] == [BFLOAT16, INT16, INT16, 0]
    assert not any(factors(kernels, *own, torch.float32) for own in kinds)
    baseline = loading.cpu("baseline").kernels
    if baseline is not None:
        assert not any(factors(baseline, *own, torch.bfloat16) for own in kinds)
        with pytest.raises(ValueError, match="another processor"):
            convolve(baseline, [(channels_last(1, 2, 2, 2), 1)], weight_for("direct", 2, 2), "direct")
