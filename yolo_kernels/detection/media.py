"""Finds and reads pictures and videos. Pixels are (height, width, 3) RGB bytes, as a viewer shows them."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

PICTURE_SUFFIXES = frozenset(".avif .bmp .jfif .jp2 .jpeg .jpg .mpo .pgm .png .ppm .tif .tiff .webp".split())
VIDEO_SUFFIXES = frozenset(".asf .avi .gif .m4v .mkv .mov .mp4 .mpeg .mpg .ts .webm .wmv".split())

_DEFAULT_FRAME_RATE = 30.0
_LEAST_SHARE_OF_FRAMES = 0.9  # some containers only estimate their length


class UnreadableError(ValueError):
    def __init__(self, path: str | os.PathLike[str], cause: object) -> None:
        super().__init__(f"cannot read {os.fspath(path)!r}: {cause}")


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def find_files(source: str | os.PathLike[str]) -> list[Path]:
    """The file itself, or the pictures and videos in a folder or among a glob's matches, sorted."""
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        found = [file for file in path.iterdir() if not file.name.startswith(".")]
    elif not (found := [Path(name) for name in glob.glob(str(path), recursive=True)]):
        raise FileNotFoundError(f"{str(path)!r} is not a file, a folder or a glob that matches anything")
    suffixes = PICTURE_SUFFIXES | VIDEO_SUFFIXES
    files = sorted({file for file in found if file.suffix.lower() in suffixes and not file.is_dir()})
    if not files:
        raise FileNotFoundError(f"{str(path)!r} has no pictures or videos. For subfolders, use 'FOLDER/**'")
    return files


def as_viewed(image: Image.Image) -> np.ndarray:
    """Turns the picture by its EXIF orientation, narrows 16 bits to 8, and lays transparency over white."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def read_picture(path: str | os.PathLike[str]) -> np.ndarray:
    """Raises a ValueError that names the file and the cause, if it is missing, foreign or cut short."""
    try:
        with Image.open(path) as image:
            return as_viewed(image)
    except Image.UnidentifiedImageError as error:
        raise UnreadableError(path, "it is not a picture in a known format") from error
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise UnreadableError(path, getattr(error, "strerror", None) or error) from error


def name_for_opencv(path: Path) -> str:
    """Absolute, or FFmpeg takes what precedes a colon for a protocol, and UTF-8, or OpenCV crashes."""
    return str(path.absolute()).encode().decode()


class Video:
    """Iterates once over a file's frames."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            name = name_for_opencv(path)
        except UnicodeEncodeError as error:
            raise UnreadableError(path, "a video's path must be valid UTF-8") from error
        self._capture = cv2.VideoCapture(name)
        rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.frame_rate = rate if rate > 0 else _DEFAULT_FRAME_RATE
        self.length = max(1, int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)))

    def __iter__(self) -> Iterator[np.ndarray]:
        count = 0
        try:
            while (frame := self._capture.read()[1]) is not None:
                count += 1
                yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
        finally:
            self._capture.release()
        if count == 0:
            raise UnreadableError(self.path, "it has no frame of video that can be decoded")
        if count < _LEAST_SHARE_OF_FRAMES * self.length - 1:
            raise UnreadableError(self.path, f"it ends after {count} of its {self.length} frames")
