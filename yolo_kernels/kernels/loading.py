"""Finds the back ends that this installation has, and says how to mend one that it lacks."""

import importlib
import os
from typing import Any, NamedTuple

import torch  # noqa: F401  (first, so that the extension shares its OpenMP runtime)

from .interfaces import CpuConvKernels, TritonConvKernels

INSTRUCTION_SETS = ("avx512", "avx2", "baseline")

_REINSTALL = "`pip install --force-reinstall --no-deps --no-cache-dir .` in the source folder"


class Backend(NamedTuple):
    """A set of kernels, and what it supports."""

    name: str
    kernels: Any
    """`LayerKernels`, `DetectionKernels` or both, or None for the reference. `Op.kernels` gives it typed."""
    problem: str = ""
    """Why a faster back end is not in use, and how to mend that."""
    cpu_conv: CpuConvKernels | None = None
    """The C++ convolutions, if this back end has them."""
    triton_conv: TritonConvKernels | None = None
    """The Triton convolutions, if this back end has them."""


REFERENCE = Backend("reference", None)


def missing(problem: str) -> Backend:
    return REFERENCE._replace(problem=problem)


def _native(names: tuple[str, ...], title: str, absence: str) -> Backend:
    try:
        core = importlib.import_module("yolo_kernels._C")
    except ImportError as error:
        return missing(f"the native extension did not load ({error}). Install GCC, then run {_REINSTALL}")
    for name in names:
        if hasattr(core, name):
            return Backend(title.format(name), getattr(core, name))
    return missing(absence)


def cpu(instruction_set: str | None = None) -> Backend:
    """The C++ kernels for one instruction set: by default YOLO_KERNELS_ISA, or the widest that runs here."""
    wanted = instruction_set or os.environ.get("YOLO_KERNELS_ISA")
    names = tuple(name for name in INSTRUCTION_SETS if name == wanted or not wanted)
    absence = f"YOLO_KERNELS_ISA is {wanted!r}, not one of {INSTRUCTION_SETS} that runs here. Unset it"
    backend = _native(names, "C++ ({})", absence)
    return backend._replace(cpu_conv=backend.kernels)


def cuda() -> Backend:
    absence = (
        "the extension was built without nvcc. Put nvcc on PATH, set CUDA_HOME, or "
        f'`pip install "cuda-toolkit[nvcc,cccl,cudart]==13.0.*"`, then run {_REINSTALL}'
    )
    return _native(("cuda",), "CUDA C++", absence)


def triton() -> Backend:
    try:
        kernels: Any = importlib.import_module("yolo_kernels.kernels.triton")
        return Backend("Triton", kernels, triton_conv=kernels if kernels.HAS_CONVOLUTIONS else None)
    except ImportError as error:
        return missing(f"Triton did not load ({error}). Install a CUDA build of torch, which brings it")
