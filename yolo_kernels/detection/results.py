"""Writes a run's annotated pictures, YOLO text and JSON, into a folder that held nothing before."""

import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..files import GrowingFile, writing
from .detections import Detections

if TYPE_CHECKING:
    from .video import Frame, Video, VideoWriter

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
    """Each file is always valid, so whatever stops a run leaves its results so far."""

    def __init__(self, wanted: Path, files: Sequence[Path], pictures: bool, scores: bool) -> None:
        self.folder = _claim(wanted)
        self._names, self._pictures, self._scores = _names(files), pictures, scores
        self._video: VideoWriter | None = None
        self._json, self._separator = GrowingFile(self.folder / "detections.json", ending=b"\n]\n"), ""
        self._json.append(b"[")

    def add_picture(self, file: Path, page: int | None, found: Detections) -> None:
        """`page` counts from 0 in a file that has several."""
        if self._pictures:
            with writing(self.folder / f"annotated/{self._name(file, page)}.jpg") as target:
                found.annotated().save(target, "JPEG", quality=_JPEG_QUALITY)
        self._record(file, str(file), page, found)

    def add_frame(self, video: "Video", frame: "Frame", found: Detections) -> None:
        if self._pictures:
            image = found.annotated()
            if self._video is None:
                from .video import VideoWriter  # a run on pictures need not load PyAV

                path = self.folder / f"annotated/{self._name(video.path, None)}.mp4"
                self._video = VideoWriter(path, video, image.size)
            self._video.write(frame._replace(pixels=np.asarray(image)))
        self._record(video.path, video.title, frame.number, found)

    def finish_video(self) -> None:
        video, self._video = self._video, None
        if video is not None:
            video.close()

    def _name(self, file: Path, frame: int | None) -> str:
        name = self._names[file].as_posix()
        return name if frame is None else f"{name}{file.suffix}/{frame:06d}"

    def _record(self, file: Path, title: str, frame: int | None, found: Detections) -> None:
        labels = f"labels/{self._name(file, frame)}.txt"
        with writing(self.folder / labels, "w") as target:
            target.write(found.yolo_text(self._scores))
        height, width = found.picture.shape[:2]
        entry = {"file": title, "frame": frame, "width": width, "height": height, "labels": labels}
        text = json.dumps(entry | {"detections": found.records()})
        self._json.append(f"{self._separator}\n{text}".encode())
        self._separator = ","
