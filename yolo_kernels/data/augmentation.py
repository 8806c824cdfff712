"""Random training views of a picture: mosaic, warp, mix-up, HSV and flips, set by upstream's `hyp` keys."""

import math
from collections.abc import Mapping

import numpy
from numpy.random import Generator

from .dataset import GREY, Sample, Split, grey_canvas, paste, paste_centred
from .opencv import cv2

# A warped box is kept if it is this many pixels across, and this fraction of it is still in view.
_SMALLEST_SIDE = 2
_SMALLEST_FRACTION = 0.1
_MIXUP_CONCENTRATION = 32
_HUES = 180  # OpenCV's hue is half the angle, to fit a byte


def augment(split: Split, index: int, hyp: Mapping[str, float], random: Generator) -> Sample:
    """A square view of `split.image_size` pixels in which picture `index` takes part."""
    size = split.image_size
    if random.random() < hyp["mosaic"]:
        sample = warp(mosaic(split, index, random), size, hyp, random)
        if random.random() < hyp["mixup"]:
            other = warp(mosaic(split, int(random.integers(len(split))), random), size, hyp, random)
            sample = mix(sample, other, random.beta(_MIXUP_CONCENTRATION, _MIXUP_CONCENTRATION))
    else:
        canvas = grey_canvas(size, size)
        sample = warp(Sample(canvas, paste_centred(split[index], canvas)[0]), size, hyp, random)

    gains = 1 + random.uniform(-1, 1, 3) * [hyp["hsv_h"], hyp["hsv_s"], hyp["hsv_v"]]
    sample = Sample(scale_hsv(sample.pixels, gains), sample.labels)
    for axis, key in enumerate(("flipud", "fliplr")):
        if random.random() < hyp[key]:
            sample = flip(sample, axis)
    return sample


def mosaic(split: Split, index: int, random: Generator) -> Sample:
    """Picture `index` and three others, meeting at a random point of a canvas of twice the size."""
    size = split.image_size
    canvas, labels = grey_canvas(2 * size, 2 * size), []
    x, y = random.integers(size // 2, 3 * size // 2, 2)
    for quadrant, chosen in enumerate(random.permutation([index, *random.integers(len(split), size=3)])):
        sample = split[chosen]
        height, width = sample.pixels.shape[:2]
        labels.append(
            paste(sample, canvas, x if quadrant % 2 else x - width, y if quadrant // 2 else y - height)
        )
    return Sample(canvas, numpy.concatenate(labels))


def warp(sample: Sample, size: int, hyp: Mapping[str, float], random: Generator) -> Sample:
    """Tilt, turn, zoom and shear a square picture about its centre, and cut out `size` pixels near it."""

    def draw(key: str) -> float:
        return random.uniform(-hyp[key], hyp[key])

    centre, tilt, turn, place = (numpy.eye(3) for _ in range(4))
    zoom = 1 + draw("scale")
    centre[:2, 2] = -len(sample.pixels) / 2
    tilt[2, :2] = draw("perspective"), draw("perspective")
    turn[:2] = cv2.getRotationMatrix2D((0, 0), draw("degrees"), zoom)
    place[0, 1], place[1, 0] = (math.tan(math.radians(draw("shear"))) for _ in range(2))
    place[:2, 2] = (0.5 + draw("translate")) * size, (0.5 + draw("translate")) * size
    matrix = place @ turn @ tilt @ centre
    pixels = cv2.warpPerspective(sample.pixels, matrix, (size, size), borderValue=(GREY,) * 3)

    boxes = sample.labels[:, 1:]
    points = boxes[:, [[0, 1], [2, 1], [0, 3], [2, 3]]] @ matrix[:, :2].T + matrix[:, 2]
    points = (points[..., :2] / points[..., 2:]).clip(0, size)
    low, high = points.min(1), points.max(1)
    full_areas = (boxes[:, 2:] - boxes[:, :2]).prod(1) * zoom**2
    kept = ((high - low).min(1) > _SMALLEST_SIDE) & ((high - low).prod(1) > _SMALLEST_FRACTION * full_areas)
    return Sample(pixels, numpy.hstack([sample.labels[:, :1], low, high])[kept])


def mix(first: Sample, second: Sample, weight: float) -> Sample:
    pixels = cv2.addWeighted(first.pixels, weight, second.pixels, 1 - weight, 0)
    return Sample(pixels, numpy.concatenate([first.labels, second.labels]))


def scale_hsv(pixels: numpy.ndarray, gains: numpy.ndarray) -> numpy.ndarray:
    """Multiply hue, saturation and value by three gains."""
    if (gains == 1).all():
        return pixels  # the round trip through HSV is not exact
    table = numpy.arange(256)[:, None] * gains
    table[:, 0] %= _HUES
    scaled = cv2.LUT(cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV), table.clip(0, 255).astype(numpy.uint8)[None])
    return cv2.cvtColor(scaled, cv2.COLOR_HSV2RGB)


def flip(sample: Sample, axis: int) -> Sample:
    """Mirror the rows (axis 0) or the columns (axis 1)."""
    edges = [1, 3] if axis else [2, 4]
    labels = sample.labels.copy()
    labels[:, edges] = sample.pixels.shape[axis] - labels[:, edges[::-1]]
    return Sample(cv2.flip(sample.pixels, axis), labels)
