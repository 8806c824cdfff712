"""Waits for a program to import upstream's modules. It imports neither them nor torch itself."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType

# By the end of a module's name, since a checkout's `utils.loss` is the package's `yolov5.utils.loss`: what
# it must define, and the module of `families.yolov5.swaps` that takes it on.
_SWAPS = {
    "models.yolo": ("Model", "model"),
    "utils.loss": ("ComputeLoss", "loss"),
    "utils.general": ("non_max_suppression", "nms"),
    "utils.torch_utils": ("ModelEMA", "ema"),
}


def _swap_for(name: str) -> tuple[str, str] | None:
    return None if name.startswith("ultralytics.") else _SWAPS.get(".".join(name.split(".")[-2:]))


def _swap(module: ModuleType, defines: str, swap: str) -> None:
    if defines in vars(module):
        importlib.import_module(f"{__package__}.families.yolov5.swaps.{swap}").install(module)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if swap := _swap_for(module.__name__):
            _swap(module, *swap)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not _swap_for(name):
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec and type(spec.loader) is SourceFileLoader:
            spec.loader = _Loader(name, spec.loader.path)
        return spec


_FINDER = _Finder()


def accelerate() -> None:
    """Swap the fused ops into upstream YOLOv5's model, loss, NMS and EMA, for the rest of this process.

    Call it at the top of a script, before or after the imports. Code that was edited to compute something
    else is left as written. A line on standard error tells of each part when it is first used.
    """
    if _FINDER in sys.meta_path:
        return
    sys.meta_path.insert(0, _FINDER)
    for name, module in list(sys.modules.items()):
        if module and (swap := _swap_for(name)):
            _swap(module, *swap)
