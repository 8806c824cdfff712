"""One split of a data set: its pictures, with labels that have been checked."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy

from ..terminal import listing, say, track
from ..text import by_suffix
from .data_file import DataFile
from .labels import find_labels, read_labels
from .opencv import cv2
from .pictures import configure_pillow, read_pages

GREY = 114

configure_pillow()  # on import, so that the loader's processes do it too


class Sample(NamedTuple):
    pixels: numpy.ndarray
    """(height, width, 3) bytes of RGB."""
    labels: numpy.ndarray
    """Rows of class, left, top, right and bottom, in pixels."""


class _Checked(NamedTuple):
    size: tuple[int, int]
    labels: numpy.ndarray
    repairs: list[str]
    pixels: numpy.ndarray | None


class Split:
    """Reads every picture and label at once, so that a bad one stops the program before any work is done.

    For each picture, `sizes` has its width and height, and `labels` its rows as `read_labels` gives them.
    """

    def __init__(self, data: DataFile, name: str, image_size: int, cache: bool = False) -> None:
        self.names, self.image_size, self.paths = data.names, image_size, data.pictures(name)
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            pending = threads.map(lambda path: self._check(path, data, cache), self.paths)
            results = list(track(pending, f"Checking {name}", len(self.paths)))
        if faults := [result for result in results if isinstance(result, str)]:
            raise ValueError(f"{len(faults)} of the files in `{name}` cannot be used:{listing(faults)}")
        self.sizes, self.labels, repairs, self._cache = zip(*results, strict=True)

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
            pixels, pages = next(read_pages(path))
            size = pixels.shape[1], pixels.shape[0]
            if file := find_labels(path):
                labels, repairs = read_labels(file, data.listed_names, size, data.keypoint_values)
        except ValueError as error:
            return str(error)
        if pages > 1:
            repairs.append(f"{path}: has {pages} pages or frames, of which only the first is used")
        if len(self.names) == 1:
            labels[:, 0] = 0
        return _Checked(size, labels, repairs, self._scaled(pixels) if cache else None)

    def _scaled(self, pixels: numpy.ndarray) -> numpy.ndarray:
        scale = self.image_size / max(pixels.shape[:2])
        size = [max(round(side * scale), 1) for side in pixels.shape[1::-1]]
        return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Sample:
        """The picture, scaled so that its longer side is `image_size`."""
        if (pixels := self._cache[index]) is None:
            pixels = self._scaled(next(read_pages(self.paths[index]))[0])
        height, width = pixels.shape[:2]
        return Sample(pixels, self.labels[index] * (1, width, height, width, height))


def grey_canvas(height: int, width: int) -> numpy.ndarray:
    return numpy.full((height, width, 3), GREY, numpy.uint8)


def paste(sample: Sample, canvas: numpy.ndarray, left: int, top: int) -> numpy.ndarray:
    """Draw as much of the picture as fits on the canvas, and return the labels in the canvas's pixels."""
    visible = sample.pixels[max(-top, 0) : len(canvas) - top, max(-left, 0) : canvas.shape[1] - left]
    canvas[max(top, 0) :, max(left, 0) :][: visible.shape[0], : visible.shape[1]] = visible
    labels = numpy.add(sample.labels, (0, left, top, left, top))
    labels[:, 1:] = labels[:, 1:].clip(0, canvas.shape[1::-1] * 2)
    return labels


def paste_centred(sample: Sample, canvas: numpy.ndarray) -> tuple[numpy.ndarray, tuple[int, int]]:
    """Draw the picture in the middle of the canvas. Return the labels, and its left and top there."""
    top, left = ((canvas.shape[axis] - sample.pixels.shape[axis]) // 2 for axis in (0, 1))
    return paste(sample, canvas, left, top), (left, top)
