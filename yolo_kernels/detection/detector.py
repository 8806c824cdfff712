"""A frozen model with letterboxing in front of it."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, overload

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from .. import freeze, models
from ..capture.copying import copy_of, without_wrappers
from ..data.pictures import MOST_PIXELS, read_picture
from ..data.pixels import as_viewed
from ..families import registry
from ..families.yolov5 import hub
from ..frozen.autoshape import FrozenAutoShape
from ..frozen.model import Frozen
from ..models.checkpoint.pickled import class_names
from ..runtime.nms_arguments import box_limit, chosen_classes, fraction
from .custom_heads import CustomHead
from .detections import Detections
from .letterbox import Letterbox
from .timing import Stopwatch

Picture = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | np.ndarray
Weights = str | os.PathLike[str] | nn.Module | Frozen | FrozenAutoShape
Size = int | tuple[int, int]
Classes = Iterable[int | str] | int | str | None

_USUAL_STRIDE = 32  # for a model that does not tell its own
_MOST_BATCH_PIXELS = 16 * 640 * 640  # a longer list goes through the model in several batches
_LUMA = 0.299, 0.587, 0.114  # ITU-R BT.601, as in Pillow and OpenCV


def _usable_device(name: str | int | torch.device | None) -> torch.device:
    """A bare number is a GPU's, as in upstream's `--device 0`."""
    default = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(f"cuda:{name}" if str(name).isdecimal() else name or default)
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
    """(height, width, 3) RGB bytes."""
    if isinstance(picture, str | os.PathLike):
        return read_picture(picture)
    if isinstance(picture, bytes | bytearray | memoryview):
        return read_picture(bytes(picture))
    if isinstance(picture, Image.Image):
        return as_viewed(picture)
    if not isinstance(picture, np.ndarray):
        raise TypeError(
            f"a picture must be a path, a file's bytes, a PIL image or an array, not {type(picture).__name__}"
        )
    is_grey = picture.ndim == 2 or picture.shape[2:] == (1,)
    if picture.dtype != np.uint8 or not (is_grey or picture.shape[2:] == (3,)) or picture.size == 0:
        raise ValueError(
            "an array must be (height, width, 3) RGB uint8 or (height, width) grey uint8, not "
            f"{picture.shape} {picture.dtype}" + ". For several pictures, pass a list" * (picture.ndim == 4)
        )
    return np.broadcast_to(np.atleast_3d(picture), (*picture.shape[:2], 3)) if is_grey else picture


def _frozen(weights: Weights, device: Any, half: bool, dtype: torch.dtype | None) -> Frozen:
    if half and dtype is not None:
        raise ValueError("give either `half` or `dtype`, not both")
    if not isinstance(weights, Frozen | FrozenAutoShape):
        if isinstance(weights, nn.Module):
            model = copy_of(hub.network_in(without_wrappers(registry.network_in(weights))))
        elif isinstance(weights, str | os.PathLike):
            model = models.load(weights).fuse()
        else:
            raise TypeError(
                f"weights must be a path, a model or a frozen model, not {type(weights).__name__}"
            )
        model.to(_usable_device(device), torch.float16 if half else torch.float32)
        weights = freeze(model, dtype)
    elif half or dtype is not None:
        raise ValueError("a frozen model keeps its dtype. Give `dtype` to `freeze` instead")
    elif device is not None and torch.empty(0, device=_usable_device(device)).device != weights.device:
        raise ValueError(f"device is {device!r}, but the model was frozen on {weights.device}")
    return weights.for_tensors() if isinstance(weights, FrozenAutoShape) else weights


class Detector:
    """Call it on a picture, and get the `Detections` in that picture's pixels. A list gives a list.

    A picture is a path, a file's bytes, a PIL image, or an RGB or grey uint8 array.

    Args:
        weights: A checkpoint's path, any detector that `freeze` takes, which is copied, or a frozen one.
        size: The longer side of the model's input, or its height and width. Multiples of the model's stride.
        device: By default, the GPU if there is one. A frozen model stays where it is.
        dtype: As for `freeze`: that of the convolutions' products. By default, float32.
        half: Convert the whole model to float16 instead.
        classes: The names or numbers of the classes to keep. By default, all.

    The other arguments are those of `non_max_suppression`. A call may give those, `classes` and `size` too,
    for itself alone: `detector(picture, conf_thres=0.5)`.
    """

    def __init__(
        self,
        weights: Weights,
        *,
        size: Size = 640,
        device: str | int | torch.device | None = None,
        dtype: torch.dtype | None = None,
        half: bool = False,
        conf_thres: float = 0.25,
        iou_thres: float = 0.45,
        classes: Classes = None,
        agnostic: bool = False,
        multi_label: bool = False,
        max_det: int = 1000,
    ) -> None:
        model = self._model = _frozen(weights, device, half, dtype)
        self.device, self.dtype = model.device, model.dtype
        self.stride = (
            _USUAL_STRIDE if model.stride is None else math.ceil(torch.as_tensor(model.stride).max())
        )
        self.size = self._checked_size(size)
        if model.channels not in (1, 3):
            raise ValueError(f"the model takes {model.channels} channels, but pictures have 3, or 1 if grey")
        self._head = model if model.has_known_head else CustomHead(model, self._blank_batch())
        self.names = class_names(model.names, self._head.nc)
        self._settings = self._checked(  # before any picture is read
            conf_thres=conf_thres,
            iou_thres=iou_thres,
            classes=classes,
            agnostic=agnostic,
            multi_label=multi_label,
            max_det=max_det,
        )

    def _checked_size(self, size: Any) -> Size:
        sides = [*size] if isinstance(size, tuple | list) else [size, size]
        if len(sides) != 2:
            raise ValueError(f"size must be one number, or a height and a width, not {size}")
        if not all(isinstance(x, int | np.integer) and x > 0 and x % self.stride == 0 for x in sides):
            raise ValueError(
                f"size must be a positive multiple of the model's stride, {self.stride}, not {size}"
            )
        height, width = map(int, sides)
        if height * width > MOST_PIXELS:
            raise ValueError(f"a size of {size} makes more than the limit of {MOST_PIXELS:,} pixels")
        return (height, width) if isinstance(size, tuple | list) else height

    def _checked(self, **settings: Any) -> dict[str, Any]:
        for name, value in settings.items():
            if name in ("conf_thres", "iou_thres"):
                settings[name] = fraction(name, value)
            elif name == "max_det":
                settings[name] = box_limit(value)
            elif name == "classes" and value is not None:
                labels: Any = [value] if isinstance(value, int | np.integer | str) else value
                settings[name] = chosen_classes(
                    [_class_number(x, self.names) for x in labels], len(self.names)
                )
            elif name not in ("classes", "agnostic", "multi_label"):
                raise TypeError(f"a Detector has no setting {name!r}")
        return settings

    @overload
    def __call__(
        self,
        picture: Picture,
        stopwatch: Stopwatch | None = None,
        *,
        size: Size | None = None,
        **settings: Any,
    ) -> Detections: ...

    @overload
    def __call__(
        self,
        picture: list[Any] | tuple[Any, ...],
        stopwatch: Stopwatch | None = None,
        *,
        size: Size | None = None,
        **settings: Any,
    ) -> list[Detections]: ...

    def __call__(
        self, picture: Any, stopwatch: Stopwatch | None = None, *, size: Size | None = None, **settings: Any
    ) -> Detections | list[Detections]:
        settings = self._settings | self._checked(**settings)
        size = self.size if size is None else self._checked_size(size)
        stopwatch = stopwatch or Stopwatch(self.device)
        if isinstance(picture, list | tuple):
            return self._detect([*map(_pixels, picture)], size, settings, stopwatch)
        return self._detect([_pixels(picture)], size, settings, stopwatch)[0]

    def _detect(
        self, pictures: Sequence[np.ndarray], size: Size, settings: dict[str, Any], stopwatch: Stopwatch
    ) -> list[Detections]:
        """Only pictures of one letterboxed shape share a batch, so that none's boxes depend on the others."""
        letterboxes = [Letterbox.fit(pixels, size, self.stride) for pixels in pictures]
        by_shape: dict[tuple[int, int], list[int]] = defaultdict(list)
        for index, letterbox in enumerate(letterboxes):
            by_shape[letterbox.shape].append(index)
        results: dict[int, Detections] = {}
        for shape, indices in by_shape.items():
            step = max(1, _MOST_BATCH_PIXELS // math.prod(shape))
            for chosen in (indices[start : start + step] for start in range(0, len(indices), step)):
                with stopwatch.stage("letterbox"):
                    batch = self._batch([(letterboxes[index], pictures[index]) for index in chosen])
                with stopwatch.stage("model and NMS"):
                    for index, found in zip(chosen, self._head.detect(batch, **settings), strict=True):
                        found = found[:, :6].cpu()  # no masks
                        boxes = torch.cat([letterboxes[index].restore(found[:, :4]), found[:, 4:]], 1)
                        results[index] = Detections(boxes, pictures[index], self.names)
        return [results[index] for index in range(len(pictures))]

    def _batch(self, members: Sequence[tuple[Letterbox, np.ndarray]]) -> Tensor:
        """Channels-last images from 0 to 1. Another device gets bytes, which are a quarter of the traffic."""
        dtype = torch.float32 if self.device.type == "cpu" else torch.uint8
        batch = torch.empty(len(members), *members[0][0].shape, 3, dtype=dtype, device="cpu").permute(
            0, 3, 1, 2
        )
        for (letterbox, pixels), out in zip(members, batch, strict=True):
            letterbox.write(pixels, out)
        batch = batch.to(self.device).to(self.dtype)
        if dtype == torch.uint8:
            batch.div_(255)
        if self._model.channels == 1:
            return torch.einsum("nchw,c->nhw", batch, batch.new_tensor(_LUMA))[:, None]
        return batch

    def _blank_batch(self) -> Tensor:
        pixels = np.zeros((1, 1, 3), np.uint8)
        return self._batch([(Letterbox.fit(pixels, self.size, self.stride), pixels)])
