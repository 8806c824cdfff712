"""Upstream's data YAML: the names of the classes, and where each split's pictures are."""

import glob
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..models.config import blame, spelled_by
from ..models.limits import MAX_CLASSES, check_total, whole_number
from .pictures import PICTURE_SUFFIXES
from .settings import read_settings

_LABEL_SUFFIXES = {".txt", ".xml"}
_YAML_NULLS = ("", "~", "null")
_MOST_FOLDERS = 16  # of a listed path that was made elsewhere
_LONGEST_LINE = 2**20


class DataFile:
    """A relative `path` starts at the file's folder or, failing that, at the working directory."""

    def __init__(self, path: str | Path, single_class: bool = False) -> None:
        self.path = Path(path)
        settings = read_settings(self.path)
        self._settings = {key: value for key, value in settings.items() if value not in _YAML_NULLS}
        with blame(self.path):
            self.listed_names = self._read_names()
            self.keypoint_values = self._read_keypoint_values()
        self.names = ["item"] if single_class else self.listed_names

    def pictures(self, split: str) -> list[Path]:
        """The pictures of a split, which is a folder, a text file that lists pictures, or a list of those."""
        pictures = set()
        for place in self._places(split):
            found = _pictures_in(place) if place.is_dir() else _listed_in(place, self._roots())
            if not found:
                raise ValueError(f"{self.path}: `{split}` names {place}, which has no pictures")
            pictures.update(found)
        return sorted(pictures)

    def other_files(self, split: str) -> list[Path]:
        """The files in a split's folders that are neither pictures nor labels, such as raw photos."""
        known = PICTURE_SUFFIXES | _LABEL_SUFFIXES
        paths = (path for place in self._places(split) for path in _contents(place))
        return sorted(path for path in paths if path.suffix.lower() not in known and not path.is_dir())

    def _places(self, split: str) -> list[Path]:
        entries = self._settings.get(split)
        if not entries:
            raise ValueError(f"{self.path}: there is no `{split}:` entry to say where the pictures are")
        return [self._locate(split, entry) for entry in (entries if isinstance(entries, list) else [entries])]

    def _roots(self) -> list[Path]:
        root = _as_path(self._settings.get("path", "."))
        return [self.path.absolute().parent / root, Path.cwd() / root]

    def _locate(self, split: str, entry: Any) -> Path:
        if not isinstance(entry, str) or not isinstance(self._settings.get("path", "."), str):
            raise ValueError(f"{self.path}: `path` must be a path, and `{split}` a path or a list of paths")
        # Roboflow writes ../train/images for a folder that lies beside the file.
        entries = _as_path(entry), _as_path(entry.removeprefix("../"))
        places = dict.fromkeys(root / option for root in self._roots() for option in entries)
        for place in places:
            if os.path.exists(place):
                return place
        raise ValueError(f"{self.path}: `{split}` is not at {' or '.join(map(str, places))}")

    def _read_names(self) -> list[str]:
        names, declared = self._settings.get("names"), self._settings.get("nc")
        if declared is not None:
            declared = whole_number(
                spelled_by(declared) if isinstance(declared, str) else declared, "`nc`", 1, MAX_CLASSES
            )
        if names is None:
            names = [str(index) for index in range(declared or 0)]
        if isinstance(names, dict):
            if missing := [index for index in range(len(names)) if str(index) not in names]:
                raise ValueError(f"`names` must count from 0, but has no class {missing[0]}")
            names = [names[str(index)] for index in range(len(names))]
        if not (names and isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise ValueError("`names` must list the classes, as in `names: [cat, dog]`")
        if "" in names:
            raise ValueError(f"`names` has no name for class {names.index('')}")
        if declared not in (None, len(names)):
            raise ValueError(f"`nc` is {declared}, but `names` has {len(names)} classes")
        check_total(len(names), "classes", MAX_CLASSES)
        return [name.strip() for name in names]

    def _read_keypoint_values(self) -> int:
        """In a pose data set, a line has a box and then `kpt_shape` values: 17 points of 3, for example."""
        shape = self._settings.get("kpt_shape", ["0", "0"])
        if not (isinstance(shape, list) and len(shape) == 2 and all(isinstance(n, str) for n in shape)):
            raise ValueError("`kpt_shape` must be the points and the values of each, as in `[17, 3]`")
        return math.prod(whole_number(spelled_by(n), "`kpt_shape`", 0, _LONGEST_LINE) for n in shape)


def _as_path(text: str) -> Path:
    return Path(os.path.expanduser(text.strip().replace("\\", "/")))


def _contents(folder: Path) -> Iterator[Path]:
    """Hidden files and folders are left out: macOS and Jupyter keep things there that look like pictures."""
    return (folder / name for name in glob.iglob("**/*", root_dir=folder, recursive=True))


def _pictures_in(folder: Path) -> list[Path]:
    return [path for path in _contents(folder) if path.suffix.lower() in PICTURE_SUFFIXES]


def _listed_in(file: Path, roots: list[Path]) -> list[Path]:
    """A line is a picture's path or, in VOC's ImageSets/Main, its name without the suffix."""
    voc_folder = file.absolute().parent.parent.parent / "JPEGImages"
    by_name = {path.stem: path for path in _pictures_in(voc_folder)} if "ImageSets" in file.parts else {}
    pictures = []
    for number, line in numbered_lines(file):
        places = _places_of(_as_path(line.strip('"')), file.parent, roots)
        picture = by_name.get(line) or next(filter(os.path.isfile, places), None)
        if picture is None:
            raise ValueError(f"{file}, line {number}: there is no picture {line[:200]!r}")
        pictures.append(picture)
    return pictures


def _places_of(listed: Path, list_folder: Path, roots: list[Path]) -> Iterator[Path]:
    """Where a listed picture may be, best first.

    A list may have been made elsewhere: CVAT writes `data/images/a.jpg` for `images/a.jpg`, and others a path
    of their own machine. So leading folders are dropped in turn. The picture's own folder always stays.
    """
    yield from (base / listed for base in (list_folder, Path.cwd(), *roots))
    for start in range(1, len(listed.parts) - 1)[-_MOST_FOLDERS:]:
        yield list_folder.joinpath(*listed.parts[start:])


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines of a text file that are not blank, each with its number."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE + 1), ""), 1):
            if "\ufffd" in line or "\0" in line:
                raise ValueError(f"{path}, line {number}: the file is not UTF-8 text; save it as UTF-8")
            if len(line) > _LONGEST_LINE:
                raise ValueError(
                    f"{path}, line {number}: it is longer than the limit of {_LONGEST_LINE:,} characters"
                )
            if not line.isspace():
                yield number, line.strip()
