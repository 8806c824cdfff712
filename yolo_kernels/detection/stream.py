"""Reads a camera or a stream.

A thread decodes every frame as it arrives, since each depends on those before it. Of a live source it offers
only the latest, so a detector that is slower than the camera skips frames and never falls behind.
"""

import atexit
import errno
import threading
import time
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av

from ..data.pictures import UnreadableError
from .addresses import Address
from .video import ANY_METADATA, FINEST_TIME_BASE, Decoded, Frame, Video

TIMEOUT = 10.0  # seconds without data, after which the source counts as lost
_CLOSING_SECONDS = 0.5  # a read cannot be interrupted, so a stalled source is left to its timeout
# TCP loses no packets, and a second is enough to find the video among a source's streams.
_URL_OPTIONS = {"rtsp_flags": "prefer_tcp", "analyzeduration": "1000000"}
_CAMERA_OPTIONS = {"avfoundation": {"framerate": "30"}}  # its default is a rate that few cameras have
_SEGMENTED = ("hls", "dash")  # these deliver several seconds at once


class Stream(Video):
    """Iterates once over the frames. After the last, it raises if the source broke off. `close` it after use.

    FFmpeg's errors hold the URL, so none of them leaves this class, not even as another's context.
    """

    def __init__(self, address: Address) -> None:
        self.path, self.title = Path("camera" if address.device_format else "stream"), address.title
        self.is_live, self.skipped = True, 0
        self._changed, self._is_open, self._is_closed = threading.Condition(), False, False
        self._latest: Decoded | None = None
        self._has_ended = False
        self._failure: Exception | None = None
        self._reader = threading.Thread(target=self._read, args=(address,), daemon=True)
        self._reader.start()
        try:  # in this thread, opening would be deaf to Ctrl-C
            with self._changed:
                self._changed.wait_for(lambda: self._is_open or self._has_ended)
            if self._failure is not None and not self._is_open:
                raise self._failure
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Iterator[Frame]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._latest is not None or self._has_ended)
                decoded, self._latest = self._latest, None
                self._changed.notify_all()
            if decoded is None:
                break
            yield decoded.as_shown()
        if self._failure is not None:
            raise self._failure

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._reader.join(_CLOSING_SECONDS)
        if self._reader.is_alive():  # a read that returns after Python has shut down crashes the process
            atexit.register(self._reader.join, 2 * TIMEOUT)

    def _read(self, address: Address) -> None:
        try:
            with av.open(
                address.location, "r", address.device_format, _options(address), **ANY_METADATA
            ) as file:
                self._begin(file)
                self._offer_frames(file, is_url=address.device_format is None)
        except UnreadableError as error:
            self._failure = error
        except av.FFmpegError as error:
            self._failure = UnreadableError(self.title, _cause(error))
        except Exception as error:  # such as an address that cannot be encoded, which it would quote
            self._failure = UnreadableError(self.title, type(error).__name__)
        finally:
            with self._changed:
                self._has_ended = True
                self._changed.notify_all()

    def _offer_frames(self, file: Any, is_url: bool) -> None:
        is_segmented, has_size = file.format.name in _SEGMENTED, (file.size or 0) > 0
        self.is_live = not (file.duration or 0) > 0 and (is_segmented or not has_size)
        # FFmpeg gives these 25 frames a second, whatever the camera sends.
        is_untimed = file.format.name == "mpjpeg" or file.format.flags & av.format.Flags.no_timestamps.value
        if is_clocked := self.is_live and is_untimed:
            self.time_base = FINEST_TIME_BASE
        with self._changed:
            self._is_open = True
            self._changed.notify_all()
        start = None
        for decoded in self._timed():
            start = start or time.monotonic()
            elapsed = time.monotonic() - start
            with self._changed:
                if is_segmented or not self.is_live:  # the previous frame keeps its turn
                    patience = max(0, decoded.time - elapsed) if self.is_live else None
                    self._changed.wait_for(lambda: self._latest is None or self._is_closed, patience)
                if self._is_closed:
                    return
                self.skipped += self._latest is not None
                self._latest = decoded._replace(time=Fraction(elapsed)) if is_clocked else decoded
                self._changed.notify_all()
        if self._read_error is not None and self._read_error.errno == errno.EIO and is_url and not has_size:
            self._read_error = None  # a server that has announced no length has closed the connection
        if self._read_error is not None:
            raise UnreadableError(self.title, f"it broke off: {_cause(self._read_error)}")
        if start is None or not self.is_live:  # a live source may lose a packet now and then
            self._check_whole()


def _options(address: Address) -> dict[str, str]:
    """FFmpeg keeps the time limit itself. With PyAV's `timeout`, a stalled read would call into Python, and
    crash a process that is exiting."""
    if address.device_format is not None:
        return {**_CAMERA_OPTIONS.get(address.device_format, {})}
    # RTSP has its own name for it, which would make RTMP listen for a connection.
    name = "timeout" if address.location.startswith("rtsp") else "rw_timeout"
    return _URL_OPTIONS | {name: str(round(TIMEOUT * 1e6))}


def _cause(error: av.FFmpegError) -> str:
    return f"nothing came for {TIMEOUT:g} seconds" if error.errno == errno.ETIMEDOUT else str(error.strerror)
