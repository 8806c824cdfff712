"""The GEMM takes another data type from a struct of traits alone."""

import subprocess
from pathlib import Path

import setup


def test_integer_traits(tmp_path):
    source, program = Path(__file__).with_name("other_traits.cpp"), tmp_path / "program"
    flags = [*setup.COMMON_FLAGS, "-O0", "-Wno-psabi", "-DYK_ISA=baseline"]
    subprocess.run([*setup.COMPILER, *flags, source, "-o", program], check=True)
    assert subprocess.check_output([program], text=True) == "0 of 2014\n"
