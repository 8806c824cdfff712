"""The built-in architectures, as configurations in upstream's YAML format."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .config import Config

# The multiples of depth and of width for each size of YOLOv5.
_SCALES = {"n": (0.33, 0.25), "s": (0.33, 0.5), "m": (0.67, 0.75), "l": (1.0, 1.0), "x": (1.33, 1.25)}

# Anchors in pixels, by pyramid level. Level n has a stride of 2**n.
_Anchors = dict[int, list[float]]
_P5_ANCHORS: _Anchors = {
    3: [10, 13, 16, 30, 33, 23],
    4: [30, 61, 62, 45, 59, 119],
    5: [116, 90, 156, 198, 373, 326],
}
_P6_ANCHORS: _Anchors = {
    3: [19, 27, 44, 40, 38, 94],
    4: [96, 68, 86, 152, 180, 137],
    5: [140, 301, 303, 264, 238, 542],
    6: [436, 615, 739, 380, 925, 792],
}
# Upstream publishes no anchors for level 2, so it gets those of level 3 at half the size.
_P2_ANCHORS: _Anchors = {2: [side / 2 for side in _P5_ANCHORS[3]], **_P5_ANCHORS}
_TINY_ANCHORS: _Anchors = {4: [10, 14, 23, 27, 37, 58], 5: [81, 82, 135, 169, 344, 319]}


class _Rows:
    """Writes the rows of a configuration. Each method returns the index of the last row that it adds."""

    def __init__(self) -> None:
        self._rows: list[list[Any]] = []
        self._backbone_length = 0

    def add(self, module: str, *arguments: Any, repeats: int = 1, source: int | list[int] = -1) -> int:
        self._rows.append([source, repeats, module, list(arguments)])
        return len(self._rows) - 1

    def join(self, other: int) -> int:
        return self.add("Concat", 1, source=[-1, other])

    def upsample_and_join(self, other: int) -> int:
        self.add("nn.Upsample", None, 2, "nearest")
        return self.join(other)

    def start_head(self) -> None:
        self._backbone_length = len(self._rows)

    def detect(self, outputs: dict[int, int], anchors: _Anchors, size: str = "l") -> Config:
        """End in a Detect over `outputs`, the row of each level, and return the whole configuration."""
        self.add("Detect", "nc", "anchors", source=[outputs[level] for level in anchors])
        depth, width = _SCALES[size]
        return {
            "nc": 80,
            "depth_multiple": depth,
            "width_multiple": width,
            "anchors": list(anchors.values()),
            "backbone": self._rows[: self._backbone_length],
            "head": self._rows[self._backbone_length :],
        }


def _yolov5(size: str, anchors: _Anchors) -> Config:
    """A C3 backbone, then a path down the pyramid and one back up, over the levels that have anchors."""
    finest, coarsest = min(anchors), max(anchors)
    widths = {2: 128, 3: 256, 4: 512, 5: 768, coarsest: 1024}
    depths = {3: 6, 4: 9}
    rows = _Rows()
    backbone, lateral, outputs = {}, {}, {}

    rows.add("Conv", 64, 6, 2, 2)
    for level in range(2, coarsest + 1):
        rows.add("Conv", widths[level], 3, 2)
        backbone[level] = rows.add("C3", widths[level], repeats=depths.get(level, 3))
    rows.add("SPPF", widths[coarsest], 5)

    rows.start_head()
    for level in reversed(range(finest, coarsest)):
        lateral[level + 1] = rows.add("Conv", widths[level], 1, 1)
        rows.upsample_and_join(backbone[level])
        outputs[level] = rows.add("C3", widths[level], False, repeats=1 if level == 2 else 3)
    for level in range(finest + 1, coarsest + 1):
        rows.add("Conv", widths[level - 1], 3, 2)
        rows.join(lateral[level])
        outputs[level] = rows.add("C3", widths[level], False, repeats=3)
    return rows.detect(outputs, anchors, size)


def _yolov3(spp: bool = False) -> Config:
    """Darknet-53 under a feature pyramid."""
    rows = _Rows()
    backbone, outputs = {}, {}

    rows.add("Conv", 32, 3, 1)
    for level, repeats in enumerate((1, 2, 8, 8, 4), start=1):
        rows.add("Conv", 32 * 2**level, 3, 2)
        backbone[level] = rows.add("Bottleneck", 32 * 2**level, repeats=repeats)

    rows.start_head()
    rows.add("Bottleneck", 1024, False)
    if spp:
        rows.add("SPP", 512, [5, 9, 13])
    else:
        rows.add("Conv", 512, 1, 1)
    rows.add("Conv", 1024, 3, 1)
    rows.add("Conv", 512, 1, 1)
    outputs[5] = rows.add("Conv", 1024, 3, 1)

    rows.add("Conv", 256, 1, 1, source=-2)
    rows.upsample_and_join(backbone[4])
    rows.add("Bottleneck", 512, False)
    rows.add("Bottleneck", 512, False)
    rows.add("Conv", 256, 1, 1)
    outputs[4] = rows.add("Conv", 512, 3, 1)

    rows.add("Conv", 128, 1, 1, source=-2)
    rows.upsample_and_join(backbone[3])
    rows.add("Bottleneck", 256, False)
    outputs[3] = rows.add("Bottleneck", 256, False, repeats=2)
    return rows.detect(outputs, _P5_ANCHORS)


def _yolov3_classic() -> Config:
    return _yolov3() | {"activation": "nn.LeakyReLU(0.1)", "classic": True}


def _yolov3_tiny() -> Config:
    rows = _Rows()
    backbone, outputs = {}, {}

    for level in range(5):
        backbone[level] = rows.add("Conv", 16 * 2**level, 3, 1)
        rows.add("nn.MaxPool2d", 2, 2, 0)
    rows.add("Conv", 512, 3, 1)
    rows.add("nn.ZeroPad2d", [0, 1, 0, 1])
    rows.add("nn.MaxPool2d", 2, 1, 0)

    rows.start_head()
    rows.add("Conv", 1024, 3, 1)
    rows.add("Conv", 256, 1, 1)
    outputs[5] = rows.add("Conv", 512, 3, 1)

    rows.add("Conv", 128, 1, 1, source=-2)
    rows.upsample_and_join(backbone[4])
    outputs[4] = rows.add("Conv", 256, 3, 1)
    return rows.detect(outputs, _TINY_ANCHORS)


ARCHITECTURES: dict[str, Callable[[], Config]] = {
    **{
        f"yolov5{size}{suffix}": partial(_yolov5, size, anchors)
        for suffix, anchors in (("", _P5_ANCHORS), ("6", _P6_ANCHORS), ("-p2", _P2_ANCHORS))
        for size in _SCALES
    },
    "yolov5-p2": partial(_yolov5, "l", _P2_ANCHORS),
    "yolov3": _yolov3,
    "yolov3-spp": partial(_yolov3, spp=True),
    "yolov3-tiny": _yolov3_tiny,
    "yolov3-classic": _yolov3_classic,
}

NAMES = tuple(ARCHITECTURES)
