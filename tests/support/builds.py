"""Builds of the native core for the tests alone, from setup.py's sources and flags."""

import fcntl
import importlib.util
import os
import sys
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[2]
SANITIZER = "YOLO_KERNELS_TEST_SANITIZER"


def build(name, commands, sanitizer):
    """`commands` is as setup.py gives it. These builds run little, so the time to compile matters most."""
    import setup

    checks = ["-g1", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"] if sanitizer else []
    variant, level = sanitizer.replace(",", "-") or "plain", "-O0" if "address" in sanitizer else "-O1"
    objects = {}
    for output, (source, command) in commands.items():
        if output == "bindings.o":  # the variants share it
            objects[output] = source, [*command, "-O0"]
        else:
            objects[f"{variant}/{output}"] = source, [*command, level, *checks]
    folder = ROOT / "build" / f"{name}-{sys.implementation.cache_tag}"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock, mock.patch.dict(os.environ, LD_PRELOAD=""):
        fcntl.flock(lock, fcntl.LOCK_EX)
        setup.run_ninja(folder, objects, folder / variant / "_C.so", [*setup.OPENMP, "-pthread", *checks])
    return folder / variant / "_C.so"


def load(name, commands):
    """The core as a module, under the sanitizer that the environment names, if any."""
    path = build(name, commands, os.environ.get(SANITIZER, ""))
    spec = importlib.util.spec_from_file_location(f"{name}._C", path)
    core = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(core)
    return core


def cpu_core(instruction_set):
    import setup

    return load(instruction_set, setup.compile_commands(None, [instruction_set]))
