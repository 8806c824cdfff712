"""Runs the package's `YOLODataset` on the fused picture op.

Every random number is drawn as the package draws it, in the same order. For transforms that run as written,
such as those of segmentation, `RandomHSV` and the transposition in `Format` are swapped by themselves.
"""

import random
import sys
from types import ModuleType
from typing import Any

from .....ops import warp_pictures
from ....datasets import pictures
from ....datasets.loaders import Adapter, swap_dataset
from ....swapping import StandIn, behind, stand_in
from ... import scope, versions
from .training import TrainingSamples, draw_gains, gain_limits
from .validation import ValidationSamples

_AUGMENT = "ultralytics.data.augment"


def _sampler(dataset: Any, stock: Any) -> TrainingSamples | ValidationSamples:
    return (TrainingSamples if dataset.augment else ValidationSamples)(dataset, stock)


def _recolour(stock: Any, transform: Any, labels: Any, params: Any) -> Any:
    limits = gain_limits(transform)
    if not (scope.is_on() and pictures.can_recolour(labels["img"]) and pictures.are_gains(limits)):
        return stock(transform, labels, params)
    pictures.recolour(labels["img"], draw_gains(limits))
    return labels


def _format_img(stock: Any, transform: Any, img: Any) -> Any:
    if not (scope.is_on() and pictures.is_picture(img) and pictures.has_kernel()):
        return stock(transform, img)
    image = pictures.new_image(*img.shape[:2])
    warp_pictures(
        pictures.whole(img[..., ::-1] if random.uniform(0, 1) > transform.bgr else img), image.numpy()
    )
    return image


_PIECES = {("RandomHSV", "apply_image"): _recolour, ("Format", "_format_img"): _format_img}


def _swapped_pieces(*_: Any) -> list[str]:
    methods = {
        f"{kind}.{name}": getattr(getattr(sys.modules[_AUGMENT], kind), name, None) for kind, name in _PIECES
    }
    return [
        title
        for title, method in methods.items()
        if type(method) is StandIn and pictures.has_kernel() and versions.DATA.match(behind(method))
    ]


def _start_worker(_: str) -> None:
    scope.Scope.is_on = True
    install(sys.modules["ultralytics.data.dataset"])


_ADAPTER = Adapter(_sampler, versions.DATA, "img", _swapped_pieces, _start_worker, scope.is_on)


def install(module: ModuleType) -> None:
    swap_dataset(vars(module).get("BaseDataset"), _ADAPTER)
    for (kind, name), adapter in _PIECES.items():
        stand_in(getattr(sys.modules[_AUGMENT], kind), name, versions.DATA, adapter)
