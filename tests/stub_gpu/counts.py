"""What the process has asked of the stub."""

import collections
import contextlib
import ctypes
import dataclasses
import functools
import os

from .build import RUNTIME
from .launcher import LIBRARIES

compiled_kernels: dict[str, str] = {}
"""The name of each Triton kernel that this process has compiled or taken from Triton's cache, by its hash."""


@functools.cache
def runtime():
    library = ctypes.CDLL(os.path.join(os.environ[LIBRARIES], RUNTIME), ctypes.RTLD_GLOBAL)
    library.stub_launches_by_name.restype = ctypes.c_char_p
    library.stub_enqueue.argtypes = ctypes.c_char_p, ctypes.c_void_p
    library.stub_name_kernel.argtypes = ctypes.c_void_p, ctypes.c_char_p
    library.stub_set_bytes.argtypes = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t
    return library


@dataclasses.dataclass
class Counts:
    launches: int = 0
    """Kernels, copies and memsets outside graphs."""
    captured: int = 0
    """The same, recorded into graphs."""
    replays: int = 0
    captures: int = 0
    waits: int = 0
    """Times that the host waited for the device, a stream or an event."""
    violations: int = 0
    """Calls that CUDA forbids during a capture."""
    memory: int = 0
    """Bytes taken from the device."""
    peak_memory: int = 0
    kernels: collections.Counter = dataclasses.field(default_factory=collections.Counter, repr=False)
    """`launches` by name. The names of C++ kernels are mangled."""
    compiled_kernels: collections.Counter = dataclasses.field(default_factory=collections.Counter, repr=False)
    """The variants of each Triton kernel that were compiled, or taken from Triton's cache."""

    @property
    def fills(self):
        return sum(n for name, n in self.kernels.items() if name == "memset" or "FillFunctor" in name)

    @property
    def compiled(self):
        return self.compiled_kernels.total()

    def __str__(self):
        return f"{self!r}, fills={self.fills}, compiled={self.compiled}"


def counts():
    """The counts since the process began."""
    totals = (ctypes.c_long * 8)()
    runtime().stub_totals(totals)
    kernels = collections.Counter()
    for line in runtime().stub_launches_by_name().decode().splitlines():
        launches, name = line.split(" ", 1)
        kernels[name] += int(launches)
    return Counts(*totals, kernels, collections.Counter(list(compiled_kernels.values())))


@contextlib.contextmanager
def counting():
    """Gives counts that, once the block has ended, hold what it added."""
    before, added = counts(), Counts()
    try:
        yield added
    finally:
        for name, value in vars(counts()).items():
            setattr(added, name, value - getattr(before, name))
