"""Draws the random views of training: mosaic, warp, mix-up, HSV and flips, set by upstream's `hyp` keys."""

import math
from collections.abc import Mapping
from random import Random

import numpy

from ..ops import Canvas, Hsv, Tile, warp_pictures
from .dataset import Split

_MIXUP_CONCENTRATION = 32


def augment(
    split: Split, index: int, hyp: Mapping[str, float], random: Random, out: numpy.ndarray, number: int
) -> numpy.ndarray:
    """Fills image `number` of a batch, `out`, with a view in which picture `index` takes part.

    Returns the image's targets.
    """
    size, mix, weight = split.image_size, None, 1.0
    if random.random() < hyp["mosaic"]:
        canvas = _warped(_mosaic(split, index, random), 2 * size, size, hyp, random)
        if random.random() < hyp["mixup"]:
            mix = _warped(_mosaic(split, _any(len(split), random), random), 2 * size, size, hyp, random)
            weight = random.betavariate(_MIXUP_CONCENTRATION, _MIXUP_CONCENTRATION)
    else:
        canvas = _warped([split.centred(index, size, size)], size, size, hyp, random)

    gains = Hsv(*[1 + random.uniform(-hyp[key], hyp[key]) for key in ("hsv_h", "hsv_s", "hsv_v")])
    return warp_pictures(
        canvas,
        out,
        mix=mix,
        weight=weight,
        hsv=None if gains == (1, 1, 1, 0) else gains,  # the round trip through HSV is not exact
        flip_lr=random.random() < hyp["fliplr"],
        flip_ud=random.random() < hyp["flipud"],
        index=number,
    )


def _any(count: int, random: Random) -> int:
    """Unlike `randrange`, `random` promises the same numbers on every version of Python."""
    return int(random.random() * count)


def _mosaic(split: Split, index: int, random: Random) -> list[Tile]:
    """Picture `index` and three others, meeting at a random point of a canvas of twice the size."""
    size, count, tiles = split.image_size, len(split), []
    x, y, own = size // 2 + _any(size, random), size // 2 + _any(size, random), _any(4, random)
    for quadrant in range(4):
        chosen = index if quadrant == own else _any(count, random)
        width, height = split.scaled_sizes[chosen]
        tiles.append(split.tile(chosen, x if quadrant % 2 else x - width, y if quadrant // 2 else y - height))
    return tiles


def _warped(tiles: list[Tile], side: int, size: int, hyp: Mapping[str, float], random: Random) -> Canvas:
    """A square canvas that is tilted, turned, zoomed and sheared about its centre, and seen from near it."""

    def draw(key: str) -> float:
        return hyp[key] * (2 * random.random() - 1)

    zoom, angle, centre = 1 + draw("scale"), math.radians(draw("degrees")), side / 2
    cos, sin = zoom * math.cos(angle), zoom * math.sin(angle)
    shear_x, shear_y = math.tan(math.radians(draw("shear"))), math.tan(math.radians(draw("shear")))
    tilt_x, tilt_y = draw("perspective"), draw("perspective")

    # Each row as it acts on a point's offset from the centre, and then on the point itself.
    rows = []
    for along_x, along_y in (
        (cos - shear_x * sin, sin + shear_x * cos),
        (shear_y * cos - sin, shear_y * sin + cos),
    ):
        shift = (0.5 + draw("translate")) * size
        rows.append((along_x + shift * tilt_x, along_y + shift * tilt_y, shift))
    matrix = [[a, b, c - (a + b) * centre] for a, b, c in (*rows, (tilt_x, tilt_y, 1.0))]
    return Canvas(tiles, side, side, matrix, zoom)
