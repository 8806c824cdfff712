"""Find objects in a picture, a video, a folder or a glob's matches."""

import argparse
import contextlib
import itertools
import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table

from ..text import by_suffix, escape_unencodable_output, printable

if TYPE_CHECKING:
    from ..detection import Report

_CLASSES_SHOWN = 8


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--weights", required=True, metavar="FILE", help="a checkpoint, such as yolov5n.pt")
    add("--source", required=True, metavar="PATH", help="a picture, a video, a folder or a quoted glob")
    add("--output", default="runs/detect", metavar="FOLDER", help="numbered if in use (default: %(default)s)")
    add("--size", type=int, default=640, help="the longer side of the model's input (default: %(default)s)")
    add("--conf-thres", type=float, default=0.25, help="keep scores above this (default: %(default)s)")
    add("--iou-thres", type=float, default=0.45, help="suppress overlaps above this (default: %(default)s)")
    add("--max-det", type=int, default=1000, help="the most boxes per picture (default: %(default)s)")
    add("--classes", nargs="+", metavar="CLASS", help="names or numbers of the classes to keep")
    add("--agnostic", action="store_true", help="let boxes of different classes suppress each other")
    add("--device", help="such as cpu or cuda:1 (default: cuda if there is a GPU)")
    add("--half", action="store_true", help="run the model in float16")
    add("--save-conf", action="store_true", help="end each line of YOLO text with the score")
    add("--no-pictures", action="store_true", help="write only text and JSON")
    parser.epilog = "The exit status is 1 if a file was unreadable, and 2 if the run could not go on."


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


def run(arguments: argparse.Namespace) -> int:
    from ..data.pictures import configure_pillow  # the other commands need not load Pillow and PyAV
    from ..detection import Detector, detect

    configure_pillow()
    escape_unencodable_output()
    settings = ("size", "device", "half", "conf_thres", "iou_thres", "classes", "agnostic", "max_det")
    detector = Detector(arguments.weights, **{name: getattr(arguments, name) for name in settings})
    errors, named = Console(stderr=True, highlight=False), 0
    columns = BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
    progress = Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal)
    with _exiting_on_sigterm(), progress:
        task = progress.add_task("", total=None)

        def show(report: "Report") -> None:
            nonlocal named
            for message in itertools.islice(report.unreadable.values(), named, None):
                errors.out(f"yolo-kernels detect: {printable(message)}")
            named, description = len(report.unreadable), f"{report.pictures} pictures"
            progress.update(task, total=report.files, completed=report.files_done, description=description)

        saving = {"pictures": not arguments.no_pictures, "scores": arguments.save_conf}
        report = detect(detector, arguments.source, arguments.output, **saving, on_progress=show)
    for names in by_suffix(report.skipped):
        errors.out(f"yolo-kernels detect: skipped, as neither a picture nor a video: {printable(names)}")
    _summarise(report, Console(highlight=False))
    return 1 if report.unreadable else 0
