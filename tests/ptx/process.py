"""A process of its own for each card. The tests' process has imported Triton as an interpreter of Python."""

import ctypes
import fcntl
import importlib
import importlib.util
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from tests.support.builds import ROOT

OLDEST_TRITON = Path(sys.prefix, "triton-3.6")  # the Makefile installs it

_workers = {}


def _build(triton_folder):
    import setup

    flags = [*setup.COMMON_FLAGS, "-O2", "-fPIC", "-ffp-contract=off", "-Wall"]
    command = [*setup.COMPILER, *flags, f"-isystem{triton_folder}/backends/nvidia/include"]
    sources = sorted(Path(__file__).parent.glob("interpreter/*.cpp"))
    library = ROOT / "build" / "ptx" / "libcuda.so.1"
    library.parent.mkdir(parents=True, exist_ok=True)
    with open(library.with_name("lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        objects = {f"{source.stem}.o": (source, command) for source in sources}
        setup.run_ninja(library.parent, objects, library, [f"-Wl,-soname,{library.name}"])
        if not (alias := library.with_suffix("")).exists():  # older releases of Triton link to libcuda.so
            alias.symlink_to(library.name)
    return library


def _start(library, capability, oldest, executes, unchecked):
    assert "torch" not in sys.modules, "torch has bound its allocator already"
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ.update(TRITON_LIBCUDA_PATH=str(library.parent), YOLO_KERNELS_COMPILE_PROCESSES="0")
    if oldest:
        sys.path.insert(0, str(OLDEST_TRITON))
    driver = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    assert not oldest or importlib.import_module("triton").__version__.startswith("3.6")
    if unchecked:
        importlib.import_module("yolo_kernels.kernels.compiler.release").CHECKED_RELEASES = ()
    importlib.import_module("tests.ptx.card").install(driver, capability, executes)


def _call(function, arguments):
    importlib.import_module("torch").manual_seed(0)
    return function(*arguments)


def run(capability, function, *arguments, oldest=False, executes=True, unchecked=False):
    """`function(*arguments)` on a card such as 90 or 86, under the installed Triton or the oldest one.

    Unless it `executes`, kernels are compiled, loaded and counted, but do nothing. Meta tensors will do then.
    With `unchecked`, the installed Triton counts as a release that is not checked, whichever it is.
    """
    triton = importlib.util.find_spec("triton")
    if triton is None or sys.platform != "linux":
        pytest.skip("Triton for Linux is not installed")
    if not (unchecked or importlib.import_module("yolo_kernels.kernels.compiler.release").is_checked()):
        pytest.skip("this release of Triton is not one of the checked ones")
    if oldest and not OLDEST_TRITON.is_dir():
        pytest.skip("Triton 3.6 is not installed beside the current one")
    if (key := (capability, oldest, executes, unchecked)) not in _workers:
        while _workers:  # each holds a copy of torch, so only the latest is kept
            _workers.popitem()[1].shutdown()
        settings = _build(Path(triton.origin).parent), *key
        _workers[key] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, settings)
    return _workers[key].submit(_call, function, arguments).result()
