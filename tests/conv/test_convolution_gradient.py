"""The CPU's convolutions in training, against autograd in float64."""

import random
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from tests.support.backends import running_on, threads
from tests.support.tensors import arrange, assert_same_bits, exact
from yolo_kernels.conv.aten import AtenConv
from yolo_kernels.conv.cpu import CpuConv
from yolo_kernels.kernels import loading
from yolo_kernels.kernels.arguments import Normalization, RunningStatistics
from yolo_kernels.kernels.convolver import (
    ConvProblem,
    Geometry,
    InputGradRequest,
    Operand,
    OutputGrad,
    OutputGroup,
)
from yolo_kernels.ops.batch_norm_act import OP
from yolo_kernels.reference.batch_norm_act import ACTIVATIONS, batch_norm_act
from yolo_kernels.runtime.normalization import empty_sums, values_per_channel

GEOMETRIES = {
    "1x1": Geometry((1, 1), (1, 1), (0, 0)),
    "3x3": Geometry((3, 3), (1, 1), (1, 1)),
    "3x3-stride-2": Geometry((3, 3), (2, 2), (1, 1)),
    "stem": Geometry((6, 6), (2, 2), (2, 2)),
    "3x3-stem": Geometry((3, 3), (2, 2), (1, 1)),
    "7x7-stem": Geometry((7, 7), (2, 2), (3, 3)),
    "3x3-depthwise": Geometry((3, 3), (1, 1), (1, 1)),
    "5x5-stride-2-depthwise": Geometry((5, 5), (2, 2), (2, 2)),
}
EACH_GEOMETRY = pytest.mark.parametrize("kind", GEOMETRIES)
EPSILON, SLOPE = 1e-3, 0.1


@pytest.fixture(params=loading.INSTRUCTION_SETS)
def kernels(request):
    with running_on(request.param):
        yield OP.kernels(torch.empty(0))


def normalization(channels, act):
    weight, variance = torch.rand(2, channels) + 0.5
    return Normalization(weight, *torch.randn(2, channels), variance, EPSILON, ACTIVATIONS.index(act), SLOPE)


def leaves(norm):
    return [exact(tensor).requires_grad_() for tensor in norm[:2]]


def applied(x, norm, affine, training):
    statistics = (None, None) if training else map(exact, norm[2:4])
    return batch_norm_act(x, *statistics, *affine, training, 0, EPSILON, ACTIVATIONS[norm.activation], SLOPE)


class Layer(NamedTuple):
    geometry: Geometry
    operands: list[Operand]
    requests: list[InputGradRequest | None]
    weight: torch.Tensor
    norms: list[Normalization]
    grad_outs: list[torch.Tensor]
    training: bool = True
    needs_weight: bool = True

    def run(self, kernels, backend=CpuConv):
        backend, widths = backend(kernels), [x.shape[1] for x in self.grad_outs]
        running = RunningStatistics(None, None, None, 0) if self.training else None
        norms = [norm._replace(mean=norm.mean.clone(), variance=norm.variance.clone()) for norm in self.norms]
        with_stats = [OutputGroup(width, norm, running) for width, norm in zip(widths, norms, strict=True)]
        convolved, joined = backend.convolve_with_stats(self.operands, self.weight, self.geometry, with_stats)
        results, groups, requests = {"convolved": convolved}, [], []
        for i, (x, grad_out) in enumerate(zip(convolved.split(widths, 1), self.grad_outs, strict=True)):
            kernels.batch_norm_backward(x, grad_out, None, True, norms[i], True, *(sums := empty_sums(x)), 0)
            groups.append(OutputGrad(x, grad_out, norms[i], *sums, self.training * values_per_channel(x)))
            if self.training:
                results[f"statistics {i}"] = torch.stack(norms[i][2:4])
        for (x, norm, _), request in zip(self.operands, self.requests, strict=True):
            requests.append(request and request._replace(sums=norm and empty_sums(x)))
        gradients, results["weight"] = backend.convolve_backward(
            self.operands, joined, self.weight, self.geometry, groups, requests, self.needs_weight
        )
        for i, (gradient, request) in enumerate(zip(gradients, requests, strict=True)):
            results[f"operand {i}"] = gradient
            results[f"sums {i}"] = torch.stack(request.sums) if request and request.sums else None
        return {name: result for name, result in results.items() if result is not None}

    def in_bfloat16(self):
        def rounded(x):
            return x if x is None else arrange(x.bfloat16(), "channels_last_slice")

        return self._replace(
            operands=[operand._replace(x=rounded(operand.x)) for operand in self.operands],
            requests=[own and own._replace(addend=rounded(own.addend)) for own in self.requests],
            weight=self.weight.bfloat16(),
            grad_outs=[*map(rounded, self.grad_outs)],
        )

    def expected(self, stored=None):
        """With the convolution's `stored` output, rounding cannot put the two on either side of a kink."""
        affines = [norm and leaves(norm) for _, norm, _ in self.operands]
        inputs = [
            applied(exact(x), norm, affine, False) if norm else exact(x).requires_grad_()
            for (x, norm, _), affine in zip(self.operands, affines, strict=True)
        ]
        enlarged = [
            F.interpolate(x, None, scale) for x, (*_, scale) in zip(inputs, self.operands, strict=True)
        ]
        weight = exact(self.weight).requires_grad_()
        convolved = F.conv2d(torch.cat(enlarged, 1), weight, None, *self.geometry[1:])
        results, loss = {"convolved": convolved}, 0
        if stored is not None:
            convolved = convolved + (stored - convolved).detach()
        for i, x in enumerate(convolved.split([x.shape[1] for x in self.grad_outs], 1)):
            loss += (
                applied(x, self.norms[i], leaves(self.norms[i]), self.training) * self.grad_outs[i]
            ).sum()
            if self.training:
                results[f"statistics {i}"] = torch.stack(torch.var_mean(x, (0, 2, 3), correction=0)[::-1])
        for x, request in zip(inputs, self.requests, strict=True):
            x.retain_grad()
            if request and request.addend is not None:
                loss += (x * request.addend).sum()
        loss.backward()
        results["weight"] = weight.grad if self.needs_weight else None
        for i, (x, affine, request) in enumerate(zip(inputs, affines, self.requests, strict=True)):
            results[f"operand {i}"] = x.grad if request else None
            results[f"sums {i}"] = torch.stack([leaf.grad for leaf in affine]) if request and affine else None
        return {name: result.detach() for name, result in results.items() if result is not None}


EACH_PRECISION = pytest.mark.parametrize(
    "convert", [lambda case: case, Layer.in_bfloat16], ids=["float32", "bfloat16"]
)


def layer(kind, images, size, inputs, outputs, scales=None, act="silu", geometry=None):
    """Every map is a slice of a wider one, between NaNs."""

    def random_map(channels, height, width):
        return arrange(torch.randn(images, channels, height, width), "channels_last_slice")

    geometry, operands = geometry or GEOMETRIES[kind], []
    if "depthwise" in kind:
        geometry, outputs = geometry._replace(groups=sum(inputs)), [sum(inputs)]
    for channels, scale in zip(inputs, scales or [1] * len(inputs), strict=True):
        x = random_map(channels, size[0] // scale, size[1] // scale)
        operands.append(Operand(x, normalization(channels, act), scale))
    requests = [
        None if "stem" in kind else InputGradRequest(random_map(*x.shape[1:])) for x, _, _ in operands
    ]
    weight = torch.randn(sum(outputs), sum(inputs) // geometry.groups, *geometry.kernel)
    norms = [normalization(channels, act) for channels in outputs]
    grad_outs = [random_map(channels, *geometry.output_size(*size)) for channels in outputs]
    return Layer(geometry, operands, requests, weight / weight[0].numel() ** 0.5, norms, grad_outs)


def random_layer(kind, seed):
    pick = random.Random(seed)

    def widths(most):
        return [
            min(most, pick.choice([16, 32, 80, *pick.sample(range(1, 40), 3)]))
            for _ in range(pick.randint(1, 2))
        ]

    stem_width = 4 if kind == "stem" else 2
    inputs = (
        [pick.randint(1, stem_width) for _ in range(pick.randint(1, 2))] if "stem" in kind else widths(80)
    )
    geometry = None
    if "depthwise" in kind:
        inputs[0] += 1
        if seed % 2:
            kernel, stride = ((pick.randint(1, most), pick.randint(1, most)) for most in (7, 3))
            geometry = Geometry(kernel, stride, tuple(side // 2 + pick.randint(0, 2) for side in kernel))
    scale = pick.choice([1, 1, 2, 3]) if kind == "1x1" else 1
    size = [scale * pick.randint(1 + (kind == "stem"), pick.choice([3, 24 // scale])) for _ in range(2)]
    scales, act = [pick.choice([1, scale]) for _ in inputs], pick.choice([*ACTIVATIONS, "silu", "silu"])
    case = layer(kind, pick.randint(1, 3), size, inputs, widths(48), scales, act, geometry)
    requests = [request and pick.choice([request, InputGradRequest(), None]) for request in case.requests]
    return case._replace(
        operands=[operand._replace(norm=pick.choice([operand.norm, None])) for operand in case.operands],
        requests=requests,
        weight=arrange(case.weight, pick.choice(["planar", "channels_last", "transposed"])),
        training=pick.random() < 0.7 and values_per_channel(case.grad_outs[0]) > 8,
        needs_weight=pick.random() < 0.7 or not any(requests),
    )


def errors(results, expected):
    assert results.keys() == expected.keys()
    return {
        name: ((results[name] - value).norm() / value.norm().clamp(1e-3)).item()
        for name, value in expected.items()
    }


def check(case, kernels):
    kernels.calls.clear()
    results, is_half = case.run(kernels), case.weight.dtype == torch.bfloat16
    found = errors(results, case.expected(results["convolved"] if is_half else None))
    assert "convolution_gradients" in kernels.calls
    assert all(error < (2**-7 if is_half else 1e-5) for error in found.values()), found
    return results


@EACH_GEOMETRY
def test_random_layers(kernels, kind):
    for seed in range(25):
        check(random_layer(kind, seed), kernels)


@EACH_GEOMETRY
def test_random_layers_in_bfloat16(kernels, kind):
    for seed in range(25, 45):
        check(random_layer(kind, seed).in_bfloat16(), kernels)


@pytest.mark.parametrize("kind", ["3x3", "3x3-stride-2", "3x3-depthwise"])
def test_an_upsampled_operand_under_a_larger_kernel(kernels, kind):
    check(layer(kind, 2, (12, 18), [20, 7], [9], [2, 1]), kernels)


LARGE = {
    "parts and statistics": ("1x1", 3, (52, 44), [9, 12], [5, 6], [2, 1]),
    "slices": ("1x1", 1, (13, 20), [470], [390]),
    "chunks of a 1x1": ("1x1", 1, (6, 7), [70], [200]),
    "chunks and pieces": ("3x3", 1, (3, 5), [120], [260]),
    "parts that start inside an image": ("3x3", 3, (90, 66), [18], [9]),
    "parts at stride 2": ("3x3-stride-2", 1, (263, 130), [5, 3], [7]),
    "chunks at stride 2": ("3x3-stride-2", 1, (9, 13), [70], [51]),
    "parts of a stem": ("stem", 2, (140, 134), [3], [10]),
    "parts, strips and panels of a 3x3 stem": ("3x3-stem", 2, (24, 230), [3], [70, 3]),
    "depthwise parts and statistics": ("3x3-depthwise", 3, (31, 27), [20], None),
    "depthwise slices": ("5x5-stride-2-depthwise", 1, (45, 19), [70, 9], None),
}


@pytest.mark.parametrize("name", LARGE)
@EACH_PRECISION
def test_work_that_is_split_gives_the_same_bits_on_any_number_of_threads(kernels, name, convert):
    case, results = convert(layer(*LARGE[name])), []
    for count in (1, 2, 7):
        with threads(count):
            results.append(check(case, kernels) if count == 1 else case.run(kernels))
    assert_same_bits(results[1:], results[:1] * 2)


@pytest.mark.parametrize("size", [(8, 10), (9, 37)])
def test_an_image_with_its_colours_interleaved(kernels, size):
    image = torch.rand(2, 3, *size).contiguous(memory_format=torch.channels_last)
    check(layer("stem", 2, size, [3], [8])._replace(operands=[Operand(image)]), kernels)


@pytest.mark.parametrize("size", [20, 60])
def test_statistics_of_a_large_mean_and_of_one_group_alone(kernels, size):
    x = arrange(torch.randn(2, 4, size, size) + 1000, "channels_last")
    x[0, :, 0, 0] = 900
    frozen, norm = normalization(3, "silu"), normalization(18, "silu")
    before, counter = torch.stack(frozen[2:4]), torch.tensor(4)
    running = RunningStatistics(torch.zeros(18), torch.ones(18), counter, 0.25)
    groups = [OutputGroup(3, frozen, None), OutputGroup(18, norm, running)]
    out, _ = CpuConv(kernels).convolve_with_stats(
        [Operand(x)], torch.rand(21, 4, 1, 1), GEOMETRIES["1x1"], groups
    )
    values = exact(out[:, 3:]).transpose(0, 1).flatten(1)
    expected = values.mean(1), values.var(1, correction=0), values.mean(1) / 4, 0.75 + values.var(1) / 4
    torch.testing.assert_close((*norm[2:4], *running[:2]), expected, check_dtype=False, rtol=1e-5, atol=0)
    assert counter == 5 and torch.equal(torch.stack(frozen[2:4]), before)
    assert "convolve_with_stats" in kernels.calls


@EACH_GEOMETRY
def test_as_accurate_as_the_library_within_a_small_factor(kind):
    case, kernels = layer(kind, 2, (48, 48), [3 if "stem" in kind else 64], [64]), loading.cpu().kernels
    expected = case.expected()
    ours, library = (errors(case.run(kernels, backend), expected) for backend in (CpuConv, AtenConv))
    assert all(ours[name] < 6 * max(error, 2e-7) for name, error in library.items()), (ours, library)


@EACH_GEOMETRY
def test_bfloat16_is_as_accurate_as_the_library(kind):
    case = layer(kind, 2, (24, 24), [3 if "stem" in kind else 48], [48]).in_bfloat16()
    expected, kernels = case.expected(), loading.cpu().kernels
    ours, library = (errors(case.run(kernels, backend), expected) for backend in (CpuConv, AtenConv))
    # The statistics are a few numbers whose errors are mostly chance.
    assert all(ours[name] < 1.05 * library[name] for name in ours if "statistics" not in name), (
        ours,
        library,
    )


@EACH_GEOMETRY
@EACH_PRECISION
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("source", ["operand", "weight", "gradient"])
def test_values_that_are_not_finite_reach_the_gradients(kernels, kind, source, value, convert):
    case = convert(layer(kind, 2, (10, 10), [3], [5]))._replace(training=False)
    tensor = {"operand": case.operands[0].x, "weight": case.weight, "gradient": case.grad_outs[0]}[source]
    # The oracle multiplies by the padding's zeros, which the depthwise kernels skip, as oneDNN does.
    place = tensor.shape[2] // 2 if "depthwise" in kind else -1
    tensor[1, -1, place, place] = value
    results, expected = case.run(kernels), case.expected()
    assert not expected["weight"].isfinite().all()
    for name, exact_result in expected.items():
        assert not (results[name].isfinite() & ~exact_result.isfinite()).any(), name


@pytest.mark.parametrize("change", [{"padding": (0, 1)}, {"stride": (1, 2)}, {"dilation": (2, 2)}])
def test_other_geometries_are_left_to_aten(kernels, change):
    case = layer("3x3", 2, (9, 11), [5, 4], [6], geometry=GEOMETRIES["3x3"]._replace(**change))
    problem = ConvProblem(case.geometry, torch.float32, 9, (6,), is_backward=True, needs_dgrad=True)
    assert not CpuConv(kernels).supports(problem)
    assert max(errors(case.run(kernels, AtenConv), case.expected()).values()) < 1e-5
