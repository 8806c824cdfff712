"""Runs a detector over files, and saves what it finds."""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..data.pictures import UnreadableError, find_files, is_video, read_picture
from .detections import Detections
from .detector import Detector
from .results import Results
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
    """With the share that is done of a video in progress."""
    pictures: int = 0
    """With the frames of videos."""
    found: Counter[str] = field(default_factory=Counter)
    """Boxes by class name."""
    unreadable: dict[Path, str] = field(default_factory=dict)
    """A message for each file that was skipped, or each video that broke off."""


def _process(
    detector: Detector, file: Path, results: Results, stopwatch: Stopwatch
) -> Iterator[tuple[Detections, float]]:
    """Gives each picture's detections once they are saved, with the share of the file that is done."""
    video = Video(file) if is_video(file) else None
    pictures = iter(video or map(read_picture, [file]))
    for frame in itertools.count():
        with stopwatch.stage("read"):
            picture = next(pictures, None)
        if picture is None:
            return
        found = detector(picture, stopwatch)
        with stopwatch.stage("draw and write"):
            if video:
                results.add_frame(file, frame, video.frame_rate, found)
            else:
                results.add_picture(file, found)
        yield found, min(1, (frame + 1) / video.length) if video else 1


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
    files, stopwatch = find_files(source), Stopwatch(detector.device)
    with Results(Path(output).expanduser(), files, pictures, scores) as results:
        report = Report(results.folder, len(files), stopwatch.seconds)
        for index, file in enumerate(files):
            try:
                for found, share in _process(detector, file, results, stopwatch):
                    report.pictures, report.files_done = report.pictures + 1, index + share
                    report.found.update(detector.names[label] for label in found.boxes[:, 5].int().tolist())
                    on_progress(report)
            except UnreadableError as error:
                report.unreadable[file] = str(error)
            report.files_done = index + 1
            on_progress(report)
    return report
