"""The optional `yolov5` package, imported offline as a benchmark peer and a test oracle."""

import importlib
import importlib.util
import logging
import os
import sys
import tempfile
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any


def is_installed() -> bool:
    return importlib.util.find_spec("yolov5") is not None


def load(name: str) -> ModuleType:
    """Import `yolov5.<name>` with its network calls off, and undo its edits to this process."""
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
            module = importlib.import_module(f"yolov5.{name}")
        logging.getLogger("yolov5").setLevel(logging.WARNING)  # it prints every model that it builds
        return module
    finally:
        sys.path[:], pillow.open = path, open_picture
        os.environ.clear()
        os.environ.update(environment)
