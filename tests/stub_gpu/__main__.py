"""Runs a Python program on the stub GPU. Its child processes run on it too."""

import argparse
import os
import sys

from . import build, launcher


def main():
    parser = argparse.ArgumentParser("python -m tests.stub_gpu", description=__doc__, allow_abbrev=False)
    parser.add_argument("--sm", type=int, default=90, choices=launcher.ARCHITECTURES, help="the architecture")
    parser.add_argument("--memory", type=int, default=launcher.H100_MEMORY, metavar="MB")
    parser.add_argument("--compile", action="store_true", help="really compile Triton's kernels")
    parser.add_argument("--counts", action="store_true", help="print each process's counts as it exits")
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT names a module")
    parser.add_argument("script", metavar="SCRIPT")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGS")
    options = parser.parse_args()
    if not build.is_available():
        parser.error(build.is_available.__doc__)
    variables = launcher.environment(options.sm, options.memory, options.compile)
    if options.counts:
        variables["STUB_GPU_PRINTS_COUNTS"] = "1"
    program = ["-m"] * options.is_module + [options.script, *options.arguments]
    os.execve(sys.executable, [sys.executable, *program], variables)


main()
