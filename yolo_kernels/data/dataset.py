"""One split of a data set: its pictures, with labels that have been checked."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy

from ..ops import Canvas, Tile, warp_pictures
from ..reference.warp import Part
from ..terminal import listing, say, track
from ..text import by_suffix
from .data_file import DataFile
from .jpeg import decode_jpeg
from .labels import find_labels, read_labels
from .pictures import configure_pillow, read_pages

configure_pillow()  # on import, so that the loader's processes do it too


class _Checked(NamedTuple):
    size: tuple[int, int]
    labels: numpy.ndarray
    repairs: list[str]
    pixels: numpy.ndarray | None


class Split:
    """Reads every picture and label at once, so that a bad one stops the program before any work is done.

    For each picture, `sizes` has its width and height, and `labels` its rows as `read_labels` gives them.
    `scaled_sizes` has its size once the longer side is `image_size`.
    """

    def __init__(self, data: DataFile, name: str, image_size: int, cache: bool = False) -> None:
        self.names, self.image_size, self.paths = data.names, image_size, data.pictures(name)
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            pending = threads.map(lambda path: self._check(path, data, cache), self.paths)
            results = list(track(pending, f"Checking {name}", len(self.paths)))
        if faults := [result for result in results if isinstance(result, str)]:
            raise ValueError(f"{len(faults)} of the files in `{name}` cannot be used:{listing(faults)}")
        self.sizes, self.labels, repairs, self._cache = zip(*results, strict=True)
        self.scaled_sizes = [self._scaled_size(size) for size in self.sizes]
        self._yolo_labels = [_with_centres(labels) for labels in self.labels]

        boxes = sum(map(len, self.labels))
        if not boxes:
            raise ValueError(
                f"`{name}` has no labels. Those of {self.paths[0]} belong in a .txt or .xml file of the same "
                "name: beside it, under labels/ for images/, or under Annotations/ for JPEGImages/"
            )
        report = listing([repair for group in repairs for repair in group])
        say(f"{name}: {len(self.paths)} pictures, {boxes} boxes{report}")
        for names in by_suffix(data.other_files(name)):
            say(f"  skipped, as neither a picture nor its labels: {names}")

    def _check(self, path: Path, data: DataFile, cache: bool) -> _Checked | str:
        """What there is to know about a picture, or else what is wrong with it."""
        labels = numpy.empty((0, 5), numpy.float32)
        repairs = [f"{path}: has no label file, so it counts as background"]
        try:
            pixels, size, pages = _read(path, 1, self.image_size if cache else 1)
            if file := find_labels(path):
                labels, repairs = read_labels(file, data.listed_names, size, data.keypoint_values)
        except ValueError as error:
            return str(error)
        if pages > 1:
            repairs.append(f"{path}: has {pages} pages or frames, of which only the first is used")
        if len(self.names) == 1:
            labels[:, 0] = 0
        return _Checked(size, labels, repairs, _resized(pixels, *self._scaled_size(size)) if cache else None)

    def _scaled_size(self, size: tuple[int, int]) -> tuple[int, int]:
        width, height = (max(round(side * (self.image_size / max(size))), 1) for side in size)
        return width, height

    def __len__(self) -> int:
        return len(self.paths)

    def tile(self, index: int, left: int, top: int) -> Tile:
        """A picture at its scaled size. Unless it is cached, it is decoded if and when it comes into view."""
        (width, height), pixels = self.scaled_sizes[index], self._cache[index]
        source = functools.partial(self._decoded, index) if pixels is None else pixels
        return Tile(source, left, top, width, height, self._yolo_labels[index], None, True)

    def centred(self, index: int, width: int, height: int) -> Tile:
        """The tile for the middle of a canvas of this size."""
        own_width, own_height = self.scaled_sizes[index]
        return self.tile(index, (width - own_width) // 2, (height - own_height) // 2)

    def _decoded(self, index: int, part: Part) -> numpy.ndarray:
        return _read(self.paths[index], part.bottom / self.scaled_sizes[index][1], self.image_size)[0]


def _read(path: Path, share: float, longer_side: int) -> tuple[numpy.ndarray, tuple[int, int], int]:
    """The pixels, the picture's own size and its count of pages. `decode_jpeg` explains the arguments."""
    if decoded := decode_jpeg(path, share, longer_side):
        return *decoded, 1
    pixels, pages = next(read_pages(path))
    return pixels, (pixels.shape[1], pixels.shape[0]), pages


def _resized(pixels: numpy.ndarray, width: int, height: int) -> numpy.ndarray:
    resized = numpy.empty((height, width, 3), numpy.uint8)
    canvas = Canvas([Tile(pixels, 0, 0, width, height, area=True)], width, height)
    warp_pictures(canvas, resized.transpose(2, 0, 1))
    return resized


def _with_centres(labels: numpy.ndarray) -> numpy.ndarray:
    classes, low, high = labels[:, :1], labels[:, 1:3], labels[:, 3:]
    return numpy.concatenate([classes, (low + high) / 2, high - low], 1)
