"""The card as Triton and our launchers see it. These functions work only inside `process.run`."""

import contextlib
import ctypes
import functools
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaLauncher, CudaUtils
from triton.compiler import CompiledKernel

from tests.ptx import sass
from yolo_kernels.kernels import devices
from yolo_kernels.kernels.compiler.release import is_checked

SHARED_MEMORY = {75: 64 << 10, 80: 163 << 10, 86: 99 << 10, 90: 227 << 10, 120: 99 << 10}
MULTIPROCESSORS = 1  # so that programs loop over several tiles even on small maps


@dataclass
class Kernel:
    """What Triton compiled."""

    name: str
    cubin: str
    ptx: str = field(repr=False)

    @functools.cached_property
    def machine_code(self):
        return sass.disassemble(self.cubin)


class Driver:
    """Triton's CUDA driver, without its calls to `torch.cuda`."""

    launcher_cls = CudaLauncher

    def __init__(self, library, capability, executes):
        self.executes = executes
        self.library, self.capability, self.utils = library, capability, CudaUtils()
        self.kernels = {}  # by their handles

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def note_loaded(self, module, handle, name, files, digest):
        self.note(handle, Kernel(name, str(files[f"{name}.cubin"]), Path(files[f"{name}.ptx"]).read_text()))

    def note(self, handle, kernel):
        self.kernels[handle] = kernel
        if self.executes:
            self.load(handle, kernel.ptx)

    def load(self, handle, ptx):
        """Gives the interpreter the code to run for a kernel."""
        if self.library.ptx_load(handle, ptx.encode()):
            raise RuntimeError(f"{self.kernels[handle]}: {self.library.ptx_error().decode()}")

    def launches(self):
        return {handle: self.library.ptx_launches(handle) for handle in self.kernels}


def _follow_loading(driver):
    """Older releases have no hook for it."""
    load = CompiledKernel._init_handles

    def noted(compiled):
        load(compiled)
        if compiled.function not in driver.kernels:
            driver.note(compiled.function, Kernel(compiled.name, "", compiled.asm["ptx"]))

    CompiledKernel._init_handles = noted


def install(library, capability, executes):
    library.ptx_load.argtypes = ctypes.c_void_p, ctypes.c_char_p
    library.ptx_launches.argtypes = (ctypes.c_void_p,)
    library.ptx_error.restype = ctypes.c_char_p
    ctypes.c_int.in_dll(library, "ptx_shared_memory").value = SHARED_MEMORY[capability]
    sys.setdlopenflags(os.RTLD_LAZY)  # Triton's C modules name driver functions that they never call here
    driver = Driver(library, capability, executes)
    triton.runtime.driver.set_active(driver)
    if is_checked():
        triton.knobs.runtime.kernel_load_end_hook.add(driver.note_loaded)
    else:
        _follow_loading(driver)
    devices.capability = lambda device: capability
    devices.shared_memory = lambda device: SHARED_MEMORY[capability]
    devices.multiprocessors = lambda device: MULTIPROCESSORS


def driver():
    return triton.runtime.driver.active


@contextlib.contextmanager
def launching():
    """Gives a list that, at the end, holds a `Kernel` for each launch. None may have Hopper's hazard."""
    before, launched = driver().launches(), []
    yield launched
    for handle, count in driver().launches().items():
        kernel, new = driver().kernels[handle], count - before.get(handle, 0)
        launched += [kernel] * new
        if new and "wgmma" in kernel.ptx and (hazards := sass.hazards(kernel.machine_code)):
            raise sass.HazardError(
                f"{kernel} overwrites registers that a wgmma may be reading: {hazards[:3]}"
            )
