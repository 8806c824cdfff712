"""The parts of the check, by name. This file imports nothing of the package, which may not be built yet."""

import importlib.util
import sys
from typing import NamedTuple

SINGLE_OPS = (
    "sppf",
    "spp",
    "bn_silu",
    "cbs",
    "iou",
    "targets",
    "loss",
    "head_loss",
    "aligned_loss",
    "decode",
    "nms",
)


class Workload(NamedTuple):
    model: str = "yolov5s"
    batch: int = 16
    size: int = 640
    compiles_peers: bool = False
    all_shapes: bool = False
    timing_seconds: float = 0.3
    """The least time for which each case is timed."""


class Cases(NamedTuple):
    """A part that a worker process runs case by case."""

    families: tuple[str, ...]
    """Those of `yolo-kernels bench --op`."""
    workload: Workload = Workload()
    is_timed: bool = True
    """If not, each op is compared with its reference, in every dtype."""
    case_seconds: float = 480
    """After this long, a case is taken to hang."""


class Command(NamedTuple):
    """A part that is one program, whose exit status is the verdict."""

    arguments: tuple[str, ...]
    environment: tuple[tuple[str, str], ...] = ()


Part = Cases | Command


def _pytest(*arguments: str) -> tuple[str, ...]:
    # These folders import the programs' dependencies, and one failed import would stop every test.
    has_them = all(map(importlib.util.find_spec, ("av", "faster_coco_eval", "lxml", "onnx")))
    skipped = [] if has_them else ["data", "detection", "python", "training", "test_docs.py"]
    ignored = [f"--ignore=tests/{name}" for name in skipped]
    return sys.executable, "-m", "pytest", "-q", "-m", "gpu", *ignored, *arguments


def _sanitized(tool: str, *program: str) -> Command:
    """Without its cache, PyTorch's allocator shows the sanitizer each tensor's bounds, but cannot capture."""
    options = "--error-exitcode", "1", "--report-api-errors", "no", "--target-processes", "application-only"
    environment = ("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"), ("YOLO_KERNELS_GRAPHS", "0")
    return Command(("compute-sanitizer", *options, "--tool", tool, *program), environment)


_OP_TESTS = "tests/ops", "tests/runtime", "tests/conv"
_SMALL_TESTS = "not (int32 or billion or graph or upstream or patched or measuring)"

PARTS: dict[str, Part] = {
    "references": Cases(SINGLE_OPS, Workload(batch=4, size=256), is_timed=False, case_seconds=90),
    "inference": Cases(("inference", "frozen"), Workload(batch=32)),
    "ops": Cases((*SINGLE_OPS, "boxes", "host"), case_seconds=60),
    "memcheck": _sanitized("memcheck", sys.executable, "-m", f"{__package__}.references"),
    "tests": Command(_pytest(*["-n", "4"] * bool(importlib.util.find_spec("xdist")))),
    "memcheck-tests": _sanitized("memcheck", *_pytest(*_OP_TESTS, "-k", _SMALL_TESTS)),
    "racecheck": _sanitized("racecheck", *_pytest(*_OP_TESTS, "-k", "first_use or crowded or same_bits")),
    "ops-compiled": Cases(SINGLE_OPS, Workload(compiles_peers=True)),
    "odd-shapes": Cases(("odd",)),
    "models": Cases(("step", "inference"), Workload(compiles_peers=True)),
    **{
        f"frozen-{size}": Cases(("frozen",), Workload(f"yolov5{size}", 32, 640, True, all_shapes=True))
        for size in "snmx"
    },
    **{
        f"train-{size}-{batch}{suffix}": Cases(("training",), Workload(f"yolov5{size}", batch, 640, compiles))
        for size in "snmx"
        for batch in (16, 64)
        for suffix, compiles in (("", False), ("-compiled", True))
    },
}

DEFAULT = {"references": 60, "train-s-16": 120, "inference": 60, "ops": 60, "memcheck": 45}
"""The parts that run when none is named, in order, with the seconds that earlier parts must leave each."""
