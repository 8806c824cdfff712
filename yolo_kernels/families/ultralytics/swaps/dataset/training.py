"""The package's default training transforms for detection, as one call of the fused op.

They are `Mosaic`, `CopyPaste`, `RandomPerspective`, `MixUp`, `CutMix`, `Albumentations`, `RandomHSV`, two of
`RandomFlip`, and `Format`. From the first one that is not known or that needs real pixels, such as an
installed Albumentations, the rest run as written.
"""

import contextlib
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from .....ops import BoxRule, Canvas, Hsv, Tile, warp_pictures
from ....datasets import pictures
from ....datasets.pictures import Allocate
from ....swapping import Declined, require, require_numbers
from .steps import LABEL_KEYS, box_container, flattened, is_known, require_dataset

_RULE = BoxRule(drops_empty=True)
_HUES = 180
_MIX_CONCENTRATION = 32.0  # both parameters of the beta distribution that mix-up's weight comes from
_MOST_LOADS = 8  # of one sample: two mosaics
_PROBED_LABELS = 32
_FLIPS = {"horizontal": "flip_lr", "vertical": "flip_ud"}


def gain_limits(transform: Any) -> list[Any]:
    return [transform.hgain, transform.sgain, transform.vgain]


def draw_gains(limits: list[Any]) -> Hsv | None:
    if not any(limits):
        return None
    hue, saturation, value = np.random.uniform(-1, 1, 3).tolist()
    return Hsv(1.0, saturation * limits[1] + 1, value * limits[2] + 1, hue * limits[0] * _HUES)


def _has_only_boxes(label: dict[str, Any]) -> bool:
    return (
        label.keys() | {"shape"} == LABEL_KEYS
        and not len(label["segments"])
        and label["keypoints"] is None
        and label["normalized"]
        and label["bbox_format"] == "xywh"
    )


class _Layer(NamedTuple):
    """A sample before mix-up."""

    canvas: Canvas
    entries: dict[str, Any]
    """Those of the sample that are neither pixels nor boxes."""


class TrainingSamples:
    def __init__(self, dataset: Any, _: Any) -> None:
        require_dataset(dataset)
        require(dataset.channels == 3, "its pictures do not have three channels")
        require(all(map(_has_only_boxes, dataset.labels[:_PROBED_LABELS])), "its labels are not boxes alone")
        self._dataset, self._instances = dataset, box_container()
        self._rest = flattened(dataset.transforms)
        self._take_geometry()
        self._take_finish()
        names = [getattr(step, "__name__", type(step).__name__) for step in self._rest]
        self.verdict = f"swapped up to `{names[0]}`" if names else "swapped"

    def _take(self, name: str, is_wanted: Any = lambda _: True) -> Any:
        """Takes the next transform over, if it is a known one of this name."""
        if self._rest and is_known(self._rest[0], name) and is_wanted(self._rest[0]):
            return self._rest.pop(0)
        return None

    def _take_geometry(self) -> None:
        dataset, before = self._dataset, list(self._rest)
        self._mosaic = mosaic = self._take("Mosaic")
        self._take("CopyPaste")  # it does nothing without polygons, before or after the warp
        self._warp = self._take("RandomPerspective")
        self._take("CopyPaste")
        require(mosaic and self._warp, "it does not start with a known `Mosaic` and `RandomPerspective`")
        require_numbers(mosaic.p)
        require(
            mosaic.n == 4
            and mosaic.dataset is dataset
            and mosaic.pre_transform is None
            and type(mosaic.imgsz) is int
            and len(mosaic.border) == 2
            and all(-mosaic.imgsz <= margin <= 0 for margin in mosaic.border)
            and not (dataset.rect and mosaic.p > 0)
            and self._warp.size is not None,
            "its `Mosaic` or `RandomPerspective` has unusual settings",
        )
        geometry = before[: len(before) - len(self._rest)]
        self._mix = self._take(
            "MixUp", lambda mix: mix.dataset is dataset and flattened(mix.pre_transform) == geometry
        )
        self._idle_cut = self._take("CutMix", lambda cut: cut.p == 0)

    def _take_finish(self) -> None:
        """The colours, flips and format are taken over together or not at all."""
        before = list(self._rest)
        self._take("Albumentations", lambda extra: extra.transform is None)
        self._hsv = self._take("RandomHSV", lambda hsv: pictures.are_gains(gain_limits(hsv)))
        self._flips = list(
            iter(lambda: self._take("RandomFlip", lambda flip: flip.direction in _FLIPS), None)
        )
        self._format = self._take(
            "Format",
            lambda last: (
                (last.bbox_format, last.normalize, last.batch_idx) == ("xywh", True, True)
                and not (last.return_mask or last.return_keypoint or last.return_obb)
            ),
        )
        if self._format is None:
            self._rest = before

    def sample(self, index: Any, allocate: Allocate) -> Any:
        with self._undoing_loads():
            layer = self._layer(index)
            options: dict[str, Any] = {"rule": _RULE}
            if self._mix and random.uniform(0, 1) <= self._mix.p:
                second = self._layer(self._mix.get_indexes())
                require(
                    second.entries["resized_shape"] == layer.entries["resized_shape"], "their sizes differ"
                )
                options.update(
                    mix=second.canvas, weight=np.random.beta(_MIX_CONCENTRATION, _MIX_CONCENTRATION)
                )
            if self._idle_cut:
                random.uniform(0, 1)
            labels = self._formatted(layer, options, allocate) if self._format else self._raw(layer, options)
        for transform in self._rest:
            labels = transform(labels)
        return labels

    def _formatted(self, layer: _Layer, options: dict[str, Any], allocate: Allocate) -> dict[str, Any]:
        if self._hsv:
            options["hsv"] = draw_gains(gain_limits(self._hsv))
        for flip in self._flips:
            name = _FLIPS[flip.direction]
            options[name] = options.get(name, False) != (random.random() < flip.p)
        image = allocate(*layer.entries["resized_shape"])
        planes = image.numpy() if random.uniform(0, 1) > self._format.bgr else image.numpy()[::-1]
        targets = warp_pictures(layer.canvas, planes, **options)
        columns = {"cls": targets[:, 1:2], "bboxes": targets[:, 2:], "batch_idx": targets[:, 0]}
        return (
            layer.entries | {"img": image} | {key: torch.from_numpy(x.copy()) for key, x in columns.items()}
        )

    def _raw(self, layer: _Layer, options: dict[str, Any]) -> dict[str, Any]:
        """The sample as `RandomPerspective` and `MixUp` leave it."""
        height, width = layer.entries["resized_shape"]
        picture, targets = pictures.drawn(layer.canvas, height, width, **options)
        centres, halves = targets[:, 2:4], targets[:, 4:] / 2
        corners = np.hstack([centres - halves, centres + halves]).clip(0, 1) * np.float32([width, height] * 2)
        no_polygons = np.zeros((0, 1000, 2), np.float32)
        instances = self._instances(corners, no_polygons, None, bbox_format="xyxy", normalized=False)
        return layer.entries | {"img": picture, "cls": targets[:, 1:2].copy(), "instances": instances}

    def _layer(self, index: Any) -> _Layer:
        dataset, mosaic = self._dataset, self._mosaic
        tile, full_shape = self._tile(index)
        entries = {
            "im_file": dataset.labels[index]["im_file"],
            "ori_shape": full_shape,
            "resized_shape": None,
            "ratio_pad": (tile.height / full_shape[0], tile.width / full_shape[1]),
        }
        size, tiles, height, width = self._warp.size, [tile], tile.height, tile.width
        if dataset.rect:
            entries["rect_shape"] = shape = dataset.batch_shapes[dataset.batch[index]]
            size = int(shape[1]), int(shape[0])
        if is_mosaic := random.uniform(0, 1) <= mosaic.p:
            tiles += [self._tile(other)[0] for other in mosaic.get_indexes()]
            height = width = 2 * mosaic.imgsz
            y, x = [int(random.uniform(-margin, width + margin)) for margin in mosaic.border]
            tiles = [
                Tile(
                    own.pixels, *pictures.quadrant_corner(quadrant, (x, y), own.width, own.height), *own[3:6]
                )
                for quadrant, own in enumerate(tiles)
            ]
        matrix, zoom = self._warp._compute_affine_matrix(pictures.blank(height, width), size)
        entries["resized_shape"] = size[1], size[0]
        return _Layer(Canvas(tiles, width, height, matrix, zoom, clip_boxes=is_mosaic), entries)

    def _tile(self, index: Any) -> tuple[Tile, tuple[int, int]]:
        """Each picture is loaded, in view or not: the package keeps it for the mosaics that follow."""
        label = self._dataset.labels[index]
        require(_has_only_boxes(label), "their labels are not boxes alone")
        rows = np.concatenate([label["cls"], label["bboxes"]], 1)
        pictures.require_labels(rows)
        picture, full_shape, (height, width) = self._dataset.load_image(index)
        pixels = pictures.rgb(picture)
        require(pixels.shape[:2] == (height, width), "their cached pictures were resized")
        return Tile(pixels, 0, 0, width, height, rows), full_shape

    @contextlib.contextmanager
    def _undoing_loads(self) -> Iterator[None]:
        """A mosaic picks from a buffer of recent pictures. A sample that starts over needs it unchanged."""
        dataset = self._dataset
        tables, before = (dataset.ims, dataset.im_hw0, dataset.im_hw), list(dataset.buffer)
        oldest = [(i, dataset.ims[i], dataset.im_hw0[i], dataset.im_hw[i]) for i in before[:_MOST_LOADS]]
        try:
            yield
        except Declined:
            if dataset.buffer != before:
                for i, *values in [*((i, None, None, None) for i in {*dataset.buffer} - {*before}), *oldest]:
                    for table, value in zip(tables, values, strict=True):
                        table[i] = value
                dataset.buffer[:] = before
            raise
