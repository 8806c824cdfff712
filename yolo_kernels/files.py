"""The one way in which this project writes a file: whole, or not at all.

    with writing("runs/record.json", "w") as file:
        json.dump(record, file)

The contents go to a draft in the same folder, which takes the file's place in one rename when the block
ends without an exception. A reader, a second writer, a kill or a full disk therefore finds either the
earlier file or the new one. Results that arrive over a long run go to a `GrowingFile`.
"""

import contextlib
import errno
import functools
import io
import os
import secrets
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Literal

_DRAFT_SUFFIX = ".yk-draft"
_ABANDONED_AFTER_SECONDS = 3600
_OPEN_STREAMS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/")


@contextlib.contextmanager
def writing(path: str | os.PathLike[str], mode: Literal["wb", "w"] = "wb") -> Iterator[IO[Any]]:
    """Yields a file whose contents become `path` when the block ends. Mode "w" is UTF-8 text.

    Missing folders are made. A new file follows the umask, and a replaced one keeps its permissions, owner
    and extended attributes. A symbolic link is written through. Hard links in the same folder get the new
    contents; those elsewhere keep the earlier ones, because overwriting in place would not survive a kill.
    A pipe or device, such as /dev/stdout, is written to directly.

    Raises:
        OSError: with the cause, such as "No space left on device", and `path` as its `filename`, even if
            the library that wrote to the file raised something else or nothing.
    """
    is_stream = os.path.abspath(path).startswith(_OPEN_STREAMS) or (
        os.path.exists(path) and not os.path.isfile(path)
    )
    unrelated = None  # an error of the caller's own, which must not be given this file's name
    try:
        with _Sink(path, "a") if is_stream else _draft_of(Path(os.path.realpath(path))) as sink:
            buffer = io.BufferedWriter(sink)
            file: IO[Any] = io.TextIOWrapper(buffer, "utf-8", newline="") if mode == "w" else buffer
            try:
                yield file
            except Exception as error:
                if sink.failure is None:
                    unrelated = error
                    raise
            if sink.failure is not None:
                raise sink.failure
            if not file.closed:
                file.flush()
    except OSError as error:
        if error is unrelated:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


class GrowingFile:
    """A file that is valid after each `append`, so that a long run's results so far survive its end.

    `ending` is what closes the format, such as the `]` of a JSON list. It stays after the latest piece.
    """

    def __init__(self, path: Path, ending: bytes = b"") -> None:
        self.path, self._ending, self._length = path, ending, 0

    def append(self, piece: bytes) -> None:
        """Adds the piece with one system call. After a full disk or an interrupt, the file is as it was."""
        if self._length == 0:
            with writing(self.path) as file:
                file.write(piece + self._ending)
        else:
            with open(self.path, "r+b", buffering=0) as file:
                try:
                    self._write_at_end(file, piece)
                except BaseException as error:
                    file.truncate(self._length + len(self._ending))
                    self._write_at_end(file, b"")
                    if isinstance(error, OSError):
                        error.filename = os.fspath(self.path)
                    raise
        self._length += len(piece)

    def _write_at_end(self, file: IO[bytes], piece: bytes) -> None:
        file.seek(self._length)
        rest = memoryview(piece + self._ending)
        while rest:  # a disk that fills up takes a part first, and refuses the next call
            rest = rest[file.write(rest) :]


class _Sink(io.FileIO):
    """A raw file that remembers a failed write, which `torch.save` would report as "unexpected pos"."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.failure = error
            raise

    def fileno(self) -> int:
        """Keeps libraries to `write`. Pillow, given a descriptor, ignores a short write on a full disk."""
        raise io.UnsupportedOperation("fileno")


@contextlib.contextmanager
def _draft_of(target: Path) -> Iterator[_Sink]:
    """Yields an empty file, and renames it to `target` afterwards."""
    folder = target.parent
    if not folder.exists():
        folder.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_drafts(folder)
    earlier = target.stat() if os.path.lexists(target) else None
    if earlier and not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    draft = folder / f".{secrets.token_hex(8)}{_DRAFT_SUFFIX}"
    try:
        unnamed = _open_unnamed(folder)
        descriptor = unnamed or os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            if earlier:
                _copy_access(target, earlier, descriptor)
            with _Sink(descriptor, "w", closefd=False) as sink:
                yield sink
            if earlier:  # a power cut must not leave an empty file in place of a good one
                os.fsync(descriptor)
            if unnamed:
                # `src_dir_fd` is ignored for an absolute path, but makes Python follow the link in /proc.
                os.link(f"/proc/self/fd/{descriptor}", draft, src_dir_fd=descriptor)
        finally:
            os.close(descriptor)
        other_names = _hard_links(target, earlier) if earlier and earlier.st_nlink > 1 else []
        draft.replace(target)
        for name in other_names:
            os.link(target, draft)
            draft.replace(name)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _open_unnamed(folder: Path) -> int | None:
    """Opens a file that has no name yet, so that a kill leaves nothing. None where the system has none."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return os.open(folder, os.O_WRONLY | os.O_TMPFILE, 0o666)
    return None


def _copy_access(target: Path, status: os.stat_result, descriptor: int) -> None:
    """Gives a draft the group, owner, mode and access lists of `target`, as far as this user may."""
    with contextlib.suppress(OSError, AttributeError):  # Windows has none of these calls
        os.fchown(descriptor, -1, status.st_gid)
        os.fchown(descriptor, status.st_uid, -1)
    with contextlib.suppress(OSError, AttributeError):  # FAT and some network file systems have no modes
        os.fchmod(descriptor, stat.S_IMODE(status.st_mode))
    with contextlib.suppress(OSError, AttributeError):  # only Linux has these calls
        for name in os.listxattr(target):
            with contextlib.suppress(OSError):
                os.setxattr(descriptor, name, os.getxattr(target, name))


def _hard_links(target: Path, status: os.stat_result) -> list[str]:
    """The other names that `target` has in its own folder."""
    with os.scandir(target.parent) as entries:
        return [
            entry.path
            for entry in entries
            if entry.inode() == status.st_ino
            and entry.name != target.name
            and not entry.name.endswith(_DRAFT_SUFFIX)
        ]


@functools.lru_cache(maxsize=256)
def _remove_abandoned_drafts(folder: Path) -> None:
    """Removes what killed writers left on a file system without unnamed files, such as NFS. Runs once."""
    for draft in folder.glob(f".*{_DRAFT_SUFFIX}"):
        with contextlib.suppress(OSError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                draft.unlink()
