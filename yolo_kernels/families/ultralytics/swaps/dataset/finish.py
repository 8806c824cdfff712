"""The package's closing `LetterBox`, `RandomHSV`, `RandomFlip` and `Format`, as one call of the op."""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .....ops import Canvas, Hsv, Tile, warp_pictures
from ....datasets import pictures
from ....datasets.pictures import Allocate
from .geometry import Scene
from .steps import take

_HUES = 180
_BILINEAR = 1  # cv2.INTER_LINEAR
_FLIPS = {"horizontal": "flip_lr", "vertical": "flip_ud"}


def _gain_limits(transform: Any) -> list[Any]:
    return [transform.hgain, transform.sgain, transform.vgain]


class Finish:
    """Takes over as many of `steps` as it can, from the end. They are none unless the last is `Format`."""

    def __init__(self, steps: list[Any]) -> None:
        rest, self._flips = steps[::-1], list[Any]()
        self._format = last = take(rest, "Format")
        if last is None:
            rest.clear()
        while flip := take(rest, "RandomFlip", lambda flip: flip.direction in _FLIPS):
            self._flips.insert(0, flip)
        self._hsv = take(rest, "RandomHSV", lambda hsv: pictures.are_gains(_gain_limits(hsv)))
        self._letterbox = take(
            rest, "LetterBox", lambda box: box.interpolation == _BILINEAR and box.padding_value in range(256)
        )
        self.steps = list(filter(None, [self._letterbox, self._hsv, *self._flips, last]))
        self.needs_only_boxes = (
            last is not None
            and self._letterbox is None
            and (last.bbox_format, last.normalize, last.batch_idx) == ("xywh", True, True)
            and not (last.return_mask or last.return_keypoint or last.return_obb)
        )

    def of_scene(self, scene: Scene, allocate: Allocate) -> dict[str, Any]:
        """The op moves the boxes too."""
        options = scene.options
        options["hsv"] = self._draw_gains()
        for flip in self._flips:
            options[_FLIPS[flip.direction]] = options.get(_FLIPS[flip.direction], False) ^ (
                random.random() < flip.p
            )
        sample = scene.entries
        sample["img"] = image = allocate(*sample["resized_shape"])
        targets = warp_pictures(scene.canvas, self._planes(image), **options)
        sample["cls"] = torch.from_numpy(targets[:, 1:2].copy())
        sample["bboxes"] = torch.from_numpy(targets[:, 2:].copy())
        sample["batch_idx"] = torch.from_numpy(targets[:, 0].copy())
        return sample

    def of_labels(self, labels: Any, allocate: Allocate) -> Any:
        """The transforms' own code moves the labels, which may hold polygons and key points too."""
        is_usual = type(labels) is dict and labels.keys().isdisjoint(("semantic_mask", "depth"))
        if not (self.steps and is_usual and pictures.is_picture(labels.get("img"))):
            for transform in self.steps:
                labels = transform(labels)
            return labels
        canvas, options = pictures.whole(labels["img"][..., ::-1]), dict[str, Any]()
        if self._letterbox:
            canvas, options["fill"] = self._letterboxed(labels), int(self._letterbox.padding_value)
        options["hsv"] = self._draw_gains()
        for flip in self._flips:
            params, name = flip.get_params(labels), _FLIPS[flip.direction]
            options[name] = options.get(name, False) ^ params["flip"]
            flip.apply_instances(labels, params)
        params = self._format.get_params(labels)
        labels["img"] = image = allocate(canvas.height, canvas.width)
        warp_pictures(canvas, self._planes(image), **options)
        return self._format.apply_instances(labels, params)

    def _letterboxed(self, labels: dict[str, Any]) -> Canvas:
        box = self._letterbox.get_params(labels)
        left, top, right, bottom = (int(box[side]) for side in ("left", "top", "right", "bottom"))
        inner_width, inner_height = map(int, box["new_unpad"])
        tile = Tile(labels["img"][..., ::-1], left, top, inner_width, inner_height)
        width, height = left + inner_width + right, top + inner_height + bottom
        labels["img"], labels["resized_shape"] = pictures.blank(height, width), box["new_shape"]
        self._letterbox.apply_instances(labels, box)
        return Canvas([tile], width, height)

    def _draw_gains(self) -> Hsv | None:
        if self._hsv is None or not any(limits := _gain_limits(self._hsv)):
            return None
        hue, saturation, value = np.random.uniform(-1, 1, 3).tolist()
        return Hsv(1.0, saturation * limits[1] + 1, value * limits[2] + 1, hue * limits[0] * _HUES)

    def _planes(self, image: Tensor) -> np.ndarray:
        """Its red, green and blue. The setting `bgr` is the chance that they are stored in reverse."""
        return image.numpy() if random.uniform(0, 1) > self._format.bgr else image.numpy()[::-1]
