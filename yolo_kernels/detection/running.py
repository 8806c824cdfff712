"""Runs a detector over files, and saves what it finds."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..data.pictures import UnreadableError, read_pages
from .detections import Detections
from .detector import Detector
from .results import Results
from .sources import find_sources, is_video
from .timing import Stopwatch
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
    unreadable: dict[Path, str] = field(default_factory=dict)
    """A message for each picture or video that could not be read, or not to its end."""
    skipped: list[Path] = field(default_factory=list)
    """Subfolders, and files that are not named like a picture or a video."""


def _process_video(
    detector: Detector, file: Path, results: Results, stopwatch: Stopwatch
) -> Iterator[tuple[Detections, float]]:
    """Gives each frame's detections once they are saved, with the fraction of the file that is done."""
    video = Video(file)
    for index, frame in enumerate(stopwatch.each("read", video)):
        found = detector(frame.pixels, stopwatch)
        with stopwatch.stage("draw and write"):
            results.add_frame(video, index, frame, found)
        yield found, min(1, float(frame.time / video.seconds)) if video.seconds else 0


def _process_picture(
    detector: Detector, file: Path, results: Results, stopwatch: Stopwatch
) -> Iterator[tuple[Detections, float]]:
    for index, (pixels, pages) in enumerate(stopwatch.each("read", read_pages(file))):
        found = detector(pixels, stopwatch)
        with stopwatch.stage("draw and write"):
            results.add_picture(file, index if pages > 1 else None, found)
        yield found, (index + 1) / pages


def detect(
    detector: Detector,
    source: str | os.PathLike[str],
    output: str | os.PathLike[str] = "runs/detect",
    *,
    pictures: bool = True,
    scores: bool = False,
    on_progress: Callable[[Report], object] = lambda report: None,
) -> Report:
    """Detect in a picture, a video, a folder or a glob's matches. Unreadable files are listed and skipped.

    Args:
        detector: The model and its settings.
        source: The file, folder or glob.
        output: The folder for the results. If it holds anything, `output-2` is used, and so on.
        pictures: Also save annotated pictures and videos.
        scores: End each line of YOLO text with the box's score.
        on_progress: Called after each picture and each file.
    """
    (files, skipped), stopwatch = find_sources(source), Stopwatch(detector.device)
    results = Results(Path(output).expanduser(), files, pictures, scores)
    report = Report(results.folder, len(files), stopwatch.seconds, skipped=skipped)
    for index, file in enumerate(files):
        process = _process_video if is_video(file) else _process_picture
        try:
            for found, done in process(detector, file, results, stopwatch):
                report.pictures, report.files_done = report.pictures + 1, index + done
                report.found.update(detector.names[label] for label in found.boxes[:, 5].int().tolist())
                on_progress(report)
        except UnreadableError as error:
            report.unreadable[file] = str(error)
        finally:
            results.finish_video()
        report.files_done = index + 1
        on_progress(report)
    return report
