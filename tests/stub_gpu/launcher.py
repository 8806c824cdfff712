"""Starts Python on the stub."""

import os
import sys

from .build import HERE, build

ARCHITECTURES = (75, 80, 86, 89, 90, 100, 120)
LIBRARIES = "STUB_GPU_LIBRARIES"
H100_MEMORY = 81000
_DROPPED = ("TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES")


def is_active():
    """Whether this process runs on the stub."""
    return LIBRARIES in os.environ


def environment(sm=90, memory=H100_MEMORY, compiles=False, base=os.environ):
    """Variables under which any Python process, and each of its children, runs on the stub.

    `memory` is in MB. Unless `compiles`, Triton's compiler gives stand-in binaries, which are still counted.
    """
    folder = build()
    paths = [HERE / "startup", *filter(None, [base.get("PYTHONPATH")]), HERE.parents[1]]
    return {
        "YOLO_KERNELS_CACHE": str(folder / "cache"),  # the stub's timings must not reach a user's cache
        **({} if compiles else {"YOLO_KERNELS_COMPILE_PROCESSES": "0"}),
        **{name: value for name, value in base.items() if name not in _DROPPED},
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",  # sharing them would need NVML
        "TRITON_LIBCUDA_PATH": str(folder),
        LIBRARIES: str(folder),
        "STUB_GPU_SM": str(sm),
        "STUB_GPU_MEMORY": str(memory),
        "STUB_GPU_COMPILES": str(int(compiles)),
    }


def command(*arguments):
    """The command line for `python -m tests.stub_gpu ARGUMENTS`, to be run in the project's root."""
    return [sys.executable, "-m", __package__, *map(str, arguments)]
