"""Runs a detector over files or a live source, and saves what it finds."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ..data.pictures import UnreadableError, read_pages
from .addresses import address_of
from .detections import Detections
from .detector import Detector
from .results import Results
from .sources import find_sources, is_video
from .timing import Stopwatch

if TYPE_CHECKING:
    from .video import Video


@dataclass
class Report:
    """How a run went, or is going."""

    folder: Path
    """Where the results are."""
    files: int
    seconds: dict[str, float]
    """The total for each stage."""
    files_done: float = 0
    """With the fraction that is done of a video in progress."""
    pictures: int = 0
    """With the frames of videos."""
    found: Counter[str] = field(default_factory=Counter)
    """Boxes by class name."""
    unreadable: dict[Path | str, str] = field(default_factory=dict)
    """A message for each picture, video or stream that could not be read, or not to its end."""
    skipped: list[Path] = field(default_factory=list)
    """Subfolders, and files that are not named like a picture or a video."""
    is_live: bool = False
    """Whether the source is a camera or a stream with no known end."""
    dropped_frames: int = 0
    """Those of a live source that were passed over, to keep up with it."""


Steps = Iterator[tuple[Detections, float]]
"""Each picture's or frame's detections once they are saved, with the fraction of the file that is done."""


def _process_frames(detector: Detector, video: "Video", results: Results, stopwatch: Stopwatch) -> Steps:
    for frame in stopwatch.each("read", video):
        found = detector(frame.pixels, stopwatch)
        with stopwatch.stage("draw and write"):
            results.add_frame(video, frame, found)
        yield found, min(1, float(frame.time / video.seconds)) if video.seconds else 0


def _process_video(detector: Detector, file: Path, results: Results, stopwatch: Stopwatch) -> Steps:
    from .video import Video  # a run on pictures need not load PyAV

    yield from _process_frames(detector, Video(file), results, stopwatch)


def _process_picture(detector: Detector, file: Path, results: Results, stopwatch: Stopwatch) -> Steps:
    for index, (pixels, pages) in enumerate(stopwatch.each("read", read_pages(file))):
        found = detector(pixels, stopwatch)
        with stopwatch.stage("draw and write"):
            results.add_picture(file, index if pages > 1 else None, found)
        yield found, (index + 1) / pages


def _follow(
    steps: Steps, name: Path | str, results: Results, report: Report, on_progress: Callable[[Report], object]
) -> None:
    """Takes one file or stream to its end."""
    earlier = report.files_done
    try:
        for found, done in steps:
            report.pictures, report.files_done = report.pictures + 1, earlier + done
            report.found.update(found.names[label] for label in found.boxes[:, 5].int().tolist())
            on_progress(report)
    except UnreadableError as error:
        report.unreadable[name] = str(error)
    finally:
        results.finish_video()
    report.files_done = earlier + 1
    on_progress(report)


def detect(
    detector: Detector,
    source: str | int | os.PathLike[str],
    output: str | os.PathLike[str] = "runs/detect",
    *,
    pictures: bool = True,
    scores: bool = False,
    on_progress: Callable[[Report], object] = lambda report: None,
) -> Report:
    """Detect in a picture, a video, a folder, a glob's matches, a camera or a stream.

    Unreadable files are listed and skipped. A live source is read until it ends or an exception, such as
    Ctrl-C or one from `on_progress`, stops the run. The results so far are kept either way.

    Args:
        detector: The model and its settings.
        source: The file, folder, glob, URL, or camera's number.
        output: The folder for the results. If it holds anything, `output-2` is used, and so on.
        pictures: Also save annotated pictures and videos.
        scores: End each line of YOLO text with the box's score.
        on_progress: Called after each picture and each file.
    """
    folder, stopwatch = Path(output).expanduser(), Stopwatch(detector.device)
    if (address := address_of(source)) is None:
        files, skipped = find_sources(source)  # type: ignore[arg-type]
        results = Results(folder, files, pictures, scores)
        report = Report(results.folder, len(files), stopwatch.seconds, skipped=skipped)
        for file in files:
            process = _process_video if is_video(file) else _process_picture
            _follow(process(detector, file, results, stopwatch), file, results, report, on_progress)
        return report

    from .stream import Stream

    with contextlib.closing(Stream(address)) as stream:
        results = Results(folder, [stream.path], pictures, scores)
        report = Report(results.folder, 1, stopwatch.seconds, is_live=stream.is_live)

        def note(report: Report) -> None:
            report.dropped_frames = stream.skipped
            on_progress(report)

        _follow(_process_frames(detector, stream, results, stopwatch), stream.title, results, report, note)
    return report
