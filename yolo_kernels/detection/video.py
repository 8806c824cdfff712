"""Reads and writes videos, through PyAV. Frames are (height, width, 3) RGB bytes, as a player shows them."""

import contextlib
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import av
import numpy as np

from ..data.pictures import MOST_PIXELS, UnreadableError
from ..files import GrowingFile, writing

_DEFAULT_FRAME_RATE = Fraction(30)
_LONGEST_PAUSE = 3600  # seconds between two frames; more is a jump of the recorder's clock
FINEST_TIME_BASE = Fraction(1, 60000)  # MPEG-4 allows 1 / 65535, but this one suits the usual rates
_NO_FRAME = "it has no frame of video that can be decoded"
# Before release 19, a title that is not UTF-8 is an error unless PyAV is told otherwise.
ANY_METADATA: Any = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
# A fragmented MP4 has an index for each group of frames, so it is playable at every stage of its growth.
_FRAGMENTED = {"movflags": "frag_keyframe+delay_moov+default_base_moof", "flush_packets": "1"}


class Frame(NamedTuple):
    pixels: np.ndarray
    time: Fraction
    """In seconds from the first frame."""
    duration: Fraction
    number: int = 0
    """Counts all of the source's frames from 0, those that were skipped too."""


class Decoded(NamedTuple):
    """A `Frame` whose pixels are still in the codec's format."""

    frame: av.VideoFrame
    time: Fraction
    duration: Fraction
    number: int

    def as_shown(self) -> Frame:
        pixels = np.rot90(self.frame.to_ndarray(format="rgb24"), round(self.frame.rotation / 90))
        return Frame(np.ascontiguousarray(pixels), self.time, self.duration, self.number)


def _fraction(ratio: Any, default: Fraction) -> Fraction:
    """PyAV gives a ratio as a Fraction or None, and from release 19 as its own type, false if unknown."""
    return Fraction(ratio.numerator, ratio.denominator) if ratio else default


def _open(path: Path) -> Any:
    """By its absolute path, or FFmpeg takes what precedes a colon for a protocol."""
    return av.open(str(path.absolute()), **ANY_METADATA)


class Video:
    """Iterates once over a file's frames. After the last, it raises if the file was cut short or damaged."""

    def __init__(self, path: Path) -> None:
        self.path, self.title = path, str(path)
        """The first names the results, and the second stands in messages."""
        try:
            file = _open(path)
        except av.FFmpegError as error:
            raise UnreadableError(
                path, error.strerror if isinstance(error, OSError) else _NO_FRAME
            ) from error
        self._begin(file)

    def _begin(self, file: Any) -> None:
        self._file, stream = file, file.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            file.close()
            raise UnreadableError(self.title, _NO_FRAME)
        self._stream = stream
        stream.codec_context.options = {"max_pixels": str(MOST_PIXELS)}
        self.frame_rate = _fraction(stream.average_rate or stream.guessed_rate, _DEFAULT_FRAME_RATE)
        self.time_base: Fraction = _fraction(stream.time_base, FINEST_TIME_BASE)
        self.pixel_aspect = _fraction(stream.sample_aspect_ratio, Fraction(1))
        self.seconds: Fraction = self._declared_seconds()
        self._reached, self._longest_step, self._damaged = Fraction(0), Fraction(0), 0
        self._last: Decoded | None = None
        self._read_error: av.FFmpegError | None = None

    def _declared_seconds(self) -> Fraction:
        """The length that the header claims for the longest stream, or 0 if there is only a guess."""
        if self._file.format.flags & av.format.Flags.no_timestamps.value:
            return Fraction(0)
        if self._file.format.name == "avi":  # FFmpeg shortens the duration of an AVI to suit its size
            return self._stream.frames * self.time_base
        return Fraction(self._file.duration or 0, av.time_base)

    def _decoded(self) -> Iterator[av.VideoFrame]:
        """Goes on past a damaged packet, as a player does, and notes how far the packets of any stream go."""
        has_begun = False  # a recording may start in the middle of a group of frames
        try:
            for packet in self._file.demux():
                if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    self._reached = max(self._reached, (stamp + (packet.duration or 0)) * packet.time_base)
                if packet.stream.index == self._stream.index:
                    try:
                        frames = packet.decode()
                    except av.FFmpegError:
                        frames, self._damaged = [], self._damaged + has_begun
                    has_begun = has_begun or bool(frames)
                    yield from frames
        except av.FFmpegError as error:
            self._read_error = error

    def _timed(self) -> Iterator[Decoded]:
        previous, time, duration = None, Fraction(0), Fraction(0)
        tick = _fraction(self._stream.time_base, FINEST_TIME_BASE)
        for number, frame in enumerate(self._decoded()):
            stamp = None if frame.pts is None else frame.pts * tick
            step = Fraction(0) if stamp is None or previous is None else stamp - previous
            step = step if 0 < step < _LONGEST_PAUSE else duration
            previous, time = stamp, time + step
            duration = Fraction(max(frame.duration or 0, 0) * tick or 1 / self.frame_rate)
            self._longest_step = max(self._longest_step, step, duration)
            if number == 0 and round(frame.rotation / 90) % 2:
                self.pixel_aspect = 1 / self.pixel_aspect
            self._last = Decoded(frame, time, duration, number)
            yield self._last

    def _check_whole(self) -> None:
        if (last := self._last) is None:
            raise UnreadableError(self.title, _NO_FRAME)
        # Time tells whether frames are missing. Their count does not, if the rate varies or it was trimmed.
        slack = 2 * self._longest_step + min(self.seconds / 10, Fraction(1))
        if max(self._reached, last.time) < self.seconds - slack:
            lengths = f"{float(last.time + last.duration):.1f} of its {float(self.seconds):.1f} seconds"
            raise UnreadableError(self.title, f"it is cut short, and ends after {lengths}")
        if damaged := self._damaged + (self._read_error is not None):
            raise UnreadableError(self.title, f"it is damaged: {damaged} of its packets cannot be decoded")

    def __iter__(self) -> Iterator[Frame]:
        with self._file:
            yield from map(Decoded.as_shown, self._timed())
        self._check_whole()


class VideoWriter:
    """An MPEG-4 file without sound, with the timing of `source`. It is playable however the run ends."""

    def __init__(self, path: Path, source: Video, size: tuple[int, int]) -> None:
        self._target, self._muxed = GrowingFile(path), bytearray()
        self._file = av.open(SimpleNamespace(write=self._muxed.extend), "w", "mp4", _FRAGMENTED)
        self._stream = self._file.add_stream("mpeg4", source.frame_rate, {"qmax": "4"})
        codec = self._stream.codec_context
        codec.width, codec.height = size
        is_coarse = source.time_base.denominator <= FINEST_TIME_BASE.denominator
        self._tick = codec.time_base = source.time_base if is_coarse else FINEST_TIME_BASE
        codec.sample_aspect_ratio = source.pixel_aspect
        self._stamp, self._ticks_shown = -1, 1

    def write(self, frame: Frame) -> None:
        picture = av.VideoFrame.from_ndarray(frame.pixels, "rgb24")
        self._stamp = max(round(frame.time / self._tick), self._stamp + 1)
        self._ticks_shown = max(round(frame.duration / self._tick), 1)
        picture.pts, picture.time_base = self._stamp, self._tick
        self._encode(picture)
        self._save_fragments()

    def close(self) -> None:
        with self._file:
            self._encode(None)  # the frames that the encoder still holds
        self._save_fragments()
        with contextlib.suppress(OSError):  # with no room for a copy, the fragmented file stays
            _defragment(self._target.path, self._ticks_shown * self._tick)

    def _encode(self, picture: av.VideoFrame | None) -> None:
        try:
            for packet in self._stream.encode(picture):
                packet.duration = self._ticks_shown
                self._file.mux(packet)
        except av.FFmpegError as error:
            raise OSError(f"cannot write the video {str(self._target.path)!r}: {error.strerror}") from error

    def _save_fragments(self) -> None:
        if self._muxed:
            self._target.append(bytes(self._muxed))
            self._muxed.clear()


def _defragment(path: Path, last_duration: Fraction) -> None:
    """Rewrites the same packets as an ordinary MP4, in which every player can seek."""
    with writing(path) as file, _open(path) as source, av.open(file, "w", "mp4") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                # FFmpeg 7 reads no durations from fragments, and would then cut off the last frame.
                packet.duration = packet.duration or round(last_duration / packet.time_base)
                packet.stream = stream
                target.mux(packet)
