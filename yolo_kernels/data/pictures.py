"""Reads picture files through Pillow, as a viewer shows them: (height, width, 3) RGB bytes."""

import contextlib
import io
import os
import re
import sys
import warnings
from collections.abc import Generator
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps

from .pixels import as_viewed, narrowed

_HEIF_SUFFIXES = (".heic", ".heif", ".hif")
PICTURE_SUFFIXES = frozenset(
    ".apng .avif .bmp .dib .gif .ico .j2k .jfif .jp2 .jpe .jpeg .jpf .jpg .jpx .mpo .pbm .pcx .pfm .pgm .png "
    ".pnm .ppm .psd .qoi .sgi .tga .tif .tiff .webp".split()
).union(_HEIF_SUFFIXES)

MOST_PIXELS = 16384**2  # above the 200 million of a phone's largest photos

# In other formats, the further frames are previews, depth maps, layers or other sizes of the first.
_PAGED_FORMATS = ("TIFF", "GIF", "PNG", "WEBP", "AVIF")
_TIFF_SUBFILE_TYPE = 254
_TIFF_THUMBNAIL_OR_MASK = 0b101
_JPEG_PROGRESSIVE, _JPEG_SCAN, _JPEG_END = b"\xff\xc2", b"\xff\xda", b"\xff\xd9"
_JPEG_PADDINGS = bytes(16), b"\x55" * 16, b"\xaa" * 16


Source = str | os.PathLike[str] | bytes
"""A file's path, or its contents."""


class UnreadableError(ValueError):
    def __init__(self, path: Source, cause: object) -> None:
        name = f"these {len(path)} bytes" if isinstance(path, bytes) else repr(os.fspath(path))
        super().__init__(f"cannot read {name}: {cause}")


def _opened(path: Source) -> IO[bytes]:
    return io.BytesIO(path) if isinstance(path, bytes) else open(path, "rb")


def configure_pillow() -> None:
    """For programs, since it holds for the whole process: a limit of `MOST_PIXELS`, and HEIC if installed."""
    Image.MAX_IMAGE_PIXELS = MOST_PIXELS // 2  # it warns above this, and refuses twice as many
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    with contextlib.suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()


def read_picture(path: Source) -> np.ndarray:
    """Raises a ValueError that names the file and the cause, if it is not one whole picture."""
    with contextlib.closing(read_pages(path)) as pages:
        pixels, count = next(pages)
    if count > 1:
        raise UnreadableError(path, f"it has {count} pages or frames. `detect` takes them all, or pass one")
    return pixels


def read_pages(path: Source) -> Generator[tuple[np.ndarray, int], None, None]:
    """Each page of a TIFF stack or an animation, or the one of any other picture, with the count of pages."""
    try:
        with _opened(path) as file, Image.open(file) as image:
            pages = _page_numbers(image)
            for page in pages:
                yield _decode(image, page, path), len(pages)
    except Image.UnidentifiedImageError as error:
        raise UnreadableError(path, _why_unidentified(path)) from error
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise UnreadableError(path, getattr(error, "strerror", None) or error) from error


def _why_unidentified(path: Source) -> str:
    with _opened(path) as file:
        start = file.read(12)
    if start[4:] in (b"ftypheic", b"ftypheix", b"ftypmif1"):
        return "it is a HEIC photo. `pip install pillow-heif` to read it, or convert it to JPEG"
    if start.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return "it is a TIFF that is damaged, or has float colours or too many bands. Save it as 8-bit RGB"
    return "it is not a picture in a known format" if start else "it is empty, so it is not a picture"


def _page_numbers(image: Any) -> list[int]:
    if image.format not in _PAGED_FORMATS:
        return [image.tell()]
    pages = list(range(getattr(image, "n_frames", 1)))
    for page in pages.copy() if image.format == "TIFF" else ():
        image.seek(page)
        if image.tag_v2.get(_TIFF_SUBFILE_TYPE, 0) & _TIFF_THUMBNAIL_OR_MASK:
            pages.remove(page)
    if not pages:
        raise ValueError("only its thumbnail can be decoded, as in a camera's raw file. Export it as JPEG")
    return pages


def _decode(image: Any, page: int, path: Source) -> np.ndarray:
    image.seek(page)
    if any(re.fullmatch(r"RGB[AX]?;16[BLN]", _raw_mode(tile)) for tile in image.tile):
        image = _narrowed_colour(image, page, path)
    try:
        return as_viewed(image)
    except OSError:
        if image.format != "JPEG" or (pixels := _without_end_marker(image, path)) is None:
            raise
        return pixels


def _raw_mode(tile: Any) -> str:
    """How Pillow unpacks a tile's bytes, such as "RGB;16B" for big-endian 16-bit colour."""
    _decoder, _extent, _offset, arguments = tile
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _narrowed_colour(image: Image.Image, page: int, path: Source) -> Image.Image:
    """Pillow keeps the high byte of 16-bit colour, which leaves a 12-bit picture black.

    Decoding again with the opposite byte order gives the low byte.
    """
    high = np.asarray(ImageOps.exif_transpose(image))[..., :3]
    if high.max() >= 64:  # it uses more than 14 bits
        return image
    with _opened(path) as file, Image.open(file) as again:
        again.seek(page)
        again.tile = [_byte_swapped(tile) for tile in again.tile]
        low = np.asarray(ImageOps.exif_transpose(again))[..., :3]
    return Image.fromarray(narrowed(high.astype(np.uint16) << 8 | low))


def _byte_swapped(tile: Any) -> Any:
    mode, (*place, arguments) = _raw_mode(tile), tile
    is_big = mode.endswith("B") or (mode.endswith("N") and sys.byteorder == "big")
    swapped = mode[:-1] + ("L" if is_big else "B")
    fields = [*place, (swapped, *arguments[1:]) if isinstance(arguments, tuple) else swapped]
    return getattr(tile, "_make", tuple)(fields)  # a tile is a named tuple since Pillow 11


def _without_end_marker(image: Image.Image, path: Source) -> np.ndarray | None:
    """The pixels of a JPEG that lacks only its closing marker, or None if pixels are missing too.

    The decoder reads a few bytes ahead, so it needs padding. If every pixel is there, the padding's value
    makes no difference. Adding the marker is not enough: the decoder would paint what is missing grey.
    """
    with _opened(path) as file:
        content, end = file.read().removesuffix(b"\xff"), b""
    if image.info.get("progressive"):  # it is decoded only once the marker has come
        if _finished_coefficients(content) < 64 * len(image.getbands()):
            return None
        end = _JPEG_END
    try:
        first, *others = (as_viewed(Image.open(io.BytesIO(content + each + end))) for each in _JPEG_PADDINGS)
    except OSError:
        return None
    return first if all(np.array_equal(first, other) for other in others) else None


def _finished_coefficients(content: bytes) -> int:
    """How many DCT coefficients, over all components, a progressive JPEG's scans give to their last bit."""
    total = 0
    for scan in content.rpartition(_JPEG_PROGRESSIVE)[2].split(_JPEG_SCAN)[1:]:
        if 0 < (length := int.from_bytes(scan[:2], "big")) <= len(scan):
            components, (first, last, bits) = scan[2], scan[length - 3 : length]
            total += 0 if bits & 0xF else components * (last - first + 1)
    return total
