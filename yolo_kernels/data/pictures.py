"""Finds pictures and videos, and reads pictures as a viewer shows them: (height, width, 3) RGB bytes."""

import glob
import os
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

PICTURE_SUFFIXES = frozenset(".avif .bmp .jfif .jp2 .jpeg .jpg .mpo .pgm .png .ppm .tif .tiff .webp".split())
VIDEO_SUFFIXES = frozenset(".asf .avi .gif .m4v .mkv .mov .mp4 .mpeg .mpg .ts .webm .wmv".split())

MOST_PIXELS = 16384**2  # above the 200 million of a phone's largest photos


class UnreadableError(ValueError):
    def __init__(self, path: str | os.PathLike[str], cause: object) -> None:
        super().__init__(f"cannot read {os.fspath(path)!r}: {cause}")


def allow_large_pictures() -> None:
    """For programs: moves Pillow's limit, which holds for the whole process, to `MOST_PIXELS`."""
    Image.MAX_IMAGE_PIXELS = MOST_PIXELS // 2  # it warns above this, and refuses twice as many
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)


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
