"""Finds and reads a picture's labels, in YOLO text or VOC XML."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy

from ..models.config import blame
from ..models.limits import check_total
from .data_file import numbered_lines

_LABEL_FOLDERS = {"images": "labels", "JPEGImages": "Annotations"}
_VOC_CORNERS = ("xmin", "ymin", "xmax", "ymax")
# As fractions of the picture: what rounding explains, and what a careless drag of the mouse does.
_ROUNDING = 1e-4
_OVERSHOOT = 0.05
_KEYPOINT_ADVICE = ". If these are a box and its keypoints, give the data file their `kpt_shape`"
_MOST_BYTES = 16 * 2**20
_MOST_BOXES = 100_000


def find_labels(picture: Path) -> Path | None:
    """The label file: under `labels` for `images` or `Annotations` for `JPEGImages`, else alongside."""
    parts, places = picture.parts, [picture]
    for index, part in enumerate(parts[:-1]):
        if part in _LABEL_FOLDERS:
            places = [Path(*parts[:index], _LABEL_FOLDERS[part], *parts[index + 1 :]), picture]
    files = (place.with_suffix(suffix) for place in places for suffix in (".txt", ".xml", ".TXT", ".XML"))
    return next((file for file in files if file.is_file()), None)


def read_labels(
    path: Path, names: Sequence[str], size: tuple[int, int], keypoint_values: int = 0
) -> tuple[numpy.ndarray, list[str]]:
    """Rows of class, left, top, right and bottom, as fractions of the picture, and a list of the repairs.

    `size` is the picture's width and height as it is viewed. In a pose data set, `keypoint_values` numbers
    follow each box, and are left out.

    Raises:
        ValueError: A label is beyond repair. The message has the file, the line and the cause.
    """
    with blame(path):
        check_total(path.stat().st_size, "bytes", _MOST_BYTES)
    boxes = _Boxes(path)
    if path.suffix.lower() == ".xml":
        _read_voc(boxes, names, size)
    else:
        _read_yolo(boxes, len(names), keypoint_values)
    return numpy.array(list(boxes.rows), numpy.float32).reshape(-1, 5), boxes.repairs


class _Boxes:
    """Collects the boxes of one file, and knows which line is being read."""

    def __init__(self, path: Path) -> None:
        self.path, self.line, self.count = path, 1, 0
        self.rows: dict[tuple[float, ...], int] = {}
        self.repairs: list[str] = []

    @contextlib.contextmanager
    def at(self, line: int) -> Iterator[None]:
        self.line = line
        try:
            yield
        except ValueError as error:
            raise ValueError(f"{self.path}, line {line}: {error}") from None

    def report(self, repair: str) -> None:
        self.repairs.append(f"{self.path}, line {self.line}: {repair}")

    def add(self, category: int, corners: Sequence[float]) -> None:
        self.count += 1
        check_total(self.count, "boxes", _MOST_BOXES)
        if corners[2] < corners[0] or corners[3] < corners[1]:
            raise ValueError("the box has a negative width or height")
        left, top, right, bottom = clipped = [min(max(corner, 0.0), 1.0) for corner in corners]
        row = (category, *clipped)
        if left == right or top == bottom:
            self.report("dropped a box that has no area inside the picture")
        elif row in self.rows:
            self.report(f"dropped a repeat of line {self.rows[row]}")
        else:
            if math.dist(corners, clipped) > _ROUNDING:
                self.report("clipped the box to the picture")
            self.rows[row] = self.line


def _number(text: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(value := float(text)):
            return value
    advice = "; write decimals with a point, and put spaces between values" if "," in text else ""
    raise ValueError(f"{text[:40]!r} is not a finite number{advice}")


def _is_inside(fraction: float) -> bool:
    return -_OVERSHOOT <= fraction <= 1 + _OVERSHOOT


def _read_yolo(boxes: _Boxes, classes: int, keypoint_values: int) -> None:
    for number, line in numbered_lines(boxes.path):
        with boxes.at(number):
            category, *values = map(_number, line.split())
            if keypoint_values and len(values) not in (4, 4 + keypoint_values):
                raise ValueError(f"`kpt_shape` asks for {5 + keypoint_values} values, not {1 + len(values)}")
            values = values[:4] if keypoint_values else values
            advice = _KEYPOINT_ADVICE if len(values) > 5 else ""
            if len(values) < 4 or len(values) % 2:
                raise ValueError(
                    f"expected `class x y w h` or a polygon, but found {1 + len(values)} values{advice}"
                )
            if category != int(category) or not 0 <= category < classes:
                raise ValueError(f"the class is {category:g}, not a whole number from 0 to {classes - 1}")
            if outside := [value for value in values if not _is_inside(value)]:
                raise ValueError(
                    f"{outside[0]:g} is not from 0 to 1, as a fraction of the picture must be{advice}"
                )
            if len(values) == 4:
                x, y, width, height = values
                corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
            else:
                _check_polygon(values)
                corners = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
                boxes.report("replaced a polygon by the box around it")
            boxes.add(int(category), corners)


def _check_polygon(values: list[float]) -> None:
    """Refuses a box that is followed by three or more keypoints, each an x, a y and a flag of 0 or 1."""
    points = values[4:]
    xs, ys, flags = points[::3], points[1::3], points[2::3]
    if len(points) % 3 == 0 and len(flags) >= 3 and set(flags) <= {0, 1} and not {*xs, *ys} <= {0, 1}:
        raise ValueError(f"every third value is 0 or 1, unlike a polygon's{_KEYPOINT_ADVICE}")


def _text(element: Any, *tags: str, default: str | None = None) -> str:
    text = (element.findtext("/".join(f"{{*}}{tag}" for tag in tags)) or "").strip() or default
    if text is None:
        raise ValueError(f"the object has no <{tags[-1]}>")
    return text


def _read_voc(boxes: _Boxes, names: Sequence[str], size: tuple[int, int]) -> None:
    try:
        from lxml import etree
    except ModuleNotFoundError:
        raise ValueError(f"{boxes.path}: VOC labels need lxml: pip install lxml") from None

    try:
        parser = etree.XMLParser(resolve_entities=False, remove_comments=True)
        root = etree.fromstring(boxes.path.read_bytes(), parser)
    except etree.XMLSyntaxError as error:
        raise ValueError(f"{boxes.path}, line {error.lineno or 1}: not valid XML: {error.msg}") from None

    with boxes.at(next(root.iterfind("{*}size"), root).sourceline):
        if (tag := etree.QName(root).localname) != "annotation":
            raise ValueError(f"VOC XML starts with <annotation>, not <{tag}>")
        # The file's own size keeps the boxes right if the picture was resized after it was labelled.
        width, height = (_number(_text(root, "size", side, default="0")) for side in ("width", "height"))
        if min(width, height) <= 0:
            width, height = size
        elif width != height and (height, width) == size:
            raise ValueError(
                f"the labels are for a picture of {width:g} x {height:g}, but it is {size[0]} x {size[1]} "
                "as viewed; it was labelled without its rotation"
            )

    for element in root.iterfind("{*}object"):
        with boxes.at(element.sourceline):
            if (name := _text(element, "name")) not in names:
                raise ValueError(f"the class {name!r} is not among the data file's names")
            pixels = [_number(_text(element, "bndbox", corner)) for corner in _VOC_CORNERS]
            corners = [pixel / side for pixel, side in zip(pixels, (width, height) * 2, strict=True)]
            if not all(map(_is_inside, corners)):
                raise ValueError(f"the box reaches far outside the picture of {width:g} x {height:g}")
            if _text(element, "difficult", default="0") == "1":
                boxes.report("dropped a box that is marked as difficult")
            else:
                boxes.add(names.index(name), corners)
