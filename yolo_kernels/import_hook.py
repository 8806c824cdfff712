"""Waits for a program to import upstream's modules. It imports neither them nor torch itself."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType

from .families import TRIGGERS, Trigger


def _trigger_for(name: str) -> Trigger | None:
    """`ultralytics` has a `utils.loss` and a `models.yolo` of its own, so there only a whole name counts."""
    for trigger in TRIGGERS:
        is_suffix = name.endswith(f".{trigger.module}") and not name.startswith("ultralytics.")
        if name == trigger.module or is_suffix:
            return trigger
    return None


def _install(module: ModuleType, trigger: Trigger) -> None:
    if trigger.name in vars(module):
        importlib.import_module(f"{__package__}.{trigger.installer}").install(module)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if trigger := _trigger_for(module.__name__):
            _install(module, trigger)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not _trigger_for(name):
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec and type(spec.loader) is SourceFileLoader:
            spec.loader = _Loader(name, spec.loader.path)
        return spec


_FINDER = _Finder()


def accelerate() -> None:
    """Swap the fused ops into upstream YOLOv5's model, loss, NMS, EMA and data set, in this process.

    The same goes for the models, loss, NMS and data set of the `ultralytics` package.

    Call it at the top of a script, before or after the imports. Only code that is exactly a known
    version is swapped. A line on standard error tells of each part when it is first used, and
    again if that changes.
    """
    if _FINDER in sys.meta_path:
        return
    sys.meta_path.insert(0, _FINDER)
    for name, module in list(sys.modules.items()):
        if module and (trigger := _trigger_for(name)):
            _install(module, trigger)
