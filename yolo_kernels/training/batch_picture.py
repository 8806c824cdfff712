"""A picture of a batch with its boxes, which shows at a glance whether labels and augmentation are right."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from ..detection.detections import class_colour, font_for
from ..files import writing
from ..models.boxes import centres_to_corners

_MOST_IMAGES = 16
_COLUMNS = 4
_SIDE = 320  # of each image, in pixels
_GAP = 4
_TEXT = 16  # the legend's letters
_MOST_CLASSES = 80
_LONGEST_NAME = 40


def write_batch_picture(images: Tensor, targets: Tensor, names: Sequence[str], path: Path) -> None:
    """Lays out square uint8 images in a grid, over a legend of the boxes' colours, as a JPEG file."""
    images, targets = images[:_MOST_IMAGES], targets[targets[:, 0] < _MOST_IMAGES]
    pitch, rows = _SIDE + _GAP, math.ceil(len(images) / _COLUMNS)
    legend = _legend(targets[:, 1].unique().int().tolist()[:_MOST_CLASSES], names, _COLUMNS * pitch - _GAP)
    sheet = Image.new("RGB", (legend.width, rows * pitch + legend.height), "white")
    sheet.paste(legend, (0, rows * pitch))
    for number, planes in enumerate(images):
        image = Image.fromarray(planes.permute(1, 2, 0).numpy()).resize((_SIDE, _SIDE))
        draw, own = ImageDraw.Draw(image), targets[targets[:, 0] == number]
        for label, *corners in torch.cat([own[:, 1:2], centres_to_corners(own[:, 2:]) * _SIDE], 1).tolist():
            draw.rectangle(corners, outline=class_colour(int(label)), width=2)
        sheet.paste(image, (number % _COLUMNS * pitch, number // _COLUMNS * pitch))
    with writing(path) as file:
        sheet.save(file, "JPEG", quality=80, optimize=True)


def _legend(labels: list[int], names: Sequence[str], width: int) -> Image.Image:
    line = 2 * _TEXT
    legend = Image.new("RGB", (width, line * (len(labels) + 1)), "white")
    draw, left, top = ImageDraw.Draw(legend), _GAP, _TEXT // 2
    for label in labels:
        name = " ".join(names[label].split())[:_LONGEST_NAME]
        name = name if font_for(name, _TEXT) else f"class {label}"
        font = font_for(name, _TEXT)
        length = round(font.getlength(name)) + 3 * _TEXT
        if left + length > width:
            left, top = _GAP, top + line
        draw.rectangle((left, top, left + _TEXT, top + _TEXT), fill=class_colour(label))
        draw.text((left + 1.5 * _TEXT, top), name, fill="black", font=font)
        left += length
    return legend.crop((0, 0, width, top + line - _TEXT // 2))
