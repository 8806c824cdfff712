"""The CPU's forward convolutions. Each algorithm is forced, whatever the cost model would choose."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.backends import running_on, threads
from tests.support.tensors import arrange, assert_rounded, assert_same_bits
from yolo_kernels.conv.aten import AtenConv
from yolo_kernels.conv.cpu import CpuConv, pack
from yolo_kernels.kernels.arguments import Normalization
from yolo_kernels.kernels.convolver import ConvProblem, Geometry, Operand, Result
from yolo_kernels.kernels.loading import INSTRUCTION_SETS
from yolo_kernels.ops.batch_norm_act import OP
from yolo_kernels.reference.batch_norm_act import ACTIVATIONS, activate

KINDS = {
    "pointwise": (0, Geometry((1, 1), (1, 1), (0, 0))),
    "padded_pointwise": (0, Geometry((1, 1), (2, 1), (1, 0))),
    "direct": (0, Geometry((3, 3), (1, 1), (1, 1))),
    "lopsided": (0, Geometry((5, 2), (2, 3), (2, 3))),
    "tiles_of_2": (1, Geometry((3, 3), (1, 1), (1, 1))),
    "tiles_of_4": (2, Geometry((3, 3), (1, 1), (1, 1))),
    "overpadded_tiles": (2, Geometry((3, 3), (1, 1), (7, 2))),
    "strided_tiles": (3, Geometry((3, 3), (2, 2), (1, 1))),
    "folded_tiles": (4, Geometry((6, 6), (2, 2), (2, 2))),
    "oddly_folded_tiles": (4, Geometry((6, 6), (2, 2), (3, 3))),
}
PLAIN = Normalization(None, None, None, None, 0.0, 0, 0.0)
SLACK = 8e-6

every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(params=INSTRUCTION_SETS)
def kernels(request):
    with running_on(request.param):
        yield OP.kernels(torch.empty(1))


def channels_last(*shape):
    return arrange(torch.randn(shape), "channels_last")


def joined(operands):
    return torch.cat([F.interpolate(x.double(), scale_factor=scale) for x, scale in operands], 1)


def exact(operands, weight, kind):
    return F.conv2d(joined(operands), weight.double(), None, *KINDS[kind][1][1:])


def weight_for(kind, outputs, inputs):
    return torch.randn(outputs, inputs, *KINDS[kind][1].kernel)


def convolve(kernels, operands, weight, kind, results=None):
    algorithm, geometry = KINDS[kind]
    if results is None:
        x, scale = operands[0]
        size = geometry.output_size(scale * x.shape[2], scale * x.shape[3])
        results = [Result(channels_last(len(x), len(weight), *size), PLAIN)]
    packed = pack(kernels, weight, [result.out.shape[1] for result in results], algorithm)
    kernels.convolve(
        [Operand(x, None, scale) for x, scale in operands], packed.values, geometry, algorithm, results
    )
    return results[0].out


@every_kind
def test_odd_shapes(kernels, kind):
    shapes = (1, 1, 2, 2, 1), (3, 3, 13, 22, 17), (1, 16, 27, 23, 48), (2, 37, 5, 9, 255), (1, 32, 2, 70, 80)
    for *shape, outputs in shapes:
        operands, weight = [(channels_last(*shape), 1)], weight_for(kind, outputs, shape[1])
        assert_rounded(convolve(kernels, operands, weight, kind), exact(operands, weight, kind), SLACK)


@every_kind
@pytest.mark.parametrize("scales", [(2, 1), (1, 2, 1, 2), (2,), (3, 1, 2)], ids=str)
def test_slices_that_are_enlarged_and_joined(kernels, kind, scales):
    operands = [
        (arrange(torch.randn(2, channels, 12 // scale, 18 // scale), "channels_last_slice"), scale)
        for channels, scale in zip((16, 5, 1, 19), scales, strict=False)
    ]
    weight = weight_for(kind, 70, sum(x.shape[1] for x, _ in operands))
    assert_rounded(convolve(kernels, operands, weight, kind), exact(operands, weight, kind), SLACK)


@every_kind
def test_the_layouts_of_the_input_and_weight_change_nothing(kernels, kind):
    for shape in ((2, 3, 18, 38), (1, 17, 7, 9)):
        x, weight = channels_last(*shape), weight_for(kind, 21, shape[1])
        expected = convolve(kernels, [(x, 1)], weight, kind)
        for layout in (
            "planar",
            "channels_last",
            "planar_slice",
            "channels_last_slice",
            "cropped",
            "transposed",
        ):
            assert_same_bits(
                convolve(kernels, [(arrange(x, layout), 1)], arrange(weight, layout), kind), expected
            )


@pytest.mark.parametrize("kind", ["pointwise", "tiles_of_4"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_two_results_are_finished_and_their_neighbours_left_alone(kernels, kind, activation):
    operands, weight = [(channels_last(2, 8, 7, 9), 1)], weight_for(kind, 54, 8)
    scale, bias, mean, variance = torch.rand(4, 35) + 0.5
    norm = Normalization(scale, bias, mean, variance, 0.1, ACTIVATIONS.index(activation), 0.1)
    residual = arrange(torch.randn(2, 35, 7, 9), "channels_last_slice")
    whole = channels_last(2, 60, 7, 9)
    expected = whole.double()
    convolve(
        kernels,
        operands,
        weight,
        kind,
        [Result(whole[:, 23:58], norm, residual), Result(whole[:, 1:20], PLAIN)],
    )

    first, expected[:, 1:20] = exact(operands, weight, kind).split([35, 19], 1)
    normalized = F.batch_norm(first, *(x.double() for x in (mean, variance, scale, bias)), eps=0.1)
    expected[:, 23:58] = activate(normalized, activation, 0.1) + residual
    assert_rounded(whole, expected, SLACK)


@every_kind
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_finite_stays_so_and_in_its_image(kernels, kind, value):
    operands, weight = [(channels_last(2, 5, 11, 13), 1)], weight_for(kind, 20, 5)
    operands[0][0][0, 3, 5, 6] = value
    finite, expected = (
        convolve(kernels, operands, weight, kind).isfinite(),
        exact(operands, weight, kind).isfinite(),
    )
    assert not expected.all() and not (finite & ~expected).any() and finite[1].all()


@pytest.mark.parametrize("kind", ["pointwise", "direct", "tiles_of_4", "strided_tiles", "folded_tiles"])
def test_the_thread_count_changes_nothing(kernels, kind):
    for shape, outputs in (((2, 16, 34, 30), 40), ((1, 40, 6, 6), 200)):  # rows are shared out, then panels
        operands, weight = [(channels_last(*shape), 1)], weight_for(kind, outputs, shape[1])
        results = []
        for count in (1, 3):
            with threads(count):
                results.append(convolve(kernels, operands, weight, kind))
        assert_same_bits(*results)


@pytest.mark.parametrize(
    ("weight", "stride", "side", "is_packed_once", "algorithm"),
    [
        ((64, 64, 1, 1), 1, 80, True, 0),
        ((64, 64, 3, 3), 1, 80, False, 2),
        ((256, 256, 3, 3), 1, 20, True, 2),
        ((256, 256, 3, 3), 1, 6, True, 1),
        ((256, 256, 3, 3), 1, 2, True, 0),
        ((128, 64, 3, 3), 2, 80, True, 3),
        ((128, 64, 3, 3), 3, 80, True, 0),
        ((32, 3, 6, 6), 2, 320, True, 4),
    ],
)
def test_the_choice_of_algorithm(kernels, weight, stride, side, is_packed_once, algorithm):
    geometry = Geometry(weight[2:], (stride, stride), (1, 1))
    assert (
        kernels.choose_algorithm(torch.empty(weight), geometry, (1, side, side), is_packed_once) == algorithm
    )


def test_the_back_end_agrees_with_aten(kernels):
    geometry = KINDS["direct"][1]
    silu = PLAIN._replace(bias=torch.randn(8), activation=ACTIVATIONS.index("silu"))
    operands = [Operand(channels_last(2, 8, 5, 6), silu, 2), Operand(channels_last(2, 4, 10, 12))]
    weight, outs = torch.randn(8, 12, 3, 3), [channels_last(2, 8, 10, 12) for _ in range(2)]
    for backend, out in zip((AtenConv, CpuConv), outs, strict=True):
        backend(kernels).convolve(operands, weight, geometry, [Result(out, silu)])
    assert kernels.calls.count("convolve") == 1
    assert_rounded(outs[1], outs[0], SLACK)


@pytest.mark.parametrize(
    ("dtype", "dilation", "groups"), [(torch.float16, 1, 1), (torch.float32, 2, 1), (torch.float32, 1, 2)]
)
def test_what_the_back_end_declines(dtype, dilation, groups):
    backend, plain = CpuConv(None), ConvProblem(KINDS["direct"][1], torch.float32, 8, (8,))
    geometry = plain.geometry._replace(dilation=(dilation, dilation), groups=groups)
    assert backend.supports(plain) and not backend.supports(plain._replace(geometry=geometry, dtype=dtype))


def test_other_groups_than_one_per_channel_are_an_error(kernels):
    with pytest.raises(ValueError, match="one group per channel"):
        kernels.choose_algorithm(
            torch.empty(8, 4, 3, 3), KINDS["direct"][1]._replace(groups=2), (1, 8, 8), False
        )


@pytest.mark.parametrize(
    ("kernel", "stride", "padding"),
    [
        ((3, 3), (1, 1), (1, 1)),
        ((3, 3), (2, 2), (1, 1)),
        ((5, 5), (1, 1), (2, 2)),
        ((5, 5), (2, 2), (2, 2)),
        ((7, 7), (1, 1), (3, 3)),
        ((1, 11), (1, 1), (0, 5)),
        ((2, 2), (3, 3), (0, 4)),
    ],
    ids=str,
)
def test_depthwise(kernels, kernel, stride, padding):
    """One operand with whole registers is read in place, and the others through the ring."""
    for size, parts in (
        ((1, 1), [(16, 1)]),
        ((9, 37), [(32, 1)]),
        ((21, 20), [(2, 1)]),
        ((6, 26), [(12, 2), (65, 1)]),
    ):
        channels = sum(width for width, _ in parts)
        geometry = Geometry(kernel, stride, padding, groups=channels)
        if min(geometry.output_size(*size)) < 1:
            continue
        operands = [
            (arrange(torch.randn(2, width, size[0] // scale, size[1] // scale), "channels_last_slice"), scale)
            for width, scale in parts
        ]
        weight, bias = torch.randn(channels, 1, *kernel), torch.randn(channels)
        shape = 2, channels, *geometry.output_size(*size)
        residual, norm = (
            channels_last(*shape),
            PLAIN._replace(bias=bias, activation=ACTIVATIONS.index("silu")),
        )
        outs = [arrange(torch.zeros(shape), "channels_last_slice") for _ in range(2)]
        for count, out in zip((1, 3), outs, strict=True):
            with threads(count):
                reads = [Operand(x, None, scale) for x, scale in operands]
                CpuConv(kernels).convolve(reads, weight, geometry, [Result(out, norm, residual)])
        expected = F.silu(F.conv2d(joined(operands), weight.double(), bias.double(), *geometry[1:]))
        assert_rounded(outs[0], expected + residual)
        assert_same_bits(*outs)
        assert outs[0]._base[:, [0, -2, -1]].isnan().all()
