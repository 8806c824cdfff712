"""Decodes no more of a JPEG file than a loader needs, through Pillow, straight into an array."""

import io
import math
import os
import weakref
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

_FRAME_MARKERS = b"\xc0\xc1\xc2"  # baseline, extended and progressive
_SPARE_ROWS = 6  # for the filters of chroma upsampling and of resizing
_REDUCTIONS = (8, 4, 2)
# The decoder's reduction is the first step of a resize by area. With this factor left for the second, the two
# differ from one resize of the whole picture by 0.2 to 0.5 of a level on average. With 2, it is up to 1.7.
_LEAST_SHRINKING = 3
_BLOCK_BYTES = 4_000_000  # NumPy gives a larger array huge pages, which are cheap to touch
_spare_blocks: deque[memoryview] = deque(maxlen=8)  # a mix-up of two mosaics

# By EXIF orientation, the view that shows the stored pixels upright.
_UPRIGHT: dict[int, Callable[[np.ndarray], np.ndarray]] = {
    1: lambda pixels: pixels,
    2: lambda pixels: pixels[:, ::-1],
    3: lambda pixels: pixels[::-1, ::-1],
    4: lambda pixels: pixels[::-1],
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: pixels.swapaxes(0, 1)[:, ::-1],
    7: lambda pixels: pixels.swapaxes(0, 1)[::-1, ::-1],
    8: lambda pixels: pixels.swapaxes(0, 1)[::-1],
}


class Decoded(NamedTuple):
    pixels: np.ndarray
    """(height, width, 3) RGB bytes, upright. They are a view, with strides of their own."""
    size: tuple[int, int]
    """The upright picture's width and height before any reduction."""


def read_jpeg(path: str | os.PathLike[str], share: float = 1.0) -> np.ndarray | None:
    """The pixels of `decode_jpeg` at full size."""
    decoded = decode_jpeg(path, share)
    return decoded.pixels if decoded else None


def decode_jpeg(path: str | os.PathLike[str], share: float = 1.0, longer_side: int = 0) -> Decoded | None:
    """None unless the file is an ordinary, whole JPEG in grey or colour. `pictures.read_pages` takes others.

    Args:
        share: Only this fraction of the rows, from the top, is needed. The others may hold anything.
        longer_side: The picture is going to be shrunk to this by area, so it may be decoded at 1/2 to 1/8.
    """
    try:
        with open(path, "rb", buffering=0) as file:
            if file.read(2) != b"\xff\xd8":
                return None
            file.seek(0)
            content = file.read()
        return _decode(content, share, longer_side)
    except Exception:  # the general reader fails in turn, and says why
        return None


def _decode(content: bytes, share: float, longer_side: int) -> Decoded | None:
    image = Image.open(io.BytesIO(content), formats=["JPEG"])
    (width, height), orientation = image.size, _orientation(image)
    if image.mode not in ("RGB", "L") or orientation not in _UPRIGHT:
        return None
    most = max(width, height) / (_LEAST_SHRINKING * longer_side) if longer_side else 1
    reduction = next((each for each in _REDUCTIONS if each <= most and width % each == height % each == 0), 1)

    # The decoder stops after as many rows as the frame's header gives, and skips to the end of the file.
    at = _height_offset(content)
    if content[at : at + 4] != height.to_bytes(2, "big") + width.to_bytes(2, "big"):
        return None
    rows = height // reduction
    if orientation == 1 and (needed := math.ceil(share * rows) + _SPARE_ROWS) < rows:
        rows = needed
        content = b"".join(
            [content[:at], (rows * reduction).to_bytes(2, "big"), memoryview(content)[at + 2 :]]
        )

    # Pillow keeps colour in four bytes a pixel. An image that maps our array saves repacking them.
    mode = "RGBX" if image.mode == "RGB" else "L"
    stored = _empty(height // reduction, width // reduction, len(mode))
    mapped = Image.frombuffer(mode, (width // reduction, rows), stored.data, "raw", mode, 0, 1)
    mapped.frombytes(content, "jpeg", image.mode, "", reduction, 0)
    if not mapped.readonly:  # it has made a copy of its own, and decoded into that
        return None
    pixels = stored[..., :3] if mode == "RGBX" else np.broadcast_to(stored, (*stored.shape[:2], 3))
    return Decoded(_UPRIGHT[orientation](pixels), (width, height) if orientation < 5 else (height, width))


def _empty(*shape: int) -> np.ndarray:
    """Bytes whose memory is used again once no view of them is left. Fresh pages add a fifth to decoding."""
    if math.prod(shape) > _BLOCK_BYTES:
        return np.empty(shape, np.uint8)
    try:
        block = _spare_blocks.pop()
    except IndexError:
        block = np.empty(_BLOCK_BYTES, np.uint8).data
    loan = np.frombuffer(block, np.uint8, math.prod(shape))  # every view of this has it as its base
    weakref.finalize(loan, _spare_blocks.append, block)
    return loan.reshape(shape)


def _orientation(image: Image.Image) -> int | None:
    """None if XMP alone gives one, which some decoders follow and others do not."""
    if not {"exif", "xmp"} & image.info.keys():
        return 1
    exif = Image.Exif()
    exif.load(image.info.get("exif", b""))
    own = exif.get(ExifTags.Base.Orientation)
    has_other = own is None and image.getexif().get(ExifTags.Base.Orientation, 1) != 1
    return None if has_other else own or 1


def _height_offset(content: bytes) -> int:
    """Each segment is 0xFF, a marker and a length. In the frame's, a depth and then the height follow."""
    at = 2
    while content[at] == 0xFF:
        if content[at + 1] in _FRAME_MARKERS:
            return at + 5
        at += 2 + int.from_bytes(content[at + 2 : at + 4], "big")
    raise ValueError("the segments are not back to back")
