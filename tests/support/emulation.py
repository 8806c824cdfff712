"""Builds csrc/cuda for the host, behind the real bindings. See cuda_on_threads.h."""

import ctypes
import fcntl
import functools
import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11

ROOT = Path(__file__).parents[2]
SANITIZER = "YOLO_KERNELS_TEST_SANITIZER"


def build(sanitizer):
    folder = ROOT / "build" / f"emulation-{sys.implementation.cache_tag}"
    folder.mkdir(parents=True, exist_ok=True)
    variant = sanitizer.replace(",", "-") or "plain"
    checks = f"-g -fsanitize={sanitizer} -fno-sanitize-recover=all" if sanitizer else ""
    shim = Path(__file__).with_name("cuda_on_threads.h")
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with open(folder / "build.ninja", "w") as file:
            writer = ninja.Writer(file)
            command = f"g++ -std=c++17 -O1 -fPIC -fvisibility=hidden -ffp-contract=off '-I{ROOT}/csrc' $flags"
            writer.rule("compile", f"{command} -MD -MF $out.d -c $in -o $out", depfile="$out.d", deps="gcc")
            writer.rule("link", f"g++ -shared -pthread {checks} $in -o $out")
            flags = f"-DYK_WITH_CUDA '-I{pybind11.get_include()}' '-I{sysconfig.get_path('include')}'"
            objects = writer.build(
                "bindings.o", "compile", f"{ROOT}/csrc/bindings.cpp", variables={"flags": flags}
            )
            for source in sorted(ROOT.glob("csrc/cuda/*.cu")):
                flags = f"{checks} -include '{shim}' -x c++"
                objects += writer.build(
                    f"{variant}/{source.stem}.o", "compile", str(source), variables={"flags": flags}
                )
            writer.build(f"{variant}/_C.so", "link", objects)
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        subprocess.run([sys.executable, "-m", "ninja", "-C", folder], check=True, env=environment)
    return folder / variant / "_C.so"


@functools.cache
def _core():
    spec = importlib.util.spec_from_file_location("emulated._C", build(os.environ.get(SANITIZER, "")))
    core = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(core)
    return core


def kernels():
    return _core().cuda


def launches():
    return ctypes.c_int.in_dll(ctypes.CDLL(_core().__file__), "emulated_launches").value
