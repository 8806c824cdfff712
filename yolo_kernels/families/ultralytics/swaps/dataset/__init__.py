"""Runs the package's `YOLODataset` on the fused picture op.

Its transforms fall into three runs: the geometry that they start with, the finish that they end with, and
those in between, which run as written. For the default detection pipeline there are none in between, and a
sample is one call of the op. Every random number is drawn as the package draws it, in the same order.
"""

import sys
from types import ModuleType
from typing import Any

from ....datasets.loaders import Adapter, swap_dataset
from ....datasets.pictures import Allocate
from ....swapping import Declined, require
from ... import scope, versions
from .finish import Finish
from .geometry import Geometry
from .steps import flattened


class Samples:
    def __init__(self, dataset: Any, stock: Any) -> None:
        require(versions.DATA.match(stock), "its `__getitem__` is not a known version")
        steps = flattened(dataset.transforms)
        self._dataset, self._finish = dataset, Finish(steps)
        self._between = steps[: len(steps) - len(self._finish.steps)]
        self._geometry, cause = None, ""
        if self._between:
            try:
                self._geometry = Geometry(dataset, self._between)
                self._between = self._geometry.rest
            except Declined as reason:
                require(self._finish.steps, str(reason))
                cause = f", since {reason}"
        names = dict.fromkeys(f"`{getattr(step, '__name__', type(step).__name__)}`" for step in self._between)
        self.verdict = f"swapped, with {', '.join(names)} run as written{cause}" if names else "swapped"

    def sample(self, index: Any, allocate: Allocate) -> Any:
        if self._geometry is None:
            labels = self._dataset.get_image_and_label(index)
        elif self._between or not self._finish.needs_only_boxes:
            labels = self._geometry.as_labels(self._geometry.draw(index))
        else:
            return self._finish.of_scene(self._geometry.draw(index), allocate)
        for transform in self._between:
            labels = transform(labels)
        return self._finish.of_labels(labels, allocate)


def _start_worker(_: str) -> None:
    scope.Scope.is_on = True
    install(sys.modules["ultralytics.data.dataset"])


_ADAPTER = Adapter(Samples, versions.DATA, "img", _start_worker, is_on=scope.is_on)


def install(module: ModuleType) -> None:
    swap_dataset(vars(module).get("BaseDataset"), _ADAPTER)
