"""Fused kernels that swap into YOLOv5: `model = yolo_kernels.patch(model)`.

Names load on first use, so that a script under `yolo-kernels run` is still the first to import torch.
"""

import importlib
from typing import TYPE_CHECKING

from .import_hook import accelerate

__version__ = "0.4.1"

__all__ = [
    "ComputeLoss",
    "accelerate",
    "check",
    "data",
    "explain",
    "freeze",
    "graphed",
    "models",
    "non_max_suppression",
    "ops",
    "patch",
    "unpatch",
]

if TYPE_CHECKING:
    from . import data, models, ops
    from .bench.check import check
    from .families.yolov5.compute_loss import ComputeLoss
    from .frozen.model import freeze
    from .ops.nms import non_max_suppression
    from .patching.explanation import explain
    from .patching.graphed_step import graphed
    from .patching.switching import patch, unpatch
else:
    _HOMES = {
        "ComputeLoss": "families.yolov5.compute_loss",
        "check": "bench.check",
        "explain": "patching.explanation",
        "freeze": "frozen.model",
        "graphed": "patching.graphed_step",
        "non_max_suppression": "ops.nms",
        "patch": "patching.switching",
        "unpatch": "patching.switching",
    }

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name in ("data", "models", "ops"):
            return importlib.import_module(f".{name}", __name__)
        home = importlib.import_module(f".{_HOMES[name]}", __name__)
        return globals().setdefault(name, getattr(home, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
