"""Puts the stub under torch, Triton and our extension, as each of them is imported."""

import atexit
import ctypes
import importlib.util
import mmap
import os
import sys
import time

from .build import DRIVER, symbols
from .counts import compiled_kernels, counts, runtime
from .launcher import LIBRARIES

_STATIC_RUNTIME = (
    "cudaLaunchKernel",
    "cudaGetLastError",
    "cudaGetErrorString",
    "__cudaGetKernel",
    "__cudaLaunchKernel",
    "__cudaPushCallConfiguration",
    "__cudaPopCallConfiguration",
)


class _AfterImport:
    """An import hook that calls `actions[name](module)` once the module of that name has been run."""

    def __init__(self, actions):
        self.actions, self.finding = actions, set()

    def find_spec(self, name, path, target=None):
        if name not in self.actions or name in self.finding:
            return None
        self.finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.finding.remove(name)
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module):
                execute(module)
                self.actions[name](module)

            spec.loader.exec_module = exec_module
        return spec


def _redirect_static_runtime(extension):
    """Our extension holds its own copy of the CUDA runtime, whose entry points now jump to the stub's."""
    offsets, libc = symbols(extension.__file__), ctypes.CDLL(None)

    def address(library, name):
        return ctypes.cast(library[name], ctypes.c_void_p).value

    base = address(ctypes.CDLL(extension.__file__), "PyInit__C") - offsets["PyInit__C"]
    for name, offset in offsets.items():
        if name.startswith("_ZN2yk4cuda"):
            runtime().stub_name_kernel(base + offset, name.encode())
        elif name in _STATIC_RUNTIME:
            jump = b"\x48\xb8" + address(runtime(), name).to_bytes(8, "little") + b"\xff\xe0"  # via rax
            page = ctypes.c_void_p((base + offset) // mmap.PAGESIZE * mmap.PAGESIZE)
            libc.mprotect(page, 2 * mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
            ctypes.memmove(base + offset, jump, len(jump))


def _adapt_triton(triton):
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.compiler import ASTSource, CompiledKernel

    create = CompiledKernel.__init__

    def counted(kernel, *arguments):
        create(kernel, *arguments)
        compiled_kernels[kernel.hash] = kernel.name

    CompiledKernel.__init__ = counted
    if os.environ["STUB_GPU_COMPILES"] == "1":
        return

    def describe(name, metadata):
        scratch = {
            f"{kind}_scratch_{field}": 0 for kind in ("global", "profile") for field in ("size", "align")
        }
        metadata.update(scratch, name=name, shared=0, tmem_size=0, tensordesc_meta=[])
        return name

    # Triton's cache works as usual. Its keys differ, so a real run never takes a stand-in from it.
    triton.runtime.cache.triton_key = lambda: f"stand-in for {triton.__version__}"
    ASTSource.make_ir = lambda source, *_: source.fn.__name__
    CUDABackend.add_stages = lambda _, stages, *__: stages.update(ttir=describe, cubin=lambda *_: b"stand-in")


def _trust_convolutions(trials):
    trials.compare = lambda *_: None


def _finish():
    if not (totals := counts()).launches:
        return
    # With no GPU to wait for, Python may exit while autograd's thread still waits for the GIL in order to
    # drop its last task, which aborts the process.
    time.sleep(0.1)
    if "STUB_GPU_PRINTS_COUNTS" in os.environ:
        print(f"[stub GPU] {totals}", file=sys.stderr)


def install():
    # The loader gives torch these in place of the real libraries, because their sonames are the same.
    runtime()
    ctypes.CDLL(os.path.join(os.environ[LIBRARIES], DRIVER))
    actions = {
        "torch": lambda _: importlib.import_module(".aten", __package__).install(),
        "triton": _adapt_triton,
        "yolo_kernels._C": _redirect_static_runtime,
        "yolo_kernels.conv.autotune.trials": _trust_convolutions,
    }
    sys.meta_path.insert(0, _AfterImport(actions))
    atexit.register(_finish)
