"""Reads a file from `torch.save` without importing or running anything that it names."""

import threading
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import MethodType
from typing import Any

import numpy
import torch

from ..limits import MAX_EXPANSION, MAX_PICKLE_BYTES, check_total
from . import legacy
from .foreign import what_it_is

_ZIP_SIGNATURE = b"PK\x03\x04"
_START_BYTES = 64
_CHUNK_BYTES = 1 << 20
_NUMPY_NUMBERS = ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "b1")

# PyTorch keeps one list of allowed globals for the whole process.
_allowed_globals_lock = threading.Lock()


class Inert:
    """Stands in for any class or function: it keeps its arguments and its attributes, and does nothing."""

    _arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any) -> "Inert":
        instance = super().__new__(cls)
        instance._arguments = arguments
        return instance

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


def read_archive(path: Path) -> Any:
    """Return the saved object, with an `Inert` of the same name for everything but tensors and plain data."""
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    if not start:
        raise ValueError("the file is empty")
    is_legacy = start.startswith(legacy.SIGNATURE)
    if not is_legacy:
        _check_zip(path, start)
    try:
        with _allowed_globals_lock:
            source: Any
            names: Iterable[str]
            if is_legacy:
                source, names = legacy.rewrite(path.read_bytes())
            else:
                source, names = path, torch.serialization.get_unsafe_globals_in_checkpoint(path)
            with torch.serialization.safe_globals([legacy.ModuleClass, *map(_stand_in, names)]):
                return torch.load(source, map_location="cpu", weights_only=True)
    except Exception as error:  # A malformed pickle can raise nearly anything.
        # PyTorch wraps the cause in advice to load the file unsafely.
        cause = error.__context__ or error
        if is_legacy:  # it has no checksums, so damage shows only here
            cause = ValueError(f"it has the older format of PyTorch 1.5, and may be truncated: {cause}")
        raise ValueError(f"the file cannot be read safely as a checkpoint: {cause}") from None


def class_path(saved: object) -> str:
    return f"{type(saved).__module__}.{type(saved).__name__}"


def children(saved: object) -> dict[str, Any]:
    """The submodules of a saved module, by name. Old releases set a folded Conv's `bn` to None."""
    return {name: child for name, child in getattr(saved, "_modules", {}).items() if child is not None}


def descendants(saved: object) -> Iterator[Any]:
    """A saved module and all those under it, once each."""
    pending, seen = [saved], set()
    while pending:
        module = pending.pop()
        if id(module) not in seen:
            seen.add(id(module))
            pending.extend(children(module).values())
            yield module


def method_name(saved: object) -> Any:
    """The name of a saved or live bound method, or None for anything else."""
    if isinstance(saved, MethodType):
        return saved.__name__
    if isinstance(saved, Inert) and class_path(saved) == "builtins.getattr":
        return saved._arguments[1]
    return None


def plain_number(value: Any) -> Any:
    """Return a saved NumPy scalar as a Python number, and anything else as it is."""
    if isinstance(value, Inert) and class_path(value).endswith("multiarray.scalar"):
        dtype, content = value._arguments
        if (code := dtype._arguments[0]) in _NUMPY_NUMBERS:
            return numpy.frombuffer(content, code).item()
    return value


def _stand_in(path: str) -> type[Inert]:
    module, _, name = path.rpartition(".")
    return type(name, (Inert,), {"__module__": module})


def _check_zip(path: Path, start: bytes) -> None:
    if not _ZIP_SIGNATURE.startswith(start[: len(_ZIP_SIGNATURE)]):
        raise ValueError(what_it_is(path, start))
    if not zipfile.is_zipfile(path):
        raise ValueError("the file is truncated; download or copy it again")
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.partition("/")[2] for name in archive.namelist()}
            if "constants.pkl" in names:
                raise ValueError("this is a TorchScript export, not a checkpoint; use the original .pt file")
            if "data.pkl" not in names:
                raise ValueError("not a checkpoint, but a zip archive of something else; unpack it first")
            sizes = {entry: entry.file_size for entry in archive.infolist()}
            check_total(sum(sizes.values()) // path.stat().st_size, "bytes packed into each", MAX_EXPANSION)
            pickled = sum(size for entry, size in sizes.items() if entry.filename.endswith("data.pkl"))
            check_total(pickled, "bytes beside its tensors", MAX_PICKLE_BYTES)
            # PyTorch does not verify checksums, so it would load damaged weights without a word.
            for entry in sizes:
                if entry.CRC:
                    with archive.open(entry) as member:
                        while member.read(_CHUNK_BYTES):
                            pass
    except (EOFError, OSError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"the file is damaged ({error}); download or copy it again") from None
