"""Builds the native core with ninja. It includes no torch header, so building needs no torch.

The CUDA kernels are built when nvcc is found: under CUDA_HOME, among this environment's NVIDIA wheels, on
PATH, or in /usr/local/cuda. TORCH_CUDA_ARCH_LIST picks their architectures, and YOLO_KERNELS_CUDA=0 leaves
them out.
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Collection
from pathlib import Path
from typing import Any, cast

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

Commands = dict[str, tuple[Path, list[str]]]  # each object's source and command, in link order

SOURCES = Path(__file__).resolve().with_name("csrc")
COMPILER = shlex.split(os.environ.get("CXX", "c++"))
COMMON_FLAGS = ["-std=c++17", "-O3", "-DNDEBUG", f"-I{SOURCES}"]
HOST_FLAGS = ["-fPIC", "-fvisibility=hidden"]
OPENMP = ["-l:libgomp.so.1"] if sys.platform == "linux" else []  # see csrc/cpu/parallel.h

# In link order. Where several objects define one inline function, the linker keeps the first, which must
# be the one that every processor can run.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = [*INSTRUCTION_SETS["avx2"], "-mavx512bw", "-mavx512dq", "-mavx512vl"]

# The files and folders of csrc/ in which the compiler may fuse a multiplication and an addition. Everywhere
# else it may not, since the changed rounding could make two devices take different branches, as in NMS.
FUSED_MULTIPLY_ADD = (
    "cpu/aligned_loss/sweeps.cpp",
    "cpu/conv",
    "cpu/gemm",
    "cpu/batch_norm_act.cpp",
    "cpu/loss/head_loss.cpp",
)

DEFAULT_ARCHITECTURES = "7.5 8.0 8.6 8.9 9.0 10.0 12.0"


def find_nvcc() -> str | None:
    if os.environ.get("YOLO_KERNELS_CUDA") == "0":
        return None
    home = os.environ.get("CUDA_HOME")
    from_wheels = sorted(Path(sysconfig.get_path("platlib")).glob("nvidia/cu*/bin/nvcc"), reverse=True)
    places = [home and f"{home}/bin/nvcc", *map(str, from_wheels), "nvcc", "/usr/local/cuda/bin/nvcc"]
    return next(filter(None, (shutil.which(place) for place in places if place)), None)


def architecture_flags(nvcc: str) -> list[str]:
    """Machine code for each architecture. By default, also PTX of the newest, for later GPUs."""
    known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    names = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    if not names:
        names = [name for name in DEFAULT_ARCHITECTURES.split() if f"sm_{name.replace('.', '')}" in known]
        names[-1] += "+PTX"
    flags = []
    for name in names:
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", name)
        if not match or f"sm_{match[1]}{match[2]}" not in known:
            sys.exit(f"TORCH_CUDA_ARCH_LIST has {name!r}, but {nvcc} builds only {' '.join(known)} (as 9.0)")
        number = "".join(match.groups()[:3])
        code = f"[sm_{number},compute_{number}]" if match[4] else f"sm_{number}"
        flags.append(f"-gencode=arch=compute_{number},code={code}")
    return flags


def cuda_runtime_flags(nvcc: str) -> list[str]:
    """Links the static runtime, which loads without a driver, from the toolkit that nvcc belongs to."""
    plan = subprocess.run([nvcc, "--dryrun", "empty.cu"], capture_output=True, text=True, check=True).stderr
    top = re.findall(r"_HERE_=(.*)", plan)[0] + "/.."
    return [f"-L{top}/lib64", f"-L{top}/lib", "-lcudart_static", "-ldl", "-lrt", "-lpthread"]


def sources(pattern: str) -> dict[str, Path]:
    """The matching files of csrc/ by the names of their objects, such as cpu/conv/direct.o."""
    return {str(path.relative_to(SOURCES).with_suffix(".o")): path for path in sorted(SOURCES.glob(pattern))}


def contraction_flag(source: Path) -> str:
    fuses = any(source.is_relative_to(SOURCES / place) for place in FUSED_MULTIPLY_ADD)
    return f"-ffp-contract={'fast' if fuses else 'off'}"


def compile_commands(nvcc: str | None, instruction_sets: Collection[str] = INSTRUCTION_SETS) -> Commands:
    host = [*COMPILER, *COMMON_FLAGS, *HOST_FLAGS, "-Wno-psabi"]
    back_ends = [f"-DYK_WITH_{name.upper()}" for name in [*instruction_sets, *(["cuda"] if nvcc else [])]]
    headers = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    commands = {"bindings.o": (SOURCES / "bindings/module.cpp", [*host, *headers, *back_ends])}
    if nvcc:
        device = [nvcc, *COMMON_FLAGS, f"-Xcompiler={','.join(HOST_FLAGS)}", "--fmad=false"]
        device += architecture_flags(nvcc)
        commands |= {output: (source, device) for output, source in sources("cuda/**/*.cu").items()}
    for name in instruction_sets:
        for output, source in sources("cpu/**/*.cpp").items():
            flags = [*INSTRUCTION_SETS[name], contraction_flag(source), f"-DYK_ISA={name}"]
            commands[f"{name}/{output}"] = source, [*host, *flags]
    return commands


def run_ninja(folder: Path, commands: Commands, output: Path, libraries: list[str]) -> None:
    if sys.platform == "darwin":
        libraries = [*libraries, "-undefined", "dynamic_lookup"]
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "build.ninja", "w") as file:
        writer: Any = ninja.Writer(cast(Any, file))  # its stubs are narrower than its code
        writer.rule("compile", "$tool -MD -MF $out.d -c $in -o $out", depfile="$out.d", deps="gcc")
        writer.rule("link", f"{shlex.join(COMPILER)} -shared $in -o $out $libraries")
        for name, (source, command) in commands.items():
            writer.build(name, "compile", str(source), variables={"tool": ninja.escape(shlex.join(command))})
        linked = ninja.escape(shlex.join(libraries))
        writer.build(str(output), "link", list(commands), variables={"libraries": linked})
    jobs = ["-j", os.environ["MAX_JOBS"]] if "MAX_JOBS" in os.environ else []
    subprocess.run([sys.executable, "-m", "ninja", "-C", folder, *jobs], check=True)


class BuildWithNinja(build_ext):
    def build_extension(self, extension: Extension) -> None:
        nvcc, output = find_nvcc(), Path(self.get_ext_fullpath(extension.name)).resolve()
        try:
            libraries = [*OPENMP, *(cuda_runtime_flags(nvcc) if nvcc else [])]
            run_ninja(Path(self.build_temp), compile_commands(nvcc), output, libraries)
        except subprocess.CalledProcessError as error:
            advice = f"If {nvcc} is at fault, set CUDA_HOME to another toolkit, or YOLO_KERNELS_CUDA=0. "
            sys.exit(f"{error} {advice if nvcc else ''}See docs/troubleshooting.md.")


if __name__ == "__main__":  # the tests import this file, for their own builds
    # Without a GCC-compatible compiler the package still installs, runs its references, and says so.
    can_build = sys.platform != "win32" and shutil.which(COMPILER[0])
    files = sorted(str(path.relative_to(SOURCES.parent)) for path in SOURCES.rglob("*.*"))
    setup(
        ext_modules=[Extension("yolo_kernels._C", files)] if can_build else [],
        cmdclass={"build_ext": BuildWithNinja},
    )
