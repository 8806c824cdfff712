"""What was found in one picture, as numbers, text and a drawing."""

import colorsys
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ..models.boxes import corners_to_centres, normalise

_GOLDEN_TURN = 0.381966  # of the colour wheel, which keeps any few classes' hues apart


@functools.lru_cache(256)
def font_for(name: str, size: int) -> Any:
    """A font that has every letter of `name`, or None. Pillow's own has only ASCII."""
    if name.isascii():
        return ImageFont.load_default(size)
    path = _installed_font(name)
    return path and ImageFont.truetype(path, size)


@functools.lru_cache(4096)
def _installed_font(name: str) -> str | None:
    from matplotlib import font_manager  # it is slow to import, and brings DejaVu Sans

    fonts = [
        font for font in font_manager.fontManager.ttflist if (font.style, font.weight) == ("normal", 400)
    ]
    for font in sorted(fonts, key=lambda font: (font.name != "DejaVu Sans", font.fname)):
        has_letters = all(font_manager.get_font(font.fname).get_char_index(ord(letter)) for letter in name)
        if has_letters and "Last Resort" not in font.name:  # that one has a placeholder for every letter
            return font.fname
    return None


def class_colour(label: int) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(label * _GOLDEN_TURN % 1, 0.65, 1))


@dataclass(frozen=True, eq=False)
class Detections:
    boxes: Tensor
    """(boxes, 6) on the CPU, best first: corners in the picture's pixels, score and class."""
    picture: np.ndarray = field(repr=False)
    names: Sequence[str] = field(repr=False)

    def records(self) -> list[dict[str, Any]]:
        """Each box as plain values, ready for JSON."""
        return [
            {
                "class": int(label),
                "name": self.names[int(label)],
                "score": round(score, 5),
                "box": [round(value, 2) for value in corners],
            }
            for *corners, score, label in self.boxes.tolist()
        ]

    def yolo_text(self, scores: bool = False) -> str:
        """A line of `class x y w h` per box, as fractions of the picture, and its score if asked."""
        height, width = self.picture.shape[:2]
        centres = normalise(corners_to_centres(self.boxes[:, :4]), width=width, height=height).tolist()
        return "".join(
            " ".join([str(int(label)), *(f"{value:.6f}" for value in box + [score] * scores)]) + "\n"
            for box, (score, label) in zip(centres, self.boxes[:, 4:].tolist(), strict=True)
        )

    def annotated(self) -> Image.Image:
        """A copy of the picture with the boxes drawn on it, and their captions over them, the best on top."""
        image = Image.fromarray(self.picture)
        draw, records = ImageDraw.Draw(image), self.records()[::-1]
        line = max(2, round(sum(image.size) / 600))
        for record in records:
            draw.rectangle(record["box"], outline=class_colour(record["class"]), width=line)
        for record in records:
            name = record["name"] if font_for(record["name"], 7 * line) else f"class {record['class']}"
            font, caption = font_for(name, 7 * line), f"{name} {record['score']:.2f}"
            width, height = font.getlength(caption) + 2 * line, 9 * line
            left = max(0, min(record["box"][0], image.width - width))
            top = max(0, record["box"][1] - height)
            draw.rectangle((left, top, left + width, top + height), fill=class_colour(record["class"]))
            draw.text((left + line, top), caption, fill="black", font=font)
        return image
