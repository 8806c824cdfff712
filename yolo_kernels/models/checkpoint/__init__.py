"""Saves checkpoints in the plain format, and loads those and upstream's."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...files import writing
from ..config import blame
from ..model import DetectionModel
from . import pickled, plain
from .describing import CustomCodeError
from .live import check_code
from .unpickling import class_path, read_archive

_USE_THE_FORK = (
    "The checkpoint needs the code that made it: in that project's folder, use `yolo-kernels run detect.py`, "
    "or load the model there and give it to `yolo_kernels.patch`"
)
_USE_TORCH_SAVE = (
    "A checkpoint holds no code, so it would load as another network. Save the model without that part, or "
    "keep your code and use `torch.save`"
)


def load(path: str | os.PathLike[str]) -> DetectionModel:
    """Load a checkpoint as an fp32 model on the CPU, in evaluation mode. Nothing in the file is run.

    For a file from upstream, the averaged weights under `ema` are preferred to those under `model`.

    Raises:
        FileNotFoundError: There is no such file.
        ValueError: The file is truncated, damaged, foreign or of a newer format, or its model is not made
            of standard blocks.
    """
    with _reading(path) as contents, _advising(_USE_THE_FORK):
        if plain.is_plain(contents):
            return plain.unpack(contents)
        return pickled.rebuild(pickled.find_model(contents))


def load_training_state(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return what `save` was given as `training`. It raises as `load` does, and also if there is none."""
    with _reading(path) as contents:
        if not plain.is_plain(contents) or contents["training"] is None:
            raise ValueError("the file holds no training state to resume from")
        return contents["training"]


def save(model: nn.Module, path: str | os.PathLike[str], training: dict[str, Any] | None = None) -> None:
    """Write a checkpoint of tensors and plain data, which `torch.load(weights_only=True)` can read.

    A crash or a full disk leaves either the earlier file at `path` or the new one.

    Args:
        model: One of our models or one of upstream's, patched or not, on any device. It may be pruned, and
            inside `torch.compile`, DDP or AutoShape, which are left out.
        path: The file to write.
        training: Whatever a program needs in order to resume, such as its optimiser's state dict.

    Raises:
        ValueError: `load` would not return the same network, as with hooks, edited code or custom blocks,
            or `training` is not plain data.
    """
    with blame(f"cannot save {path}"), _advising(_USE_TORCH_SAVE):
        if not isinstance(model, nn.Module):
            raise ValueError(f"this is a {class_path(model)}, not a torch.nn.Module")
        detector = pickled.find_model(model)
        copy = pickled.rebuild(detector)
        check_code(model, detector)
        archive = io.BytesIO()
        torch.save(plain.pack(copy, training), archive)
        archive.seek(0)
        if classes := torch.serialization.get_unsafe_globals_in_checkpoint(archive):
            raise ValueError(f"a checkpoint holds tensors and plain data, not {', '.join(classes)}")
    with writing(path) as file:
        file.write(archive.getbuffer())


@contextlib.contextmanager
def _advising(advice: str) -> Iterator[None]:
    try:
        yield
    except CustomCodeError as error:
        raise ValueError(f"{error}. {advice}") from None


@contextlib.contextmanager
def _reading(path: str | os.PathLike[str]) -> Iterator[Any]:
    with blame(path):
        contents = read_archive(Path(path))
        try:
            yield contents
        except (
            ArithmeticError,
            AssertionError,
            AttributeError,
            LookupError,
            RuntimeError,
            TypeError,
        ) as error:
            raise ValueError(f"the saved model is malformed: {error}") from error
