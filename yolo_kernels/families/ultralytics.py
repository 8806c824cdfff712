"""The `ultralytics` package (YOLOv8 and later). Nothing in it is swapped, and we say so."""

from types import ModuleType

from .verdicts import telling

_VERDICT = "left as written: this package's models, loss, NMS and EMA are not swapped, and get no faster"


def install(module: ModuleType) -> None:
    """Upstream YOLOv5 imports the package for its helpers, so we wait until a model is built or loaded."""
    for name in ("__init__", "__setstate__"):
        setattr(module.BaseModel, name, telling(getattr(module.BaseModel, name), "ultralytics", _VERDICT))
