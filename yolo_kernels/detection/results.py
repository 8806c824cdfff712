"""Writes a run's annotated pictures, YOLO text and JSON, into a folder that held nothing before."""

import itertools
import json
import os
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np

from .detections import Detections
from .video import VideoWriter

_JPEG_QUALITY = 90


def _numbered(path: Path) -> Iterator[Path]:
    yield path
    yield from (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))


def _claim(wanted: Path) -> Path:
    """The first of `wanted`, `wanted-2`, ... that is new or empty. Of two runs at once, only one gets it."""
    wanted = wanted if wanted.name not in ("", "..") else wanted.resolve()
    wanted.parent.mkdir(parents=True, exist_ok=True)
    folders = _numbered(wanted)
    while True:
        folder = next(folders)
        try:
            folder.mkdir(exist_ok=True)
            if not any(folder.iterdir()):
                (folder / "labels").mkdir()
                return folder
        except FileExistsError:
            continue


def _names(files: Sequence[Path]) -> dict[Path, Path]:
    """Each file's path below the folder that they share, less its suffix, and numbered if two would clash."""
    paths = [Path(os.path.abspath(file)) for file in files]
    root = os.path.commonpath([path.parent for path in paths])
    stems = [path.relative_to(root).with_suffix("") for path in paths]
    reserved, used, names = {str(stem).casefold() for stem in stems}, set(), {}
    for file, stem in zip(files, stems, strict=True):
        for name in _numbered(stem):
            key = str(name).casefold()  # as some file systems do
            if key not in used and (name == stem or key not in reserved):
                break
        used.add(key)
        names[file] = name
    return names


class Results:
    """A context manager. On leaving it, even by an error, what was written so far is complete and valid."""

    def __init__(self, wanted: Path, files: Sequence[Path], pictures: bool, scores: bool) -> None:
        self.folder = _claim(wanted)
        self._names, self._pictures, self._scores = _names(files), pictures, scores
        self._video: VideoWriter | None = None
        self._separator = ""

    def __enter__(self) -> "Results":
        self._json = open(self.folder / "detections.json", "x", encoding="utf-8")
        self._json.write("[")
        return self

    def __exit__(self, *_: object) -> None:
        with self._json:
            self._json.write("\n]\n")
        self._finish_video()

    def add_picture(self, file: Path, found: Detections) -> None:
        name = self._names[file]
        self._describe(file, None, f"labels/{name.as_posix()}.txt", found)
        if self._pictures:
            with open(self._place(f"annotated/{name}.jpg"), "xb") as target:
                found.annotated().save(target, "JPEG", quality=_JPEG_QUALITY)

    def add_frame(self, file: Path, frame: int, frame_rate: Fraction, found: Detections) -> None:
        name = self._names[file]
        self._describe(file, frame, f"labels/{name.as_posix()}{file.suffix}/{frame:06d}.txt", found)
        if not self._pictures:
            return
        image = found.annotated()
        if frame == 0 or self._video is None:
            self._finish_video()
            self._video = VideoWriter(self._place(f"annotated/{name}.mp4"), frame_rate, image.size)
        self._video.write(np.asarray(image))

    def _finish_video(self) -> None:
        video, self._video = self._video, None
        if video is not None:
            video.close()

    def _place(self, name: str) -> Path:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _describe(self, file: Path, frame: int | None, labels: str, found: Detections) -> None:
        with open(self._place(labels), "x", encoding="utf-8") as target:
            target.write(found.yolo_text(self._scores))
        height, width = found.picture.shape[:2]
        entry = {"file": str(file), "frame": frame, "width": width, "height": height, "labels": labels}
        self._json.write(f"{self._separator}\n{json.dumps(entry | {'detections': found.records()})}")
        self._separator = ","
