"""Find objects in a picture, a video, a folder, a glob's matches, a camera or a stream."""

import argparse
import contextlib
import gc
import itertools
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table

from ..text import by_suffix, escape_unencodable_output, printable

if TYPE_CHECKING:
    from ..detection import Report

_CLASSES_SHOWN = 8
_PROJECT, _NAME = "runs", "detect"
_DTYPES = "float32", "bfloat16", "float16"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--weights", required=True, metavar="FILE", help="a checkpoint, such as yolov5n.pt")
    add(
        "--source",
        required=True,
        help="a picture, a video, a folder, a quoted glob, a stream's URL, or a camera's number",
    )
    add("--output", metavar="FOLDER", help=f"numbered if in use (default: {_PROJECT}/{_NAME})")
    add("--project", metavar="FOLDER", help="with --name, another way to give --output")
    add("--name", help="the output folder within --project")
    add(
        *("--size", "--imgsz", "--img", "--img-size"),
        type=int,
        nargs="+",
        default=[640],
        metavar="PIXELS",
        help="the longer side of the model's input, or its height and width (default: 640)",
    )
    add("--conf-thres", "--conf", type=float, default=0.25, help="keep scores above this (default: 0.25)")
    add("--iou-thres", "--iou", type=float, default=0.45, help="suppress overlaps above this (default: 0.45)")
    add("--max-det", type=int, default=1000, help="the most boxes per picture (default: %(default)s)")
    add("--classes", nargs="+", metavar="CLASS", help="names or numbers of the classes to keep")
    add("--agnostic", "--agnostic-nms", action="store_true", help="let all classes suppress each other")
    add("--device", help="such as cpu, 0 or cuda:1 (default: cuda if there is a GPU)")
    precision = parser.add_mutually_exclusive_group().add_argument
    precision("--dtype", choices=_DTYPES, help="that of the convolutions' products (default: float32)")
    precision("--half", action="store_true", help="run the whole model in float16")
    add("--save-conf", action="store_true", help="end each line of YOLO text with the score")
    add("--save-txt", action="store_true", help="changes nothing, since YOLO text is always written")
    add("--no-pictures", "--nosave", action="store_true", help="write only text and JSON")
    parser.epilog = "The exit status is 1 if a file was unreadable, and 2 if the run could not go on."


def _output(arguments: argparse.Namespace) -> Path:
    if arguments.output is None:
        return Path(arguments.project or _PROJECT, arguments.name or _NAME)
    if arguments.project or arguments.name:
        raise ValueError("give either --output, or --project and --name")
    return Path(arguments.output)


def _summarise(report: "Report", console: Console) -> None:
    if report.pictures:
        table = Table("stage", box=None)
        table.add_column("ms per picture", justify="right")
        for stage, seconds in (report.seconds | {"total": sum(report.seconds.values())}).items():
            table.add_row(stage, f"{1000 * seconds / report.pictures:.2f}")
        console.print(table)
    counts = [f"{name} {count}" for name, count in report.found.most_common(_CLASSES_SHOWN)]
    counts += ["..."] * (len(report.found) > _CLASSES_SHOWN)
    console.out(f"Pictures: {report.pictures}")
    if report.is_live:
        console.out(f"Frames passed over to keep up: {report.dropped_frames}")
    console.out(f"Boxes: {report.found.total()}", *([f"({printable(', '.join(counts))})"] if counts else []))
    if report.unreadable:
        console.out(f"Unreadable files: {len(report.unreadable)} of {report.files}")
    console.out(f"Results: {printable(report.folder)}")


@contextlib.contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """Lets a run that is told to stop write the last frames of its video."""
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


@contextlib.contextmanager
def _importing_for_good() -> Iterator[None]:
    """Spares the garbage collector the objects that importing torch makes, which last as long as the process.

    It would walk them many times during the import, again during the run, and at exit: half a second in all.
    """
    if "torch" in sys.modules or not gc.isenabled():  # the process is another program's
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def run(arguments: argparse.Namespace) -> int:
    with _importing_for_good():  # the other commands need not load these
        import torch

        from ..data.pictures import configure_pillow
        from ..detection import Detector, detect

    configure_pillow()
    escape_unencodable_output()
    output, sides = _output(arguments), arguments.size
    settings = ("device", "half", "conf_thres", "iou_thres", "classes", "agnostic", "max_det")
    detector = Detector(
        arguments.weights,
        size=sides[0] if len(sides) == 1 else tuple(sides),
        dtype=arguments.dtype and getattr(torch, arguments.dtype),
        **{name: getattr(arguments, name) for name in settings},
    )
    errors, named = Console(stderr=True, highlight=False), 0
    columns = BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
    progress = Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal)
    latest: Report | None = None
    try:
        with _exiting_on_sigterm(), progress:
            task = progress.add_task("", total=None)

            def show(report: "Report") -> None:
                nonlocal named, latest
                for message in itertools.islice(report.unreadable.values(), named, None):
                    errors.out(f"yolo-kernels detect: {printable(message)}")
                latest, named, total = (
                    report,
                    len(report.unreadable),
                    None if report.is_live else report.files,
                )
                description = f"{report.pictures} pictures"
                progress.update(task, total=total, completed=report.files_done, description=description)

            saving = {"pictures": not arguments.no_pictures, "scores": arguments.save_conf}
            report = detect(detector, arguments.source, output, **saving, on_progress=show)
    except (KeyboardInterrupt, SystemExit):  # this is how a run on a live source ends
        if latest is not None:
            _summarise(latest, Console(highlight=False))
        raise
    for names in by_suffix(report.skipped):
        errors.out(f"yolo-kernels detect: skipped, as neither a picture nor a video: {printable(names)}")
    _summarise(report, Console(highlight=False))
    return 1 if report.unreadable else 0
