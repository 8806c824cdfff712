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

from yolo_kernels import ops
from yolo_kernels.kernels import loading
from yolo_kernels.ops import dispatch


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
}


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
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
        "atomics": len(re.findall(r"\b(?:atom|red)\.", ptx)),
    }


def main(capability):
    triton.runtime.driver.set_active(AbsentDriver(capability))
    launched, run = {}, JITFunction.run

    def compile_only(function, *args, warmup, **kwargs):
        kernel = run(function, *args, warmup=True, **kwargs)
        launched[kernel.hash] = kernel

    JITFunction.run = compile_only
    report = {}
    with dispatch.use(loading.triton()):
        for name, scenario in SCENARIOS.items():
            launched.clear()
            scenario()
            report[name] = [describe(kernel) for kernel in launched.values()]
    print(json.dumps({"version": triton.__version__, "scenarios": report}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
