"""A frozen model with letterboxing in front of it."""

import math
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from .. import freeze, models
from ..capture.copying import copy_of
from ..data.pictures import MOST_PIXELS, read_picture
from ..data.pixels import as_viewed
from ..models.checkpoint.pickled import class_names, unwrapped
from ..runtime.nms_arguments import box_limit, chosen_classes, fraction
from .detections import Detections
from .letterbox import Letterbox
from .timing import Stopwatch

Picture = str | os.PathLike[str] | Image.Image | np.ndarray


def _usable_device(name: str | torch.device | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        present = device.type == "cpu" or (device.index or 0) < torch.get_device_module(device).device_count()
    except RuntimeError as error:
        raise ValueError(f"device must be one such as 'cpu', 'cuda' or 'cuda:1', not {name!r}") from error
    if not present:
        raise ValueError(f"device is {name!r}, but torch finds no such device")
    return device


def _class_number(label: int | str, names: list[str]) -> int:
    if label in names:
        return names.index(str(label))
    if isinstance(label, str) and not label.isdecimal():
        raise ValueError(f"the model has no class {label!r}. It has {', '.join(map(repr, names))}")
    return int(label)


def _pixels(picture: Picture) -> np.ndarray:
    if isinstance(picture, str | os.PathLike):
        return read_picture(picture)
    if isinstance(picture, Image.Image):
        return as_viewed(picture)
    if not isinstance(picture, np.ndarray):
        raise TypeError(f"a picture must be a path, a PIL image or an array, not {type(picture).__name__}")
    if picture.dtype != np.uint8 or picture.shape[2:] != (3,) or picture.size == 0:
        raise ValueError(
            f"an array must be (height, width, 3) RGB uint8, not {picture.shape} {picture.dtype}"
        )
    return picture


class Detector:
    """Call it on a path, a PIL image or an RGB array, and get the `Detections` in that picture's pixels.

    Args:
        weights: A checkpoint's path, or any live detector that `freeze` takes, which is copied.
        size: The longer side of the model's input, a multiple of its stride.
        device: By default, the GPU if there is one.
        half: Run the model in float16.
        classes: The names or numbers of the classes to keep. By default, all.

    The other arguments are those of `non_max_suppression`.
    """

    def __init__(
        self,
        weights: str | os.PathLike[str] | nn.Module,
        *,
        size: int = 640,
        device: str | torch.device | None = None,
        half: bool = False,
        conf_thres: float = 0.25,
        iou_thres: float = 0.45,
        classes: Iterable[int | str] | int | str | None = None,
        agnostic: bool = False,
        max_det: int = 1000,
    ) -> None:
        self.device, self.dtype = _usable_device(device), torch.float16 if half else torch.float32
        model = copy_of(unwrapped(weights)) if isinstance(weights, nn.Module) else models.load(weights).fuse()
        self._model = freeze(model.eval().to(self.device, self.dtype))
        if self._model.stride is None or self._model.nc is None:
            raise ValueError(f"this {type(model).__name__} does not end in a known detection head")
        self.size, self.stride = size, math.ceil(self._model.stride.max())
        self.names = class_names(self._model.names, self._model.nc)
        if not isinstance(size, int) or size <= 0 or size % self.stride:
            raise ValueError(
                f"size must be a positive multiple of the model's stride, {self.stride}, not {size}"
            )
        if size**2 > MOST_PIXELS:
            raise ValueError(f"a size of {size} makes more than the limit of {MOST_PIXELS:,} pixels")
        if (channels := getattr(model, "yaml", {}).get("ch", 3)) != 3:
            raise ValueError(f"the model takes {channels} channels, but pictures have 3")
        chosen = [classes] if isinstance(classes, int | str) else classes
        numbers = None if chosen is None else [_class_number(label, self.names) for label in chosen]
        self._settings: dict[str, Any] = {  # checked before any picture is read
            "conf_thres": fraction("conf_thres", conf_thres),
            "iou_thres": fraction("iou_thres", iou_thres),
            "classes": chosen_classes(numbers, len(self.names)),
            "agnostic": agnostic,
            "max_det": box_limit(max_det),
        }

    def __call__(self, picture: Picture, stopwatch: Stopwatch | None = None) -> Detections:
        pixels, stopwatch = _pixels(picture), stopwatch or Stopwatch(self.device)
        with stopwatch.stage("letterbox"):
            letterbox = Letterbox.fit(pixels, self.size, self.stride)
            batch = torch.from_numpy(letterbox.apply(pixels)[None]).to(self.device)
            batch = batch.permute(0, 3, 1, 2).to(self.dtype).div_(255)  # channels-last
        with stopwatch.stage("model and NMS"):
            found = self._model.detect(batch, **self._settings)[0].cpu()
            boxes = torch.cat([letterbox.restore(found[:, :4]), found[:, 4:6]], 1)  # no masks
        return Detections(boxes, pixels, self.names)
