"""Builds csrc/cuda for the host, behind the real bindings. See cuda_on_threads.h."""

import ctypes
import functools

from tests.support.builds import ROOT, load


@functools.cache
def _core():
    import setup

    commands = setup.compile_commands(None, [])
    commands["bindings.o"][1].append("-DYK_WITH_CUDA")
    host = [*setup.COMPILER, *setup.COMMON_FLAGS, *setup.HOST_FLAGS, "-ffp-contract=off"]
    shim = ["-include", str(ROOT / "tests/support/cuda_on_threads.h"), "-x", "c++"]
    commands |= {output: (source, host + shim) for output, source in setup.sources("cuda/**/*.cu").items()}
    return load("emulation", commands)


def kernels():
    return _core().cuda


def launches():
    return ctypes.c_int.in_dll(ctypes.CDLL(_core().__file__), "emulated_launches").value
