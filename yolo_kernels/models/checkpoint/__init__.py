"""Saves checkpoints in the plain format, and loads those and upstream's."""

import contextlib
import io
import os
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...files import writing
from ..config import blame
from ..limits import is_finite_number
from ..model import DetectionModel
from . import pickled, plain
from .unpickling import read_archive


def load(path: str | os.PathLike[str]) -> DetectionModel:
    """Load a checkpoint as an fp32 model on the CPU, in evaluation mode. Nothing in the file is run.

    For a file from upstream, the model is built from the checkpoint's own YAML and compared with the saved
    one, module by module. The averaged weights under `ema` are preferred to those under `model`.

    Raises:
        FileNotFoundError: There is no such file.
        ValueError: The file is truncated, damaged, foreign or of a newer format, or holds a model that
            cannot be reproduced.
    """
    with _reading(path) as contents:
        model = (
            plain.unpack(contents)
            if plain.is_plain(contents)
            else pickled.rebuild(pickled.find_model(contents))
        )
        _check_settings(model)
        return model.eval()


def _check_settings(model: DetectionModel) -> None:
    """What the file supplies as it is, and nothing would look at before the first picture."""
    if [type(name) for name in model.names] != [str] * model.nc:
        raise ValueError(f"the model needs {model.nc} class names, not {reprlib.repr(model.names)}")
    if not (model.stride.isfinite() & (model.stride > 0)).all():
        raise ValueError(f"the strides must be positive, not {model.stride.tolist()}")
    for name, norm in model.named_modules():
        if isinstance(norm, nn.BatchNorm2d):
            settings = norm.eps, 0 if norm.momentum is None else norm.momentum
            if not all(is_finite_number(value) and 0 <= value < 2**31 for value in settings):
                raise ValueError(f"{name} has an eps and a momentum of {reprlib.repr(settings)}")


def load_training_state(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return what `save` was given as `training`. It raises as `load` does, and also if there is none."""
    with _reading(path) as contents:
        if not plain.is_plain(contents) or contents["training"] is None:
            raise ValueError("the file holds no training state to resume from")
        return contents["training"]


def save(model: nn.Module, path: str | os.PathLike[str], training: dict[str, Any] | None = None) -> None:
    """Write a checkpoint of tensors and plain data, which `torch.load(weights_only=True)` can read.

    An earlier file at `path` is replaced in one step, so a crash leaves either that file or the new one.

    Args:
        model: One of our models or one of upstream's, patched or not, on any device.
        path: The file to write.
        training: Whatever a program needs in order to resume, such as its optimiser's state dict.

    Raises:
        ValueError: The model is not what its `yaml` describes, or `training` is not plain data.
    """
    with blame(f"cannot save {path}"):
        archive = io.BytesIO()
        torch.save(plain.pack(pickled.rebuild(pickled.find_model(model)), training), archive)
        archive.seek(0)
        if classes := torch.serialization.get_unsafe_globals_in_checkpoint(archive):
            raise ValueError(f"a checkpoint holds tensors and plain data, not {', '.join(classes)}")
    with writing(path) as file:
        file.write(archive.getbuffer())


@contextlib.contextmanager
def _reading(path: str | os.PathLike[str]) -> Iterator[Any]:
    with blame(path):
        contents = read_archive(Path(path))
        try:
            yield contents
        except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError) as error:
            raise ValueError(f"the saved model is malformed: {error}") from error
