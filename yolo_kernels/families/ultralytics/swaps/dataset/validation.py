"""The package's `LetterBox` and `Format` as one call of the fused op. Their own code moves the labels."""

import random
from typing import Any

from .....ops import Canvas, Tile, warp_pictures
from ....datasets import pictures
from ....datasets.pictures import Allocate
from ....swapping import require
from .steps import flattened, is_known, require_dataset

_BILINEAR = 1  # cv2.INTER_LINEAR
_OTHER_MAPS = "semantic_mask", "depth"


class ValidationSamples:
    verdict = "swapped"

    def __init__(self, dataset: Any, _: Any) -> None:
        require_dataset(dataset)
        steps = flattened(dataset.transforms)
        require(
            len(steps) == 2 and is_known(steps[0], "LetterBox") and is_known(steps[1], "Format"),
            "its transforms are not a known `LetterBox` and `Format`",
        )
        self._dataset, (self._letterbox, self._format) = dataset, steps
        require(dataset.channels == 3, "its pictures do not have three channels")
        require(
            self._letterbox.interpolation == _BILINEAR and type(self._letterbox.padding_value) is int,
            "its `LetterBox` has another interpolation or padding",
        )

    def sample(self, index: Any, allocate: Allocate) -> dict[str, Any]:
        labels = self._dataset.get_image_and_label(index)
        require(not any(key in labels for key in _OTHER_MAPS), "they have masks or depth maps")
        pixels, box = pictures.rgb(labels["img"]), self._letterbox.get_params(labels)
        tile = Tile(pixels, int(box["left"]), int(box["top"]), *map(int, box["new_unpad"]))
        canvas = Canvas(
            [tile], tile.left + tile.width + int(box["right"]), tile.top + tile.height + int(box["bottom"])
        )
        labels["img"], labels["resized_shape"] = pictures.blank(canvas.height, canvas.width), box["new_shape"]
        labels = self._letterbox.apply_instances(labels, box)

        params, image = self._format.get_params(labels), allocate(canvas.height, canvas.width)
        planes = image.numpy() if random.uniform(0, 1) > self._format.bgr else image.numpy()[::-1]
        warp_pictures(canvas, planes, fill=self._letterbox.padding_value)
        del labels["img"]  # so that the keys are in the package's order
        return self._format.apply_instances(labels | {"img": image}, params)
