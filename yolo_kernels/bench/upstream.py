"""The optional `yolov5` and `ultralytics` packages, imported offline as benchmark peers and test oracles."""

import contextlib
import importlib
import importlib.util
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any


def is_installed(package: str = "yolov5") -> bool:
    return importlib.util.find_spec(package) is not None


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """A context in which to import upstream's code: with its network calls off, and its edits undone."""
    settings = Path(tempfile.gettempdir(), f"yolo-kernels-upstream-{Path.home().name}")
    settings.mkdir(exist_ok=True)
    pillow: Any = importlib.import_module("PIL.Image")
    environment, path, open_picture = dict(os.environ), list(sys.path), pillow.open
    os.environ.update(
        YOLO_OFFLINE="1",
        YOLO_AUTOINSTALL="0",
        YOLOv5_AUTOINSTALL="false",
        YOLO_CONFIG_DIR=str(settings),
        YOLOV5_CONFIG_DIR=str(settings),
        YOLO_VERBOSE="false",
    )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        sys.path[:], pillow.open = path, open_picture
        os.environ.clear()
        os.environ.update(environment)


def load(name: str, package: str = "yolov5") -> ModuleType:
    with importing():
        module = importlib.import_module(f"{package}.{name}")
    logging.getLogger(package).setLevel(logging.WARNING)  # it prints every model that it builds
    return module
