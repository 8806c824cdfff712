"""Runs upstream's `LoadImagesAndLabels` on the fused picture op.

Every random number is drawn as upstream draws it, in the same order. If a sample needs a function that is
not known, `__getitem__` runs as written, and `load_mosaic` and `augment_hsv` are swapped by themselves.
"""

import contextlib
import random
import sys
from types import ModuleType
from typing import Any

from .....ops import warp_pictures
from ....datasets import pictures
from ....datasets.loaders import Adapter, swap_dataset
from ....swapping import Declined, StandIn, behind, stand_in, update_importers
from ... import versions
from .mosaic import Mosaics
from .sample import Samples, draw_gains

_UNUSUAL = Declined, AttributeError, LookupError, TypeError


def _load_mosaic(stock: Any, dataset: Any, index: Any) -> Any:
    state = random.getstate()
    with contextlib.suppress(*_UNUSUAL):
        pictures.require_kernel()
        layer = Mosaics(dataset, stock).draw(index, gives_corners=True)
        return pictures.drawn(layer.canvas, layer.height, layer.width)[0], layer.corners
    random.setstate(state)
    return stock(dataset, index)


def _augment_hsv(stock: Any, picture: Any, *limits: Any) -> Any:
    if not (pictures.can_recolour(picture) and pictures.are_gains(limits)):
        return stock(picture, *limits)
    if gains := draw_gains(*limits):
        pixels = picture[..., ::-1]
        warp_pictures(pictures.whole(pixels), pixels.transpose(2, 0, 1), hsv=gains)
    return None


def _swapped_pieces(dataset: Any, base: Any) -> list[str]:
    scope, names = vars(sys.modules[base.__module__]), []
    mosaic, hsv = vars(base).get("load_mosaic", scope.get("load_mosaic")), scope.get("augment_hsv")
    if pictures.has_kernel() and getattr(dataset, "augment", False):
        with contextlib.suppress(*_UNUSUAL):
            names += ["load_mosaic"] if type(mosaic) is StandIn and Mosaics(dataset, behind(mosaic)) else []
        names += ["augment_hsv"] if type(hsv) is StandIn and versions.HSV.match(behind(hsv)) else []
    return names


def _start_worker(module: str) -> None:
    install(sys.modules[module])


_ADAPTER = Adapter(Samples, versions.COLLATE, 0, _start_worker, _swapped_pieces)


def install(module: ModuleType) -> None:
    kind = module.LoadImagesAndLabels
    swap_dataset(kind, _ADAPTER)
    for owner in (kind, module):  # it was a function of the module up to February 2022
        stand_in(owner, "load_mosaic", versions.MOSAIC, _load_mosaic)
    hsv = vars(module).get("augment_hsv")
    origin = sys.modules.get(getattr(hsv, "__module__", ""))
    if origin and vars(origin).get("augment_hsv") is hsv:
        stand_in(origin, "augment_hsv", versions.HSV, _augment_hsv)
        update_importers(origin, "augment_hsv")
