"""Compiles the ops' real Triton launches from meta tensors, for GPUs that are not here.

Run as `python -m tests.support.compilation CAPABILITY`, without TRITON_INTERPRET. It prints, as JSON, what
each launch compiled to.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tests.support.layers import Arguments, Layer, Part
from yolo_kernels import ops
from yolo_kernels.conv.autotune.backend import AutotunedConv
from yolo_kernels.kernels import devices, loading
from yolo_kernels.runtime import dispatch

SHARED_MEMORY = {75: 64 << 10, 80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}


class AbsentDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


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
        block(feature_map((batch, 64, 4 * side, 4 * side + 4)))
        pooled(ops.sppf_pool, feature_map((batch, 256, side, side + 1)))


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


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        tool, is_hopper = triton.knobs.nvidia.cuobjdump.path, "wgmma" in kernel.asm["ptx"]
        command = [tool, "-res-usage", *["-sass"] * is_hopper, cubin.name]
        usage = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    ptx = kernel.asm["ptx"]
    wide = r"\S*\.(?:v4\.b32|v2\.b64)"
    return {
        "name": kernel.name,
        "hash": kernel.hash,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": kernel.metadata.shared,
        "wide_loads": len(re.findall(rf"ld\.global{wide}|cp\.async\S+ .*, 0x10,", ptx)),
        "wide_stores": len(re.findall(rf"st\.global{wide}", ptx)),
        "narrow_accesses": len(re.findall(r"(?:ld|st)\.global\S*\.b16", ptx)),
        "products": ptx.count("mma."),
        "hgmma": usage.count("HGMMA"),
        "awaited_hgmma": len(re.findall("HGMMA.*gsb0", usage)),
        "atomics": len(re.findall(r"\b(?:atom|red)\.", ptx)),
    }


def main(capability):
    triton.runtime.driver.set_active(AbsentDriver(capability))
    devices.capability = lambda device: capability
    devices.shared_memory = lambda device: SHARED_MEMORY[capability]
    launched, run = {}, JITFunction.run

    def compile_only(function, *args, warmup, **kwargs):
        kernel = run(function, *args, warmup=True, **kwargs)
        launched[kernel.hash] = kernel

    JITFunction.run = compile_only
    report = {}
    with dispatch.use(loading.triton()):
        for name, scenario in (SCENARIOS | (HOPPER_SCENARIOS if capability == 90 else {})).items():
            launched.clear()
            scenario()
            report[name] = [describe(kernel) for kernel in launched.values()]
    print(json.dumps({"version": triton.__version__, "scenarios": report}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
