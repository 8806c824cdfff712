"""Real launches compile well for every supported card, under the oldest and the installed Triton.

They are made with meta tensors and are not executed, so they have the sizes of real training.
"""

import re

import pytest
import torch

from tests.ptx import process
from tests.support.backends import skip_unless_triton_is_checked
from tests.support.layers import Arguments, Layer, Part
from yolo_kernels import ops
from yolo_kernels.conv.autotune.backend import AutotunedConv
from yolo_kernels.kernels import loading
from yolo_kernels.kernels.arguments import Normalization
from yolo_kernels.reference.batch_norm_act import ACTIVATIONS
from yolo_kernels.runtime import dispatch

skip_unless_triton_is_checked()
card, sass = pytest.importorskip("tests.ptx.card"), pytest.importorskip("tests.ptx.sass")

PRODUCTS = {"convolve_kernel", "input_gradient_kernel", "weight_gradient_kernel"}
WRITERS = {*PRODUCTS, "join_kernel", "apply_kernel", "gradient_kernel", "forward_kernel", "backward_kernel"}


def feature_map(shape, dtype=torch.float16, layout=torch.channels_last):
    return torch.empty(shape, dtype=dtype, device="meta", memory_format=layout).requires_grad_()


def block(x, training=True, residual=False, act="silu"):
    """Its gradient is a slice of a concatenation's, as in C3."""
    state = [torch.empty(x.shape[1], device="meta", requires_grad=index >= 2) for index in range(4)]
    counter = torch.empty((), dtype=torch.int64, device="meta")
    out = ops.batch_norm_act(
        x, *state, training, act=act, residual=x if residual else None, num_batches_tracked=counter
    )
    images, channels, height, width = x.shape
    layout = torch.contiguous_format if x.is_contiguous() else torch.channels_last
    out.backward(feature_map((images, 2 * channels, height, width), x.dtype, layout)[:, :channels])


def pooled(op, x):
    out = op(x)
    out.backward(torch.empty_like(out))


def trained(layer, size=(16, 160, 160), dtype=torch.float16):
    given, convolver = Arguments(layer, size, dtype, "meta"), AutotunedConv(loading.triton().kernels)
    _, joined = convolver.convolve_with_stats(*given.training())
    convolver.convolve_backward(*given.backward(joined))


def inferred(layer, dtype=torch.float16):
    AutotunedConv(loading.triton().kernels).convolve(
        *Arguments(layer, (32, 40, 40), dtype, "meta").inference()
    )


def in_full_float32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        trained(NARROW, dtype=torch.float32)


NARROW = Layer([Part(24, None, adds=True), Part(24, gap=24)], [Part(24), Part(24)])
STRIDED = Layer([Part(32)], [Part(64)], 3, 2)


def changing_convolutions():
    for batch, side in [(1, 1), (7, 33), (16, 64), (700, 1000)]:
        trained(STRIDED, (batch, side, side + 1))


def changing_shapes():
    for batch, side in [(1, 10), (7, 11), (16, 20), (33, 29), (64, 30)]:
        block(feature_map((batch, 64 * batch, 4 * side, 4 * side + 4)))
        pooled(ops.sppf_pool, feature_map((batch, 32 * side, side, side + 1)))


def changing_norms():
    """With and without a residual, and before and after `model.fuse()`."""
    x, vector = feature_map((16, 64, 40, 40)).detach(), torch.empty(64, device="meta")
    for epsilon, other, residual in (1e-3, vector, None), (1e-5, vector, x), (0, None, None):
        norm = Normalization(other, vector, other, other, epsilon, ACTIVATIONS.index("silu"), 0.0)
        loading.triton().kernels.batch_norm_forward(x, residual, x, True, norm, None)


SCENARIOS = {
    "block": lambda: block(feature_map((16, 64, 160, 160))),
    "24 channels": lambda: block(feature_map((16, 24, 160, 160), torch.bfloat16), residual=True),
    "planar": lambda: block(
        feature_map((16, 80, 20, 20), torch.float32, torch.contiguous_format), act="hardswish"
    ),
    "evaluation": lambda: block(feature_map((1, 512, 20, 20)), training=False, act="leaky_relu"),
    "past int32": lambda: block(feature_map((1400, 16, 1280, 1280)), act="relu"),
    "sppf": lambda: pooled(ops.sppf_pool, feature_map((16, 256, 20, 20))),
    "spp": lambda: pooled(
        ops.spp_pool, feature_map((16, 128, 20, 20), torch.bfloat16, torch.contiguous_format)
    ),
    "changing shapes": changing_shapes,
    "changing norms": changing_norms,
    "narrow 1x1": lambda: trained(NARROW, dtype=torch.bfloat16),
    "changing convolutions": changing_convolutions,
}
# Each takes seconds to compile, so these are for the H100 alone.
HOPPER_SCENARIOS = {
    "stem": lambda: trained(Layer([Part(3, None, needs_gradient=False)], [Part(32)], 6, 2), (16, 640, 640)),
    "widest single backward": lambda: trained(Layer([Part(128, adds=True)], [Part(128)])),
    "wide 3x3": lambda: trained(Layer([Part(256)], [Part(256)], 3)),
    "upsampled": lambda: trained(Layer([Part(128, scale=2), Part(128)], [Part(64), Part(64)])),
    "residual": lambda: inferred(Layer([Part(128, None)], [Part(128, adds=True)], 3)),
    "tf32": lambda: inferred(Layer([Part(80, None)], [Part(160)], 3, 2), torch.float32),
    "float32": in_full_float32,
}


def check_kernel(kernel, is_stem):
    ptx, wide = kernel.ptx, r"\S*\.(?:v4\.b32|v2\.b64)"
    assert sass.spilled_bytes(kernel.cubin) == 0, f"{kernel} spills"
    assert not re.search(r"\b(?:atom|red)\.", ptx), f"{kernel} has atomics"
    # The stem's pixels are 6 bytes apart, so it reads them in pairs of channels.
    assert is_stem or re.search(rf"ld\.global{wide}|cp\.async\S+ .*, 0x10,", ptx), (
        f"{kernel} has narrow loads"
    )
    assert kernel.name not in WRITERS or re.search(rf"st\.global{wide}", ptx), f"{kernel} has narrow stores"
    if kernel.name in PRODUCTS:
        assert "mma." in ptx, f"{kernel} uses no tensor cores"
        assert not re.search(r"(?:ld|st)\.global\S*\.b16", ptx), f"{kernel} moves single halves"
        if card.driver().capability == 90:
            products = [own for own in kernel.machine_code if own.opcode.startswith("HGMMA")]
            assert any("gsb0" not in own.operands for own in products), f"{kernel} awaits every wgmma"


def compiled_for(scenario):
    """The names of the distinct kernels."""
    with dispatch.use(loading.triton()), card.launching() as launched:
        (SCENARIOS | HOPPER_SCENARIOS)[scenario]()
    kernels = {kernel.cubin: kernel for kernel in launched}.values()
    for kernel in kernels:
        check_kernel(kernel, scenario == "stem")
    return [kernel.name for kernel in kernels]


# The training step compiles a hundred kernels for sm_86 under the installed Triton, and sm_89 has its tiles.
@pytest.mark.parametrize(
    ("capability", "release"),
    [(capability, "installed") for capability in (75, 80, 90, 120)]
    + [(capability, "oldest") for capability in (75, 80, 86, 90, 120)],
)
def test_launches_compile(capability, release):
    for scenario in SCENARIOS | (HOPPER_SCENARIOS if capability == 90 else {}):
        names = process.run(capability, compiled_for, scenario, oldest=release == "oldest", executes=False)
        assert names, scenario
        if scenario.startswith("changing"):
            assert len(names) == len(set(names)), "a new size or setting caused a compilation"
        if scenario == "changing convolutions":
            assert PRODUCTS & set(names) == (PRODUCTS if capability >= 80 else set())
