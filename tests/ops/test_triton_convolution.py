"""The Triton convolver against float64, with each of its strategies."""

import pytest
import torch

from tests.support import layers
from tests.support.backends import GPU, interpreted
from tests.support.layers import Arguments, Layer, Part
from tests.support.tensors import DTYPES, assert_rounded
from yolo_kernels.kernels import devices, loading

pytest.importorskip("triton")

IMAGE = Part(3, None, needs_gradient=False)
LAYERS = {
    "stem": Layer([IMAGE], [Part(16)], 6, 2),
    "1x1": Layer([Part(24, adds=True)], [Part(48, adds=True)]),
    "two shares": Layer([Part(64)], [Part(32, gap=8), Part(32, "hardswish", adds=True)]),
    "two operands": Layer([Part(24, None, adds=True), Part(24, gap=24)], [Part(80)]),
    "four operands": Layer(
        [Part(16, "relu"), Part(8, needs_gradient=False), Part(5, "leaky_relu", gap=1), Part(40, None)],
        [Part(7, "none", gap=2)],
    ),
    "upsampled": Layer([Part(32, scale=2, adds=True), Part(48)], [Part(16), Part(16)]),
    "wide": Layer([Part(160)], [Part(255)]),
    "3x3": Layer([Part(24)], [Part(24, adds=True)], 3),
    "3x3 stride 2": Layer([Part(16, adds=True)], [Part(80)], 3, 2),
    "3x3 of two": Layer([Part(8), Part(8, None)], [Part(16)], 3),
    "1x3 stride 1x2": Layer([Part(16)], [Part(16)], (1, 3), (1, 2)),
    "1x1 stride 2": Layer([Part(16, None, adds=True)], [Part(16)], 1, 2),
}
# In the interpreter each layer takes one dtype, in turn.
CASES = [
    pytest.param(device, name, dtype, marks=GPU.marks if device == "cuda" else ())
    for index, name in enumerate(LAYERS)
    for device, dtype in [("cpu", DTYPES[(index + 1) % 3]), *(("cuda", dtype) for dtype in DTYPES)]
]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=GPU.marks)])
def device(request):
    return request.param


@pytest.fixture
def kernels(device, monkeypatch):
    """One multiprocessor makes the interpreter's programs loop over tiles, as a GPU's do on large maps."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if device == "cuda":
        if devices.capability(torch.device(device)) < 80:
            pytest.skip("this GPU's convolutions are cuDNN's")
        yield loading.triton().kernels
        return
    monkeypatch.setattr(devices, "multiprocessors", lambda device: 1)
    yield interpreted()


def arguments(name, dtype, device, size=None):
    size = size or ((5, 126, 94) if device == "cuda" else (2, 10, 14) if name != "stem" else (2, 18, 20))
    return Arguments(LAYERS[name], size, dtype, device)


def assert_close(actual, expected, dtype):
    """A factor that was rounded the other way moves a sum by less than half a unit at full scale."""
    assert_rounded(actual, expected, slack=max(1e-5, torch.finfo(dtype).eps / 2))


def check_inference(kernels, given, strategy=None):
    operands, weight, geometry, results = given.inference()
    for result in results:
        result.out.fill_(torch.nan)
    kernels.convolve(*given.inference(), strategy)
    bare = layers.convolved(operands, weight, geometry).split([result.out.shape[1] for result in results], 1)
    for y, (out, norm, residual) in zip(bare, results, strict=True):
        assert_close(out, layers.activated(y, norm) + (0 if residual is None else residual), given.dtype)


def check_training(kernels, given, strategy=None):
    operands, weight, geometry, shares = given.training()
    before = [running and [tensor.clone() for tensor in running[:3]] for _, _, running in shares]
    out, joined = kernels.convolve_and_measure(*given.training(), strategy)
    assert out.is_contiguous(memory_format=torch.channels_last)
    assert_close(out, layers.convolved(operands, weight, geometry), given.dtype)
    if joined is not None:
        assert_rounded(
            joined, layers.joined(operands, [layers.activated(x, norm) for x, norm, _ in operands])
        )
    parts = out.double().split([share.channels for share in shares], 1)
    for y, (_, norm, running), old in zip(parts, shares, before, strict=True):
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
    *expected, expected_weight = layers.gradients(
        given.operands, given.weight, given.geometry, given.incoming
    )
    if needs_weight:
        assert_close(grad_weight, expected_weight, given.dtype)
    else:
        assert grad_weight is None
    for actual, exact, request, (x, norm, _) in zip(
        maps, expected, given.requests, given.operands, strict=True
    ):
        if request is None:
            assert actual is None
            continue
        assert_close(actual, exact + (0 if request.addend is None else request.addend), given.dtype)
        if request.sums:
            inner = layers.inner_gradient(x, norm, actual)
            assert_rounded(request.sums[0], (inner * layers.standardized(x, norm)).sum((0, 2, 3)), slack=1e-5)
            assert_rounded(request.sums[1], inner.sum((0, 2, 3)), slack=1e-5)


@pytest.mark.parametrize(("device", "name", "dtype"), CASES, ids=str)
def test_forward(kernels, device, name, dtype):
    given = arguments(name, dtype, device)
    assert kernels.supports(*given.training()[:3])
    check_inference(kernels, given)
    for strategy in kernels.forward_strategies(*given.training()[:3]):
        check_training(kernels, given, strategy)


@pytest.mark.parametrize(("device", "name", "dtype"), CASES, ids=str)
def test_backward(kernels, device, name, dtype):
    given = arguments(name, dtype, device)
    for strategy in kernels.backward_strategies(*given.backward()[:4], given.requests, True):
        check_backward(kernels, given, strategy)


@pytest.mark.parametrize("name", ["3x3 stride 2", "1x1 stride 2"])
def test_backward_where_the_stride_does_not_divide_the_sides(kernels, device, name):
    given = arguments(name, torch.float16, device, (2, 7, 9))
    for strategy in kernels.backward_strategies(*given.backward()[:4], given.requests, True):
        check_backward(kernels, given, strategy)
