"""Time the fused ops and a patched model against stock PyTorch."""

import argparse
import os
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from ..bench import cases, record, report, workload
from ..bench.case import Setup
from ..bench.measuring import measure

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--op", nargs="+", choices=cases.FAMILIES, help="default: all")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    add("--dtype", choices=_DTYPES, help="default: fp32 on the CPU, fp16 on a GPU")
    add("--model", default=Setup.model, help="a name or a YAML file, whose shapes the ops take too")
    add("--batch", type=_positive, default=Setup.batch, help="default: %(default)s")
    add("--size", type=_positive, default=Setup.size, help="the images' side (default: %(default)s)")
    add("--all-shapes", action="store_true", help="time every BatchNorm shape of the model, not four")
    add("--no-compile", action="store_true", help="skip the torch.compile peers, which take minutes to build")
    add("--seconds", type=float, default=2.0, help="time each case for at least this long")
    add("--json", type=Path, metavar="FILE", help="write the record, after each case")
    add("--chart", type=Path, metavar="FILE", help="draw the ratios, as .png, .svg or .pdf")
    add("--show", type=Path, metavar="FILE", help="show an earlier record instead of measuring")


def _setup(arguments: argparse.Namespace) -> Setup:
    device = torch.device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is cuda, but torch finds no GPU")
    stride = int(workload.skeleton(arguments.model).stride.max())
    if arguments.size % stride or arguments.size == stride:
        raise ValueError(f"--size must be a multiple of the model's stride, {stride}, and larger than it")
    dtype = _DTYPES[arguments.dtype or ("fp16" if device.type == "cuda" else "fp32")]
    sizes = arguments.batch, arguments.size
    return Setup(device, dtype, arguments.model, *sizes, not arguments.no_compile, arguments.all_shapes)


def _measure(arguments: argparse.Namespace) -> record.Record:
    os.environ["YOLO_KERNELS_STRICT"] = "1"  # a fallback would be timed as if it were the kernel
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler, which counts memory, logs each use
    torch.backends.cudnn.benchmark = True
    setup = _setup(arguments)
    result = record.start(setup)
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True) as progress:
        selected = cases.select(setup, arguments.op or cases.FAMILIES)
        task = progress.add_task("", total=len(selected))
        for done, case in enumerate(selected):
            progress.update(task, completed=done, description=f"{case.op} {case.label}", refresh=True)
            result["results"] += measure(case, setup, arguments.seconds)
            if arguments.json:
                record.write(result, arguments.json)
    return result


def run(arguments: argparse.Namespace) -> int:
    if arguments.chart and arguments.chart.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--chart must end in .png, .svg or .pdf, but is {arguments.chart}")
    result = record.read(arguments.show) if arguments.show else _measure(arguments)
    result["results"] = [row for row in result["results"] if not arguments.op or row["op"] in arguments.op]
    if not result["results"]:
        raise ValueError(f"{arguments.show} has no results for those ops")
    console = Console()
    console.width = console.width if console.is_terminal else 130
    console.print(report.table(result))
    if arguments.chart:
        report.chart(result, arguments.chart)
    return 0
