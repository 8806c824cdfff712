"""Finds the pictures and videos that a source names, and the files beside them that are neither."""

import glob
import os
import re
from pathlib import Path
from typing import NamedTuple

from ..data.pictures import PICTURE_SUFFIXES
from ..text import by_suffix
from .addresses import without_secrets

VIDEO_SUFFIXES = frozenset(
    ".264 .265 .3g2 .3gp .asf .avi .dav .dv .f4v .flv .gif .h264 .h265 .hevc .m2t .m2ts .m2v .m4v .mjpeg "
    ".mjpg .mkv .mov .mp4 .mpeg .mpg .mts .mxf .ogv .qt .rm .rmvb .ts .vob .webm .wmv .y4m".split()
)


class Sources(NamedTuple):
    files: list[Path]
    skipped: list[Path]
    """A folder's subfolders, and files that are not named like a picture or a video."""


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def find_sources(source: str | os.PathLike[str]) -> Sources:
    """The file itself, or what is in a folder or among a glob's matches, sorted."""
    path = Path(source).expanduser()
    if path.is_file():
        return Sources([path], [])
    if path.is_dir():
        found = {file for file in path.iterdir() if not file.name.startswith(".")}
    elif matches := glob.glob(str(path), recursive=True):
        found = {Path(name) for name in matches if not os.path.isdir(name)}
    else:
        is_like_url = re.search(r":.*[@=]", str(path), re.DOTALL)  # a mistyped one may hold a password
        name = without_secrets(str(path)) if is_like_url else str(path)
        raise FileNotFoundError(f"{name!r} is not a file, a folder or a glob that matches anything")
    suffixes = PICTURE_SUFFIXES | VIDEO_SUFFIXES
    files = {file for file in found if file.suffix.lower() in suffixes and not file.is_dir()}
    if not files:
        others = "".join(f"\n  {line}" for line in by_suffix(sorted(found)))
        raise FileNotFoundError(
            f"{str(path)!r} has no pictures or videos. For subfolders, use 'FOLDER/**'{others}"
        )
    return Sources(sorted(files), sorted(found - files))
