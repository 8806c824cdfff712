"""Decodes no more of a JPEG file than a loader needs, through Pillow, straight into an array."""

import io
import math
import os
import struct
import weakref
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

_FRAMES = b"\xc0\xc1\xc2"  # baseline, extended and progressive
_SEGMENTS = _FRAMES + b"\xc4\xdb\xdd\xfe" + bytes(range(0xE0, 0xF0))  # and tables, comments and metadata
_METADATA, _SCAN = 0xE1, 0xDA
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
    at, has_metadata = _frame_header(content)
    depth, height, width, components = struct.unpack_from(">BHHB", content, at - 1)
    orientation = _orientation(content) if has_metadata else 1
    is_too_large = width * height > 2 * (Image.MAX_IMAGE_PIXELS or math.inf)  # Pillow's own limit
    if (
        depth != 8
        or components not in (1, 3)
        or is_too_large
        or not width * height
        or orientation not in _UPRIGHT
    ):
        return None
    most = max(width, height) / (_LEAST_SHRINKING * longer_side) if longer_side else 1
    reduction = next((each for each in _REDUCTIONS if each <= most and width % each == height % each == 0), 1)

    # The decoder stops after as many rows as the frame's header gives, and skips to the end of the file.
    rows = height // reduction
    if orientation == 1 and (needed := math.ceil(share * rows) + _SPARE_ROWS) < rows:
        rows = needed
        content = b"".join(
            [content[:at], (rows * reduction).to_bytes(2, "big"), memoryview(content)[at + 2 :]]
        )

    # Pillow keeps colour in four bytes a pixel. An image that maps our array saves repacking them.
    mode = "RGBX" if components == 3 else "L"
    stored = _empty(height // reduction, width // reduction, len(mode))
    mapped = Image.frombuffer(mode, (width // reduction, rows), stored, "raw", mode, 0, 1)
    mapped.frombytes(content, "jpeg", mode.removesuffix("X"), "", reduction, 0)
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


def _orientation(content: bytes) -> int | None:
    """None if XMP alone gives one, which some decoders follow and others do not."""
    image, exif = Image.open(io.BytesIO(content), formats=["JPEG"]), Image.Exif()
    exif.load(image.info.get("exif", b""))
    own = exif.get(ExifTags.Base.Orientation)
    has_other = own is None and image.getexif().get(ExifTags.Base.Orientation, 1) != 1
    return None if has_other else own or 1


def _frame_header(content: bytes) -> tuple[int, bool]:
    """Where the picture's height is, and whether there is EXIF or XMP. Pillow's own parser takes 30 µs.

    Each segment is 0xFF, a marker and a length. In a frame's, depth, height, width and components follow.
    """
    at, frames, has_metadata = 2, [], False
    while (marker := content[at + 1]) != _SCAN:
        if content[at] != 0xFF or marker not in _SEGMENTS:
            raise ValueError("it has an unusual segment, or bytes between two")
        frames += [at + 5] * (marker in _FRAMES)
        has_metadata |= marker == _METADATA
        at += 2 + max(int.from_bytes(content[at + 2 : at + 4], "big"), 2)
    [frame] = frames
    return frame, has_metadata
