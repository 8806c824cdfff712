"""Upstream's `LoadImagesAndLabels.__getitem__`, as one call of the fused op."""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .....ops import BoxRule, Canvas, Hsv, Tile, warp_pictures
from ....datasets import pictures
from ....datasets.pictures import Allocate
from ....swapping import behind, method_of, require, require_numbers
from ... import versions
from .mosaic import Mosaics
from .stages import known, known_global, known_loader, stage_of
from .warping import INSET, Layer, Warps


def draw_gains(*limits: Any) -> Hsv | None:
    if not any(limits):
        return None
    hue, saturation, value = np.random.uniform(-1, 1, 3).tolist()
    return Hsv(hue * limits[0] + 1, saturation * limits[1] + 1, value * limits[2] + 1)


class Samples:
    """Raises `Declined` unless `stock`, and all that it calls with these settings, are known versions."""

    verdict = "swapped"

    def __init__(self, dataset: Any, stock: Any) -> None:
        self._traits = traits = known(versions.SAMPLE, "__getitem__", stock)
        self._dataset, self._scope, self._hyp = dataset, stock.__globals__, dataset.hyp
        self._load, _ = known_loader(dataset, stock, traits.calls_methods)
        known_global(versions.LETTERBOX, stock, "letterbox")
        known(versions.BOX_FORMATS, "xyxy2xywhn", self._scope["xywhn2xyxy"], self._scope["xyxy2xywhn"])
        self._rule, self._albumentations = BoxRule(inset=INSET), None
        if dataset.augment:
            self._check_augmentation(stock)
        if dataset.mosaic:
            self._mosaics = Mosaics(dataset, stage_of(dataset, stock, "load_mosaic", traits.calls_methods))
            self._rule = self._mosaics.warps.rule
            require_numbers(self._hyp["mosaic"], self._hyp["mixup"])
            if self._hyp["mixup"] > 0:
                known_global(versions.MIXUP, stock, "mixup")

    def _check_augmentation(self, stock: Any) -> None:
        self._warps = Warps(stock, self._hyp)
        known_global(versions.HSV, stock, "augment_hsv")
        self._limits = [self._hyp[name] for name in ("hsv_h", "hsv_s", "hsv_v")]
        require(pictures.are_gains(self._limits), "its HSV gains are not small numbers")
        require_numbers(self._hyp["flipud"], self._hyp["fliplr"])
        extra = self._dataset.albumentations
        if not versions.ALBUMENTATIONS.match(method_of(extra, "__call__")) or extra.transform:
            self._albumentations, self.verdict = extra, "swapped, with Albumentations run as written"

    def sample(self, index: Any, allocate: Allocate) -> tuple[Tensor, Tensor, Any, Any]:
        dataset, hyp = self._dataset, self._hyp
        index = dataset.indices[index]
        options: dict[str, Any] = {"rule": self._rule}
        second = shapes = None
        if dataset.mosaic and random.random() < hyp["mosaic"]:
            layer = self._mosaics.draw(index)
            if random.random() < hyp["mixup"]:
                is_own = self._traits.mixes_own_share
                second = self._mosaics.draw(
                    random.choice(dataset.indices) if is_own else random.randint(0, dataset.n - 1)
                )
                options.update(mix=second.canvas, weight=pictures.draw_mix_weight())
        else:
            layer, shapes = self._letterboxed(index)
            options["rule"] = self._warps.rule if dataset.augment else self._rule

        if self._albumentations is None:
            image, finish = allocate(layer.height, layer.width), self._draw_finish()
            targets = warp_pictures(layer.canvas, image.numpy(), **options, **finish)
            targets = self._with_corners(targets, layer, second, finish)
        else:
            picture, targets = pictures.drawn(layer.canvas, layer.height, layer.width, **options)
            labels = self._with_corners(targets, layer, second, {})[:, 1:].copy()
            image, targets = self._finished(*self._albumentations(picture, labels), allocate)
        return image, torch.from_numpy(targets), getattr(dataset, self._traits.files)[index], shapes

    def _letterboxed(self, index: Any) -> tuple[Layer, Any]:
        """Also gives what validation needs to take boxes back to the file's pixels."""
        dataset = self._dataset
        picture, (full_height, full_width), (height, width) = self._load(dataset, index)
        pixels, labels = pictures.rgb(picture, (height, width)), dataset.labels[index]
        pictures.require_labels(labels)
        shape = dataset.batch_shapes[dataset.batch[index]] if dataset.rect else (dataset.img_size,) * 2
        require(
            all(isinstance(side, int | np.integer) for side in shape), "their size is not in whole pixels"
        )
        ratio = min(shape[0] / height, shape[1] / width)
        ratio = ratio if dataset.augment else min(ratio, 1.0)
        size = round(width * ratio), round(height * ratio)
        padding = (shape[1] - size[0]) / 2, (shape[0] - size[1]) / 2
        # Upstream shifts the boxes by half a pixel more than the picture when the padding is odd.
        frame = float(padding[0]), float(padding[1]), float(ratio * width), float(ratio * height)
        tile = Tile(pixels, int(padding[0]), int(padding[1]), *size, labels, frame)
        canvas = Canvas([tile], int(shape[1]), int(shape[0]), clip_boxes=False)
        if dataset.augment:
            view = self._warps.draw(canvas.height, canvas.width)
            canvas = canvas._replace(matrix=view.matrix, zoom=view.zoom)
        shapes = (full_height, full_width), ((height / full_height, width / full_width), padding)
        return Layer(canvas, canvas.height, canvas.width), shapes

    def _draw_finish(self) -> dict[str, Any]:
        """The options of the op for the HSV gains and the flips."""
        return {"hsv": draw_gains(*self._limits), **self._draw_flips()} if self._dataset.augment else {}

    def _draw_flips(self) -> dict[str, Any]:
        hyp = self._hyp
        return {"flip_ud": random.random() < hyp["flipud"], "flip_lr": random.random() < hyp["fliplr"]}

    def _with_corners(
        self, targets: np.ndarray, first: Layer, second: Layer | None, flips: dict[str, Any]
    ) -> np.ndarray:
        """Adds the boxes that the op did not move, in the order of their layers."""
        groups = [targets]
        for place, layer in ((0, first), (2, second)):
            if layer and layer.corners is not None and len(labels := layer.corners):
                normalised = self._scope["xyxy2xywhn"]
                labels[:, 1:] = normalised(labels[:, 1:], layer.width, layer.height, clip=True, eps=INSET)
                groups.insert(place, _targets(labels, flips))
        return targets if len(groups) == 1 else np.concatenate(groups)

    def _finished(self, picture: Any, labels: Any, allocate: Allocate) -> tuple[Tensor, np.ndarray]:
        """Colours and flips what Albumentations returned, which may be any kind of array."""
        if pictures.can_recolour(picture):
            image, finish = allocate(*picture.shape[:2]), self._draw_finish()
            warp_pictures(pictures.whole(picture[..., ::-1]), image.numpy(), **finish)
        else:
            behind(self._scope["augment_hsv"])(picture, *self._limits)
            finish = self._draw_flips()
            axes = [0, *(axis for axis, name in ((1, "flip_ud"), (2, "flip_lr")) if finish[name])]
            image = torch.from_numpy(np.flip(picture.transpose(2, 0, 1), tuple(axes)).copy())
        return image, _targets(labels, finish)


def _targets(labels: np.ndarray, flips: dict[str, Any]) -> np.ndarray:
    """Rows of class, x, y, w and h, flipped in place, behind a column for the image's number."""
    targets = np.zeros((len(labels), 6), np.float32)
    if len(labels):
        for column, name in ((1, "flip_lr"), (2, "flip_ud")):
            if flips.get(name):
                labels[:, column] = 1 - labels[:, column]
        targets[:, 1:] = labels
    return targets
