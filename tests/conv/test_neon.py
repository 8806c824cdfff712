"""The convolutions as built for 64-bit Arm, under an emulator."""

import shutil
import subprocess

import pytest

from tests.support.builds import ROOT

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"


@pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)), reason=f"needs {COMPILER} and {EMULATOR}"
)
def test_convolutions_on_neon(tmp_path):
    names = (
        "conv/inference",
        "conv/depthwise",
        "conv/direct",
        "conv/epilogue",
        "conv/packing",
        "conv/statistics",
        "conv/winograd",
        "gemm/gemm",
        "threads/run_tasks",
    )
    sources = [
        ROOT / "tests/support/convolution_driver.cpp",
        *(ROOT / f"csrc/cpu/{name}.cpp" for name in names),
    ]
    flags = [
        "-std=c++17",
        "-O1",
        "-static",
        "-fopenmp",
        "-Wno-psabi",
        "-DYK_ISA=baseline",
        f"-I{ROOT / 'csrc'}",
    ]
    subprocess.run([COMPILER, *flags, *sources, "-o", tmp_path / "driver"], check=True)
    errors = subprocess.check_output([EMULATOR, tmp_path / "driver", "6"], text=True).split()
    assert len(errors) == 8 and all(0 < float(error) < 2e-5 for error in errors), errors
