"""Upstream's data YAML: the names of the classes, and where each split's pictures are."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from ..models.config import blame, spelled_by
from ..models.limits import MAX_CLASSES, check_total, whole_number
from .settings import read_settings

_PICTURE_SUFFIXES = {
    suffix
    for suffix, kind in Image.registered_extensions().items()
    if Image.MIME.get(kind, "").startswith("image/")
}
_YAML_NULLS = ("", "~", "null")
_LONGEST_LINE = 2**20


class DataFile:
    """A relative `path` starts at the file's folder or, failing that, at the working directory."""

    def __init__(self, path: str | Path, single_class: bool = False) -> None:
        self.path = Path(path)
        settings = read_settings(self.path)
        self._settings = {key: value for key, value in settings.items() if value not in _YAML_NULLS}
        with blame(self.path):
            self.listed_names = self._read_names()
        self.names = ["item"] if single_class else self.listed_names

    def pictures(self, split: str) -> list[Path]:
        """The pictures of a split, which is a folder, a text file that lists pictures, or a list of those."""
        entries = self._settings.get(split)
        if not entries:
            raise ValueError(f"{self.path}: there is no `{split}:` entry to say where the pictures are")
        pictures = set()
        for entry in entries if isinstance(entries, list) else [entries]:
            place = self._locate(split, entry)
            found = _in_folder(place) if place.is_dir() else _listed_in(place)
            if not found:
                raise ValueError(f"{self.path}: `{split}` names {place}, which has no pictures")
            pictures.update(found)
        return sorted(pictures)

    def _locate(self, split: str, entry: Any) -> Path:
        root = self._settings.get("path", ".")
        if not isinstance(entry, str) or not isinstance(root, str):
            raise ValueError(f"{self.path}: `path` must be a path, and `{split}` a path or a list of paths")
        # Roboflow writes ../train/images for a folder that lies beside the file.
        entries = _as_path(entry), _as_path(entry.removeprefix("../"))
        bases = self.path.absolute().parent, Path.cwd()
        places = dict.fromkeys(base / _as_path(root) / option for base in bases for option in entries)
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
        if not (names and isinstance(names, list) and all(name and isinstance(name, str) for name in names)):
            raise ValueError("`names` must list the classes, as in `names: [cat, dog]`")
        if declared not in (None, len(names)):
            raise ValueError(f"`nc` is {declared}, but `names` has {len(names)} classes")
        check_total(len(names), "classes", MAX_CLASSES)
        return [name.strip() for name in names]


def _as_path(text: str) -> Path:
    return Path(os.path.expanduser(text.strip().replace("\\", "/")))


def _in_folder(folder: Path) -> list[Path]:
    """Hidden files and folders are left out: macOS and Jupyter keep things there that look like pictures."""
    paths = (folder / name for name in glob.iglob("**/*", root_dir=folder, recursive=True))
    return [path for path in paths if path.suffix.lower() in _PICTURE_SUFFIXES]


def _listed_in(file: Path) -> list[Path]:
    """A line is a picture's path or, in VOC's ImageSets/Main, its name without the suffix."""
    voc_folder = file.absolute().parent.parent.parent / "JPEGImages"
    by_name = {path.stem: path for path in _in_folder(voc_folder)} if "ImageSets" in file.parts else {}
    pictures = []
    for number, line in numbered_lines(file):
        places = by_name.get(line), file.parent / _as_path(line), Path.cwd() / _as_path(line)
        picture = next((place for place in places if place and os.path.isfile(place)), None)
        if picture is None:
            raise ValueError(f"{file}, line {number}: there is no picture {line[:200]!r}")
        pictures.append(picture)
    return pictures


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
