"""Time the fused ops and whole models against their peers. By default, the main ones, in about a minute."""

import argparse
import os
import warnings
from collections.abc import Iterable
from pathlib import Path

import torch

from ..bench import cases, record, report, suites, workload
from ..bench.case import Case, Setup
from ..bench.measuring import measure
from ..training.options import BATCH_FLAGS, DTYPES, IMAGE_SIZE_FLAGS, choose_device, positive

_DEFAULT_BATCHES = {"cpu": 4, "cuda": 16}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--op", nargs="+", choices=cases.FAMILIES, metavar="OP", help="every case of some of: %(choices)s")
    add("--all", action="store_true", help="every case of every op, which takes a long time")
    add("--summary", action="store_true", help="the whole jobs that the README's chart shows")
    add = parser.add_argument
    add("--device", default="", help="cpu, or a GPU such as 0 (default: a GPU if there is one)")
    add("--dtype", choices=DTYPES, help="default: fp32 on the CPU, fp16 on a GPU")
    add("--model", "--cfg", default=Setup.model, help="a name or a YAML file, whose shapes the ops take too")
    add(*BATCH_FLAGS, type=positive, help="default: 4 on the CPU, 16 on a GPU. Some cases add one image")
    add(*IMAGE_SIZE_FLAGS, type=positive, default=Setup.size, help="the images' side (default: %(default)s)")
    add("--all-shapes", action="store_true", help="time every BatchNorm shape of the model, not four")
    add(
        "--compile",
        action=argparse.BooleanOptionalAction,
        help="add the torch.compile peers, which take minutes (default: with --op, --all and --summary)",
    )
    add("--seconds", type=float, default=1.0, help="time each case for at least this long (default: 1)")
    add("--json", type=Path, metavar="FILE", help="write the record, after each case")
    add("--chart", type=Path, metavar="FILE", help="draw the ratios, as .png, .svg or .pdf")
    add("--show", type=Path, metavar="FILE", help="show an earlier record instead of measuring")


def _is_quick(arguments: argparse.Namespace) -> bool:
    return not (arguments.op or arguments.all or arguments.summary)


def _setup(arguments: argparse.Namespace) -> Setup:
    device = choose_device(arguments.device)
    if device.type not in _DEFAULT_BATCHES:
        raise ValueError(f"there are no kernels for {device.type}")
    stride = int(workload.skeleton(arguments.model).stride.max())
    if arguments.imgsz % stride or arguments.imgsz == stride:
        raise ValueError(f"--size must be a multiple of the model's stride, {stride}, and larger than it")
    dtype = DTYPES[arguments.dtype or ("fp16" if device.type == "cuda" else "fp32")]
    batch = arguments.batch_size or _DEFAULT_BATCHES[device.type]
    compiles = not _is_quick(arguments) if arguments.compile is None else arguments.compile
    return Setup(device, dtype, arguments.model, batch, arguments.imgsz, compiles, arguments.all_shapes)


def _select(arguments: argparse.Namespace, setup: Setup) -> list[tuple[Case, str]]:
    if arguments.summary or _is_quick(arguments):
        return list(suites.select(setup, suites.summary() if arguments.summary else suites.QUICK))
    return [(case, "") for case in cases.select(setup, arguments.op or cases.FAMILIES)]


def _print(lines: Iterable[str]) -> None:
    print(*lines, sep="\n", flush=True)


def _measure(arguments: argparse.Namespace) -> record.Record:
    os.environ["YOLO_KERNELS_STRICT"] = "1"  # a fallback would be timed as if it were the kernel
    warnings.filterwarnings("ignore", category=FutureWarning, module="yolov5")  # a peer's, on every call
    torch.backends.cudnn.benchmark = True
    setup = _setup(arguments)
    if not (selected := _select(arguments, setup)):
        raise ValueError(
            "those ops have no case for this device and model, or need a package that is missing"
        )
    result = record.start(setup)
    table = report.Table(
        title or f"{case.op} {case.label} {name}" for case, title in selected for name in case.variants
    )
    _print(table.heading(result))
    for case, title in selected:
        for row in measure(case, setup, arguments.seconds):
            result["results"].append(row := row | {"title": title})
            _print(table.row(row))
        if arguments.json:
            record.write(result, arguments.json)
    _print(table.legend(result))
    if _is_quick(arguments):
        print("--all times every case. `yolo-kernels check` measures a model of your own.")
    return result


def _show(path: Path, ops: list[str] | None) -> record.Record:
    result = record.read(path)
    result["results"] = rows = [row for row in result["results"] if not ops or row["op"] in ops]
    if not rows:
        raise ValueError(f"{path} has no results for those ops")
    table = report.Table(map(report.name_of, rows))
    _print(
        [*table.heading(result), *(line for row in rows for line in table.row(row)), *table.legend(result)]
    )
    return result


def run(arguments: argparse.Namespace) -> int:
    if arguments.chart and arguments.chart.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--chart must end in .png, .svg or .pdf, but is {arguments.chart}")
    result = _show(arguments.show, arguments.op) if arguments.show else _measure(arguments)
    if arguments.chart:
        from ..bench import chart  # Matplotlib is slow to import

        chart.draw(result, arguments.chart)
    return 0
