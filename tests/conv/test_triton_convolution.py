"""The Triton convolutions against float64, with each of its strategies."""

from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.support.backends import GPU, interpreted, skip_unless_triton_is_checked
from tests.support.layers import (
    Arguments,
    Layer,
    Part,
    check_all,
    check_backward,
    check_inference,
    check_training,
)
from tests.support.tensors import DTYPES, assert_same_bits
from yolo_kernels.kernels import devices, loading
from yolo_kernels.kernels.convolver import Geometry

skip_unless_triton_is_checked()

IMAGE = Part(3, None, needs_gradient=False)
LAYERS = {
    "stem": Layer([IMAGE], [Part(16)], 6, 2),
    "1x1": Layer([Part(24, adds=True)], [Part(48, adds=True)]),
    "two groups": Layer([Part(64)], [Part(32, gap=8), Part(32, "hardswish", adds=True)]),
    "two operands": Layer([Part(24, None, adds=True), Part(24, gap=24)], [Part(80)]),
    "four operands": Layer(
        [Part(16, "relu"), Part(8, needs_gradient=False), Part(5, "leaky_relu", gap=1), Part(40, None)],
        [Part(7, "none", gap=2)],
    ),
    "upsampled": Layer([Part(32, scale=2, adds=True), Part(48)], [Part(16), Part(16)]),
    "wide": Layer([Part(136)], [Part(255)]),
    "3x3": Layer([Part(24)], [Part(24, adds=True)], 3),
    "3x3 stride 2": Layer([Part(16, adds=True)], [Part(48)], 3, 2),
    "wide 3x3": Layer([Part(80, adds=True)], [Part(16)], 3, 2),
    "3x3 of two": Layer([Part(8), Part(8, None)], [Part(16)], 3),
    "1x3 stride 1x2": Layer([Part(16)], [Part(16)], (1, 3), (1, 2)),
    "1x1 stride 2": Layer([Part(16, None, adds=True)], [Part(16)], 1, 2),
}
# In the interpreter each layer takes one dtype, in turn. The wide ones need the tiles of half precision.
CASES = [
    pytest.param(device, name, dtype, marks=GPU.marks if device == "cuda" else ())
    for index, name in enumerate(LAYERS)
    for device, dtype in [
        ("cpu", torch.float16 if "wide" in name else DTYPES[(index + 1) % 3]),
        *(("cuda", dtype) for dtype in DTYPES),
    ]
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
        return loading.triton().kernels
    monkeypatch.setattr(devices, "multiprocessors", lambda device: 1)
    return interpreted()


def arguments(name, dtype, device, size=None):
    small = {"stem": (2, 14, 32), "1x1": (3, 14, 14), "wide": (2, 6, 6)}.get(name, (2, 10, 14))
    # Among millions of values, float32 and float64 would put one on different sides of a kink.
    large = (2, 30, 32) if name in ("two groups", "four operands") else (5, 158, 192)
    return Arguments(LAYERS[name], size or (large if device == "cuda" else small), dtype, device)


def tried(strategies, device, dtype):
    """On a GPU each takes seconds to compile, so only float16 gets them all."""
    return strategies if device == "cpu" or dtype == torch.float16 else strategies[:1]


@pytest.mark.parametrize(("device", "name", "dtype"), CASES, ids=str)
def test_forward(kernels, device, name, dtype):
    given = arguments(name, dtype, device)
    assert kernels.supports(*given.training()[:3])
    for index, strategy in enumerate(tried(kernels.forward_strategies(*given.training()[:3]), device, dtype)):
        if device == "cuda" or index == 0:
            check_inference(kernels, given, strategy)
        check_training(kernels, given, strategy)


@pytest.mark.parametrize(("device", "name", "dtype"), CASES, ids=str)
def test_backward(kernels, device, name, dtype):
    given = arguments(name, dtype, device)
    strategies = kernels.backward_strategies(*given.backward()[:4], given.requests, True)
    for strategy in tried(strategies, device, dtype):
        check_backward(kernels, given, strategy)


@pytest.mark.parametrize("name", ["3x3 stride 2", "1x1 stride 2"])
def test_backward_where_the_stride_does_not_divide_the_sides(kernels, device, name):
    given = arguments(name, torch.float16, device, (2, 7, 9))
    for strategy in kernels.backward_strategies(*given.backward()[:4], given.requests, True):
        check_backward(kernels, given, strategy)


@pytest.mark.parametrize(
    ("name", "size"),
    [("3x3 stride 2", (2, 7, 5)), ("3x3", (3, 1, 1)), ("stem", (1, 9, 11)), ("upsampled", (2, 2, 2))],
    ids=str,
)
def test_odd_and_tiny_maps(kernels, device, name, size):
    check_all(kernels, arguments(name, torch.float16, device, size))


def test_the_gradient_of_an_image(kernels, device):
    check_backward(
        kernels, Arguments(Layer([Part(3, None)], [Part(16)], 6, 2), (1, 8, 6), torch.float16, device)
    )


def test_more_tiles_than_a_grid_has_rows(kernels, device, monkeypatch):
    monkeypatch.setattr("yolo_kernels.kernels.triton.conv.plans._GRID_HEIGHT", 2)
    check_inference(kernels, arguments("3x3", torch.float16, device, (1, 17, 19)))


def test_a_planar_weight(kernels, device):
    given = arguments("3x3", torch.float16, device, (1, 5, 6))
    given.weight = given.weight.contiguous()
    check_all(kernels, given)


def test_constant_statistics_beside_measured_ones(kernels, device):
    """The first share is in evaluation, and the operand is folded: it has a bias and nothing else."""
    given = arguments("two groups", torch.float16, device, (2, 5, 6))
    norm = given.operands[0].norm
    given.operands = [given.operands[0]._replace(norm=norm._replace(weight=None, mean=None, variance=None))]
    given.statistics[0] = given.statistics[0]._replace(running=None)
    given.incoming[0] = given.incoming[0]._replace(grad_weight=None, grad_bias=None, count=0)
    before = given.statistics[0].norm.mean.clone()
    check_all(kernels, given)
    assert_same_bits(given.statistics[0].norm.mean, before)


@pytest.mark.parametrize("folded", [(0, 1), (1,)], ids=["both groups", "one group"])
def test_folded_norms_only_add_their_bias(kernels, device, folded):
    given = arguments("two groups", torch.float16, device, (2, 5, 6))
    for index in folded:
        norm = given.results[index].norm._replace(weight=None, mean=None, variance=None)
        given.results[index] = given.results[index]._replace(norm=norm)
    check_inference(kernels, given)


def test_mish_relu6_and_gelu_in_the_prologue_and_the_epilogue(kernels, device):
    layer = Layer([Part(8, "mish"), Part(8, "gelu")], [Part(8, "relu6"), Part(8, "gelu_tanh")])
    check_all(kernels, Arguments(layer, (2, 5, 6), torch.float16, device))


def test_the_fingerprint_covers_every_source_file():
    kernels, read = loading.triton().kernels, Path.read_bytes
    sources = list(Path(kernels.__file__).parent.rglob("*.py"))
    assert {"activation.py", "pool.py", "kernels.py", "forward.py"} <= {path.name for path in sources}
    prints = {kernels.fingerprint()}
    for edited in sources:
        with mock.patch.object(
            Path, "read_bytes", lambda path, edited=edited: read(path) + b"#" * (path == edited)
        ):
            prints.add(kernels.fingerprint.__wrapped__())
    assert len(prints) == 1 + len(sources)


def test_frozen_weights(kernels, device):
    check_backward(kernels, arguments("two operands", torch.float16, device, (2, 5, 6)), needs_weight=False)


def test_backward_reads_what_forward_wrote_out(kernels, device):
    given = arguments("3x3", torch.float16, device, (2, 5, 6))
    _, joined = kernels.convolve_with_stats(*given.training())
    check_backward(kernels, given, joined=joined)
    _, grad_weight = kernels.convolve_backward(*given.backward(torch.zeros_like(joined)))
    assert not grad_weight.any()


@pytest.mark.parametrize(("name", "width"), [("1x1", 12), ("3x3", 12), ("two operands", 2)])
def test_offsets_past_int32(kernels, device, name, width):
    def spread(x):
        step = 2**31 // (width - 1) // 8 * 8 + 8
        return x.new_empty_strided(x.shape, (width * step, 1, width * step, step)).copy_(x)

    given = arguments(name, torch.float16, device, (1, 1, width))
    given.operands[-1] = given.operands[-1]._replace(x=spread(given.operands[-1].x))
    given.results = [given.results[0]._replace(out=spread(given.results[0].out))]
    check_all(kernels, given)


def test_statistics_do_not_cancel(kernels, device):
    given = Arguments(Layer([Part(64, None)], [Part(64)]), (3, 14, 14), torch.float32, device)
    given.operands[0].x.add_(1000)
    given.weight.abs_()
    out, _ = kernels.convolve_with_stats(*given.training())
    variance, mean = torch.var_mean(out.double(), (0, 2, 3), correction=0)
    assert (mean > 5000 * variance.sqrt()).any()
    torch.testing.assert_close(given.statistics[0].norm.variance.double(), variance, rtol=1e-3, atol=0)


def test_tf32_is_rounded_and_not_cut_off(kernels, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    given = Arguments(Layer([Part(16, None)], [Part(16)]), (1, 4, 4), torch.float32, device)
    given.weight.copy_(torch.eye(16)[..., None, None])
    x = given.operands[0].x.fill_(1 + 0.75 * 2**-10)
    x[0, 0, 0, 0] = torch.tensor(2**31 - 1, dtype=torch.int32).view(torch.float32)  # a GPU's NaN
    out, _ = kernels.convolve_with_stats(*given.training())
    assert out[0, :, 0, 0].isnan().all()
    assert (out[0, :, 1:] == 1 + 2**-10).all()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("name", ["1x1", "3x3 stride 2"])
def test_every_run_gives_the_same_bits(kernels, device, name):
    given = arguments(name, torch.float16, device)

    def results():
        out, _ = kernels.convolve_with_stats(*given.training())
        vectors = given.statistics[0].norm.variance, *given.requests[0].sums
        return out, kernels.convolve_backward(*given.backward()), [vector.clone() for vector in vectors]

    assert_same_bits(results(), results())


@pytest.mark.parametrize(
    "case", ["groups", "dilation", "upsampled 3x3", "empty", "too many pixels", "no tensor cores"]
)
def test_what_is_left_to_the_library(case, monkeypatch):
    kernels = loading.triton().kernels
    operands, weight, geometry, _ = arguments("3x3", torch.float16, "meta").training()
    assert kernels.supports(operands, weight, geometry)
    if case == "no tensor cores":
        monkeypatch.setattr(devices, "capability", lambda device: 75)
    elif case in ("groups", "dilation"):
        geometry = Geometry(*geometry[:3], **{case: 2 if case == "groups" else (2, 2)})
    elif case == "upsampled 3x3":
        operands = [operands[0]._replace(scale=2)]
    else:
        operands = arguments(
            "3x3", torch.float16, "meta", (0 if case == "empty" else 1024, 1024, 1024)
        ).operands
    assert not kernels.supports(operands, weight, geometry)
