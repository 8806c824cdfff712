"""Every op under the conditions that it was not tuned for, on a CPU: `python -m benchmarks.sweep`.

Each condition is a run of `yolo-kernels bench` with its own record. The table gives each op's worst case.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure
from numpy import log2, nan

from yolo_kernels.bench import record
from yolo_kernels.bench.cases import FAMILIES
from yolo_kernels.files import writing

_WARM_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "20000000000"}
_AVX2 = {"YOLO_KERNELS_ISA": "avx2", "ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
_MIDDLING = "--batch 4 --size 416"

CONDITIONS = {
    "tiny": (_WARM_HEAP, "--model yolov5n --batch 2 --size 96"),
    "large": (_WARM_HEAP, "--model yolov5m --batch 2 --size 1056"),
    "one-thread": (_WARM_HEAP | {"OMP_NUM_THREADS": "1"}, _MIDDLING),
    "bf16": (_WARM_HEAP, f"{_MIDDLING} --dtype bf16"),
    "avx2": (_WARM_HEAP | _AVX2, _MIDDLING),
    "default-allocator": ({}, _MIDDLING),
}
OPS = [op for op in FAMILIES if op not in ("host", "training", "ultralytics")]


def _measure(name: str, ops: list[str], path: Path) -> None:
    variables, options = CONDITIONS[name]
    command = [
        sys.executable,
        "-m",
        "yolo_kernels",
        "bench",
        "--device",
        "cpu",
        "--no-compile",
        "--seconds",
        "0.5",
    ]
    subprocess.run(
        [*command, *options.split(), "--json", path, "--op", *ops], env=os.environ | variables, check=True
    )


def _worst(path: Path) -> dict[str, float]:
    results = record.read(path)["results"]
    return {op: min((row["ratio"] for row in results if row["op"] == op), default=nan) for op in OPS}


def _chart(worst: dict[str, dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(8, 0.9 + 0.3 * len(OPS)), layout="constrained")
    axes, ratios = figure.subplots(), [[column[op] for column in worst.values()] for op in OPS]
    axes.imshow(log2(ratios), cmap="RdBu", norm=TwoSlopeNorm(0, -1, 7), aspect="auto")
    for y, row in enumerate(ratios):
        for x, ratio in enumerate(row):
            text = f"{ratio:.2f}x" if ratio < 2 else f"{ratio:.1f}x"
            axes.text(x, y, text, ha="center", va="center", color="white" if ratio > 16 else "black")
    axes.set_xticks(range(len(worst)), list(worst))
    axes.set_yticks(range(len(OPS)), OPS)
    axes.set_title("Each op's worst speed-up over the fastest peer", fontsize="medium")
    with writing(path) as file:
        figure.savefig(file, format="png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", nargs="*", choices=CONDITIONS, default=CONDITIONS, help="default: all")
    parser.add_argument("--op", nargs="+", choices=OPS, default=OPS)
    parser.add_argument("--results", type=Path, default=Path("benchmarks/results"))
    parser.add_argument("--chart", type=Path)
    arguments = parser.parse_args()
    paths = {name: arguments.results / f"cpu-{name}.json" for name in CONDITIONS}
    for name in arguments.measure:
        _measure(name, arguments.op, paths[name])
    worst = {name: _worst(path) for name, path in paths.items() if path.exists()}
    print(f"| Op | {' | '.join(worst)} |\n|---|{'---|' * len(worst)}")
    for op in OPS:
        print(f"| {op} | {' | '.join(f'{column[op]:.2f}x' for column in worst.values())} |")
    if arguments.chart:
        _chart(worst, arguments.chart)


if __name__ == "__main__":
    main()
