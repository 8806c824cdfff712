"""A convolution back end's arguments for a layer, and checks of its results against float64."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F

from tests.support.tensors import assert_rounded
from yolo_kernels.kernels.arguments import Normalization, RunningStatistics
from yolo_kernels.kernels.convolver import (
    Geometry,
    InputGradRequest,
    Operand,
    OutputGrad,
    OutputGroup,
    Result,
)
from yolo_kernels.reference.batch_norm_act import ACTIVATIONS, activate


class Part(NamedTuple):
    """An operand or an output group. An operand whose `act` is None has no norm."""

    channels: int
    act: str | None = "silu"
    scale: int = 1
    gap: int = 0
    """Its maps are slices of ones with this many more channels on each side."""
    adds: bool = False
    """A residual for an output group, an addend for an operand."""
    needs_gradient: bool = True


class Layer:
    def __init__(self, operands, groups, kernel=1, stride=1, padding=None):
        kernel, stride = (size if isinstance(size, tuple) else (size, size) for size in (kernel, stride))
        self.geometry = Geometry(kernel, stride, padding or tuple((size - 1) // 2 for size in kernel))
        self.operands, self.groups = operands, groups


class Arguments:
    """Those of all three calls, for an input of `size`: images, height and width."""

    def __init__(self, layer, size, dtype, device):
        self.layer, self.dtype, self.device, self.geometry = layer, dtype, device, layer.geometry
        self.product_error = torch.finfo(dtype).eps / 2
        self.out_size = size[0], *layer.geometry.output_size(*size[1:])
        sizes = [(size[0], size[1] // part.scale, size[2] // part.scale) for part in layer.operands]
        self.operands = [
            Operand(self.map(part, own), part.act and self.norm(part), part.scale)
            for part, own in zip(layer.operands, sizes, strict=True)
        ]
        inputs, outputs = (sum(part.channels for part in parts) for parts in (layer.operands, layer.groups))
        weight = torch.randn(outputs, *self.geometry.kernel, inputs, device=device)
        self.weight = (weight / weight[0].numel() ** 0.5).to(dtype).permute(0, 3, 1, 2)
        self.requests = [
            InputGradRequest(self.map(part, own) if part.adds else None, part.act and self.vectors(part, 2))
            if part.needs_gradient
            else None
            for part, own in zip(layer.operands, sizes, strict=True)
        ]

    def map(self, part, size):
        whole = torch.full(
            (*size, part.channels + 2 * part.gap), torch.nan, dtype=self.dtype, device=self.device
        )
        return whole[..., part.gap : part.gap + part.channels].normal_().permute(0, 3, 1, 2)

    def vectors(self, part, count):
        return tuple(torch.rand(part.channels, device=self.device) + 0.5 for _ in range(count))

    def norm(self, part):
        weight, bias, mean, variance = self.vectors(part, 4)
        return Normalization(weight, bias - 1, mean - 1, variance, 1e-3, ACTIVATIONS.index(part.act), 0.1)

    @functools.cached_property
    def results(self):
        new = functools.partial(self.map, size=self.out_size)
        return [
            Result(new(part), self.norm(part), new(part) if part.adds else None) for part in self.layer.groups
        ]

    @functools.cached_property
    def statistics(self):
        counter = functools.partial(torch.zeros, (), dtype=torch.int64, device=self.device)
        return [
            OutputGroup(
                part.channels, self.norm(part), RunningStatistics(*self.vectors(part, 2), counter(), 0.03)
            )
            for part in self.layer.groups
        ]

    @functools.cached_property
    def incoming(self):
        new, count = functools.partial(self.map, size=self.out_size), torch.Size(self.out_size).numel()
        return [
            OutputGrad(
                new(part), new(part), self.norm(part), *(count / 4 * v for v in self.vectors(part, 2)), count
            )
            for part in self.layer.groups
        ]

    def inference(self):
        return self.operands, self.weight, self.geometry, self.results

    def training(self):
        return self.operands, self.weight, self.geometry, self.statistics

    def backward(self, joined=None, needs_weight=True):
        return self.operands, joined, self.weight, self.geometry, self.incoming, self.requests, needs_weight


def _column(vector, default):
    return default if vector is None else vector.double()[:, None, None]


def standardized(x, norm):
    return (x.double() - _column(norm.mean, 0)) * _inverse_deviation(norm)


def _inverse_deviation(norm):
    return 1 if norm.variance is None else (_column(norm.variance, 1) + norm.epsilon).rsqrt()


def _inner(x, norm):
    return standardized(x, norm) * _column(norm.weight, 1) + _column(norm.bias, 0)


def activated(x, norm):
    return (
        activate(_inner(x, norm), ACTIVATIONS[norm.activation], norm.negative_slope) if norm else x.double()
    )


def inner_gradient(x, norm, gradient):
    """At the activation's input."""
    z = _inner(x, norm).requires_grad_()
    return torch.autograd.grad(
        activate(z, ACTIVATIONS[norm.activation], norm.negative_slope), z, gradient.double()
    )[0]


def finished(operands):
    return [activated(x, norm).to(x.dtype).double() for x, norm, _ in operands]


def joined(operands, maps):
    return torch.cat(
        [F.interpolate(x, scale_factor=own.scale) for x, own in zip(maps, operands, strict=True)], 1
    )


def convolved(operands, weight, geometry):
    return F.conv2d(joined(operands, finished(operands)), weight.double(), None, *geometry[1:])


def gradients(operands, weight, geometry, groups):
    """Each operand's, without its addend, and then the weight's."""
    dy = []
    for x, grad_out, norm, grad_weight, grad_bias, count in groups:
        inner = inner_gradient(x, norm, grad_out)
        if count:
            inner = inner - (_column(grad_bias, 0) + standardized(x, norm) * _column(grad_weight, 0)) / count
        dy.append((inner * _column(norm.weight, 1) * _inverse_deviation(norm)).to(x.dtype).double())
    *maps, weight = leaves = [x.requires_grad_() for x in (*finished(operands), weight.double())]
    out = F.conv2d(joined(operands, maps), weight, None, *geometry[1:])
    return torch.autograd.grad(out, leaves, torch.cat(dy, 1))


def assert_close(actual, expected, product_error):
    """A factor that was rounded the other way moves a sum by less than half a unit at full scale.

    Tensor cores cut each step of a float32 sum off, so their error grows with its length.
    """
    assert_rounded(actual, expected, slack=max(5e-5 if actual.is_cuda else 1e-5, product_error))


def check_inference(kernels, given, strategy=None):
    operands, weight, geometry, results = given.inference()
    for result in results:
        result.out.fill_(torch.nan)
    kernels.convolve(*given.inference(), strategy)
    bare = convolved(operands, weight, geometry).split([result.out.shape[1] for result in results], 1)
    for y, (out, norm, residual) in zip(bare, results, strict=True):
        assert_close(out, activated(y, norm) + (0 if residual is None else residual), given.product_error)


def check_training(kernels, given, strategy=None):
    operands, weight, geometry, groups = given.training()
    before = [running and [tensor.clone() for tensor in running[:3]] for _, _, running in groups]
    out, written = kernels.convolve_with_stats(*given.training(), strategy)
    assert out.is_contiguous(memory_format=torch.channels_last)
    assert_close(out, convolved(operands, weight, geometry), given.product_error)
    if written is not None:
        assert_rounded(written, joined(operands, [activated(x, norm) for x, norm, _ in operands]))
    parts = out.double().split([group.channels for group in groups], 1)
    for y, (_, norm, running), old in zip(parts, groups, before, strict=True):
        if running:
            assert_rounded(norm.mean, y.mean((0, 2, 3)), slack=1e-5)
            assert_rounded(norm.variance, y.var((0, 2, 3), correction=0), slack=1e-5)
            assert_rounded(running.mean, old[0].double().lerp(y.mean((0, 2, 3)), 0.03))
            assert_rounded(running.variance, old[1].double().lerp(y.var((0, 2, 3)), 0.03))
            assert running.batches == old[2] + 1


def check_backward(kernels, given, strategy=None, joined=None, needs_weight=True):
    for request in given.requests:
        for vector in (request and request.sums) or ():
            vector.fill_(torch.nan)
    maps, grad_weight = kernels.convolve_backward(*given.backward(joined, needs_weight), strategy)
    *expected, expected_weight = gradients(given.operands, given.weight, given.geometry, given.incoming)
    if needs_weight:
        assert_close(grad_weight, expected_weight, given.product_error)
    else:
        assert grad_weight is None
    for actual, exact, request, (x, norm, _) in zip(
        maps, expected, given.requests, given.operands, strict=True
    ):
        if request is None:
            assert actual is None
            continue
        assert_close(actual, exact + (0 if request.addend is None else request.addend), given.product_error)
        if request.sums:
            inner = inner_gradient(x, norm, actual)
            assert_rounded(request.sums[0], (inner * standardized(x, norm)).sum((0, 2, 3)), slack=1e-5)
            assert_rounded(request.sums[1], inner.sum((0, 2, 3)), slack=1e-5)


def check_all(kernels, given):
    check_inference(kernels, given)
    check_training(kernels, given)
    check_backward(kernels, given)
