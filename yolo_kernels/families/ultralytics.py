"""The `ultralytics` package (YOLOv8 and later). Nothing in it is swapped, and we say so."""

import functools
from types import ModuleType
from typing import Any

from ..capture.wrapping import Function
from .verdicts import tell


def _telling(method: Function) -> Function:
    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        tell("ultralytics", "left as written: this package's models, loss, NMS and EMA are not swapped")
        return method(*args, **kwargs)

    return wrapper


def install(module: ModuleType) -> None:
    """Upstream YOLOv5 imports the package for its helpers, so we wait until a model is built or loaded."""
    for name in ("__init__", "__setstate__"):
        setattr(module.BaseModel, name, _telling(getattr(module.BaseModel, name)))
