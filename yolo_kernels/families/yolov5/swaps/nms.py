"""Replaces upstream's non_max_suppression, wherever it has been imported to."""

import functools
import inspect
import sys
from types import ModuleType
from typing import Any

import torch

from ....capture.wrapping import Function
from ....ops.nms import non_max_suppression
from ....patching.recognition import is_plain
from ....runtime.dispatch import sample_values
from .verdicts import is_swapped

_NAMES = frozenset(
    "isinstance list tuple device type cpu shape time torch zeros enumerate len range long cat "
    "xywh2xyxy nonzero T float max view tensor any argsort torchvision ops nms box_iou mm sum to LOGGER "
    "warning".split()
)
_NUMBERS = frozenset({-1, 0, 0.05, 0.5, 1, 2, 4, 5, 6, 3000, 7680, 30000})
_TRIALS: tuple[dict[str, Any], ...] = (
    {},
    {"conf_thres": 0.1, "iou_thres": 0.6, "multi_label": True, "max_det": 40},
    {"agnostic": True, "classes": [0, 2], "nm": 2},
)


def _with_defaults_of(stock: Function) -> Function:
    """Our function under the user's signature, whose defaults people do edit."""
    signature = inspect.signature(stock)

    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs)
        arguments.apply_defaults()
        return non_max_suppression(**arguments.arguments)

    return call


def _trial(*functions: Function) -> tuple[Any, ...]:
    prediction = sample_values(torch.device("cpu"), 1, 120, 10)
    prediction[..., :4] = 20 + 40 * prediction[..., :4]
    return tuple([function(prediction.clone(), **options) for options in _TRIALS] for function in functions)


def install(module: ModuleType) -> None:
    stock = module.non_max_suppression

    @functools.cache
    def chosen() -> Function:
        ours, is_familiar = _with_defaults_of(stock), is_plain(stock, _NAMES, _NUMBERS, comparisons=17)
        return ours if is_swapped("NMS", is_familiar, lambda: _trial(ours, stock)) else stock

    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return chosen()(*args, **kwargs)

    for importer in list(sys.modules.values()):
        if type(importer) is ModuleType:
            vars(importer).update(
                {name: wrapper for name, value in list(vars(importer).items()) if value is stock}
            )
