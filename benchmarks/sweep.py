"""Each op under the conditions that it was not tuned for, on a CPU: `python -m benchmarks.sweep`.

Each condition is a run of `yolo-kernels bench`. The result is a Markdown table of each op's worst case. The
runs' own records stay in build/, so that one condition can be measured again without the others.
"""

import argparse
import operator
import os
import subprocess
import sys
from pathlib import Path

from yolo_kernels.bench import record
from yolo_kernels.bench.cases import FAMILIES
from yolo_kernels.files import writing

_WARM_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "20000000000"}
_AVX2 = {"YOLO_KERNELS_ISA": "avx2", "ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
_MIDDLING = "--batch 2 --size 416"

CONDITIONS = {
    "tiny": (_WARM_HEAP, "--model yolov5n --batch 2 --size 96"),
    "large": (_WARM_HEAP, "--model yolov5m --batch 1 --size 1056"),
    "one-thread": (_WARM_HEAP | {"OMP_NUM_THREADS": "1"}, _MIDDLING),
    "bf16": (_WARM_HEAP, f"{_MIDDLING} --dtype bf16"),
    "avx2": (_WARM_HEAP | _AVX2, _MIDDLING),
    "default-allocator": ({}, _MIDDLING),
}
OPS = "sppf spp bn_silu cbs odd iou targets loss head_loss decode nms boxes inference frozen step".split()


def _measure(name: str, ops: list[str], path: Path) -> None:
    variables, options = CONDITIONS[name]
    arguments = f"-m yolo_kernels bench --device cpu --no-compile --seconds 0.2 {options}".split()
    command = [sys.executable, *arguments, "--json", str(path), "--op", *ops]
    subprocess.run(command, env=os.environ | variables, stdout=sys.stderr, check=True)


def _worst(run: record.Record, op: str) -> str:
    rows = [row for row in run["results"] if row["op"] == op]
    row = min(rows, key=operator.itemgetter("ratio"), default=None)
    return "" if row is None else f"{row['ratio']:.2f}x{' ?' * row['is_noisy']}"


def table(runs: dict[str, record.Record]) -> str:
    """A column for each condition. A question mark is a noisy ratio."""
    ops = dict.fromkeys(row["op"] for run in runs.values() for row in run["results"])
    rows = [["Op", *runs], ["---"] * (1 + len(runs))]
    rows += [[op, *(_worst(run, op) for run in runs.values())] for op in ops]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--measure", nargs="*", choices=CONDITIONS, default=list(CONDITIONS), help="default: all")
    add("--op", nargs="+", choices=FAMILIES, default=OPS)
    add("--results", type=Path, default=Path("build/sweep"), help="the folder for the runs' records")
    add("--table", type=Path, metavar="FILE", help="write the table there too")
    arguments = parser.parse_args()
    paths = {name: arguments.results / f"cpu-{name}.json" for name in CONDITIONS}
    for name in arguments.measure:
        _measure(name, arguments.op, paths[name])
    text = table({name: record.read(path) for name, path in paths.items() if path.exists()})
    print(text, end="")
    if arguments.table:
        with writing(arguments.table, "w") as file:
            file.write(text)


if __name__ == "__main__":
    main()
