"""Reads and writes videos, through PyAV. Frames are (height, width, 3) RGB bytes, as a player shows them."""

import contextlib
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from ..data.pictures import MOST_PIXELS, UnreadableError

_DEFAULT_FRAME_RATE = Fraction(30)
_LEAST_SHARE_OF_FRAMES = 0.9  # some containers only estimate their length
_FINEST_TIME_BASE = 65535  # of MPEG-4
_NO_FRAME = "it has no frame of video that can be decoded"
# Before release 19, a title that is not UTF-8 is an error unless PyAV is told otherwise.
_ANY_METADATA: Any = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}


def _name(path: Path) -> str:
    """Absolute, or FFmpeg takes what precedes a colon for a protocol."""
    return str(path.absolute())


class Video:
    """Iterates once over a file's frames."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._file = av.open(_name(path), **_ANY_METADATA)
        except av.FFmpegError as error:
            raise UnreadableError(
                path, error.strerror if isinstance(error, OSError) else _NO_FRAME
            ) from error
        stream = self._file.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            self._file.close()
            raise UnreadableError(path, _NO_FRAME)
        self._stream = stream
        stream.codec_context.options = {"max_pixels": str(MOST_PIXELS)}
        self.frame_rate = stream.average_rate or stream.guessed_rate or _DEFAULT_FRAME_RATE
        seconds = Fraction(self._file.duration or 0, av.time_base)
        self.length = max(1, stream.frames or round(seconds * self.frame_rate))

    def __iter__(self) -> Iterator[np.ndarray]:
        count = 0
        with self._file, contextlib.suppress(av.FFmpegError):  # the count tells whether the damage matters
            for frame in self._file.decode(self._stream):
                count += 1
                yield np.ascontiguousarray(
                    np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
                )
        if count == 0:
            raise UnreadableError(self.path, _NO_FRAME)
        if count < _LEAST_SHARE_OF_FRAMES * self.length - 1:
            raise UnreadableError(self.path, f"it ends after {count} of its {self.length} frames")


class VideoWriter:
    """An MPEG-4 file without sound. It is playable once it has been closed."""

    def __init__(self, path: Path, frame_rate: Fraction, size: tuple[int, int]) -> None:
        self._path, self._file = path, av.open(_name(path), "w")
        rate = 1 / (1 / min(frame_rate, Fraction(_FINEST_TIME_BASE))).limit_denominator(_FINEST_TIME_BASE)
        self._stream = self._file.add_stream("mpeg4", rate, {"qmax": "4"})
        self._stream.width, self._stream.height = size

    def write(self, pixels: np.ndarray | None) -> None:
        frame = None if pixels is None else av.VideoFrame.from_ndarray(pixels, "rgb24")
        try:
            self._file.mux(self._stream.encode(frame))
        except av.FFmpegError as error:
            raise OSError(f"cannot write the video {str(self._path)!r}: {error.strerror}") from error

    def close(self) -> None:
        with self._file:
            self.write(None)  # the frames that the encoder still holds
