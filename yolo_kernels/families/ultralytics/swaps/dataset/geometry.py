"""The package's `Mosaic`, `RandomPerspective` and `MixUp` as canvases for the op. Labels must be boxes."""

import random
from typing import Any, NamedTuple

import numpy as np

from .....ops import BoxRule, Canvas, Tile
from ....datasets import pictures
from ....swapping import Declined, require, require_numbers
from .steps import box_container, flattened, require_dataset, take

_RULE = BoxRule(drops_empty=True)
_LABEL_KEYS = frozenset("im_file shape cls bboxes segments keypoints normalized bbox_format".split())
_PROBED_LABELS = 16  # for the verdict. Each label is checked again when it is used
_MOST_LOADS = 8  # of one sample: two mosaics
_POLYGON_POINTS = 1000


def _has_only_boxes(label: dict[str, Any]) -> bool:
    return (
        label.keys() <= _LABEL_KEYS
        and not len(label.get("segments", ()))
        and label.get("keypoints") is None
        and label["normalized"]
        and label["bbox_format"] == "xywh"
    )


class Scene(NamedTuple):
    """A sample that has not been drawn yet."""

    canvas: Canvas
    options: dict[str, Any]
    """Those of `warp_pictures`."""
    entries: dict[str, Any]
    """Those of the sample that are neither pixels nor boxes."""


class Geometry:
    """Takes over as many of `steps` as it can, from the start, and leaves the `rest`."""

    def __init__(self, dataset: Any, steps: list[Any]) -> None:
        require_dataset(dataset)
        require(dataset.channels == 3, "its pictures do not have three channels")
        are_boxes = not dataset.use_obb and all(map(_has_only_boxes, dataset.labels[:_PROBED_LABELS]))
        require(are_boxes, "its labels are not boxes alone")
        self._dataset, self._instances = dataset, box_container()
        self.rest = rest = list(steps)
        self._mosaic = mosaic = take(rest, "Mosaic")
        take(rest, "CopyPaste")  # it does nothing without polygons, before or after the warp
        self._warp = take(rest, "RandomPerspective")
        take(rest, "CopyPaste")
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
        taken = steps[: len(steps) - len(rest)]
        self._mix = take(
            rest, "MixUp", lambda mix: mix.dataset is dataset and flattened(mix.pre_transform) == taken
        )
        self._idle_cut = take(rest, "CutMix", lambda cut: cut.p == 0)
        take(rest, "Albumentations", lambda extra: extra.transform is None)

    def draw(self, index: Any) -> Scene:
        """A mosaic picks from a buffer of recent pictures. A sample that starts over needs that unchanged."""
        dataset, before = self._dataset, list(self._dataset.buffer)
        tables = dataset.ims, dataset.im_hw0, dataset.im_hw
        oldest = [(i, dataset.ims[i], dataset.im_hw0[i], dataset.im_hw[i]) for i in before[:_MOST_LOADS]]
        try:
            return self._mixed(index)
        except Declined:
            if dataset.buffer != before:
                for i, *values in [*((i, None, None, None) for i in {*dataset.buffer} - {*before}), *oldest]:
                    for table, value in zip(tables, values, strict=True):
                        table[i] = value
                dataset.buffer[:] = before
            raise

    def as_labels(self, scene: Scene) -> dict[str, Any]:
        """The sample as the package's own transforms would have left it."""
        height, width = scene.entries["resized_shape"]
        picture, targets = pictures.drawn(scene.canvas, height, width, **scene.options)
        centres, halves = targets[:, 2:4], targets[:, 4:] / 2
        corners = np.hstack([centres - halves, centres + halves]).clip(0, 1) * np.array(
            [width, height] * 2, np.float32
        )
        no_polygons = np.zeros((0, _POLYGON_POINTS, 2), np.float32)
        instances = self._instances(corners, no_polygons, None, bbox_format="xyxy", normalized=False)
        return scene.entries | {"img": picture, "cls": targets[:, 1:2].copy(), "instances": instances}

    def _mixed(self, index: Any) -> Scene:
        scene = self._warped(index)
        if self._mix and random.uniform(0, 1) <= self._mix.p:
            second = self._warped(self._mix.get_indexes())
            require(second.entries["resized_shape"] == scene.entries["resized_shape"], "their sizes differ")
            scene.options.update(mix=second.canvas, weight=pictures.draw_mix_weight())
        if self._idle_cut:
            random.uniform(0, 1)
        return scene

    def _warped(self, index: Any) -> Scene:
        dataset, mosaic, size = self._dataset, self._mosaic, self._warp.size
        pixels, rows, full_shape = first = self._load(index)
        height, width = pixels.shape[:2]
        entries = {"im_file": dataset.labels[index]["im_file"], "ori_shape": full_shape}
        entries["ratio_pad"] = height / full_shape[0], width / full_shape[1]
        if dataset.rect:
            entries["rect_shape"] = shape = dataset.batch_shapes[dataset.batch[index]]
            size = int(shape[1]), int(shape[0])
        if is_mosaic := random.uniform(0, 1) <= mosaic.p:
            members = [first, *map(self._load, mosaic.get_indexes())]
            height = width = 2 * mosaic.imgsz
            y, x = [int(random.uniform(-margin, width + margin)) for margin in mosaic.border]
            tiles = [
                pictures.mosaic_tile(pixels, pixels.shape, quadrant, (x, y), rows)
                for quadrant, (pixels, rows, _) in enumerate(members)
            ]
        else:
            tiles = [Tile(pixels, 0, 0, width, height, rows)]
        matrix, zoom = self._warp._compute_affine_matrix(pictures.blank(height, width), size)
        entries["resized_shape"] = size[1], size[0]
        return Scene(Canvas(tiles, width, height, matrix, zoom, is_mosaic), {"rule": _RULE}, entries)

    def _load(self, index: Any) -> tuple[np.ndarray, np.ndarray, tuple[int, int]]:
        """Each picture is loaded, in view or not: the package keeps it for the mosaics that follow."""
        label = self._dataset.labels[index]
        require(_has_only_boxes(label), "their labels are not boxes alone")
        rows = np.concatenate([label["cls"], label["bboxes"]], 1)
        pictures.require_labels(rows)
        picture, full_shape, shape = self._dataset.load_image(index)
        return pictures.rgb(picture, shape), rows, full_shape
