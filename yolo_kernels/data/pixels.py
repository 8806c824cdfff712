"""Turns a decoded picture of any depth and bands into (height, width, 3) RGB bytes, and never blanks it."""

import numpy as np
from PIL import Image, ImageOps

_TIFF_EXTRA_SAMPLES = 338
_TIFF_ALPHA = {1, 2}  # premultiplied, and straight
_SENSOR_RANGES = (255, 1023, 4095, 16383, 65535)  # 8, 10, 12, 14 and 16 bits
_FEWEST_LEVELS = 16
_ALPHA_MARGIN = 8  # a level this near 0 or 255 counts as clear or opaque


def as_viewed(image: Image.Image) -> np.ndarray:
    """Turns the picture by its EXIF orientation, narrows it to 8 bits, and lays transparency over white."""
    tags = getattr(image, "tag_v2", None)
    is_band = tags is not None and not _TIFF_ALPHA & set(tags.get(_TIFF_EXTRA_SAMPLES, ()))
    image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):
        image = Image.fromarray(narrowed(np.asarray(image)))
    if image.has_transparency_data and not is_band:
        return _flattened(image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def narrowed(samples: np.ndarray) -> np.ndarray:
    """Bytes for samples that are deeper, whose file does not say what range they use.

    A 12-bit camera fills only 0 to 4095 of a 16-bit file, so white is the top of the smallest usual range
    that holds the samples. Those that fit none, or only a sliver of one as in a thermal picture, are
    stretched from their lowest to their highest.
    """
    values = samples.astype(np.float64)
    finite = values[np.isfinite(values)]
    if finite.size == 0:
        raise ValueError("none of its samples is a finite number")
    # The extremes may be markers, such as -9999 for "no data" or 65535 for a hot pixel.
    inner = finite[(finite > finite.min()) & (finite < finite.max())]
    typical = inner if inner.size and np.ptp(inner) else finite
    low, high = typical.min(), typical.max()
    ranges = (1, *_SENSOR_RANGES) if samples.dtype.kind == "f" else _SENSOR_RANGES
    black, white = 0, next((top for top in ranges if high <= top), high)
    is_sliver = (high - low) * 255 < _FEWEST_LEVELS * white
    if low < high and (low < 0 or is_sliver):
        black, white = low, high
    levels = (np.nan_to_num(values, nan=black).clip(black, white) - black) / (white - black)
    return (levels * 255).round().astype(np.uint8)


def _flattened(image: Image.Image) -> np.ndarray:
    """Lays RGBA over white, if its fourth band is a mask: mostly clear or opaque, and opaque somewhere.

    Any other fourth band, such as infrared or an unused byte of zeros, is dropped. If that choice leaves
    one flat colour, as a white logo over white does, the next one that shows something is taken.
    """
    counts = np.array(image.getchannel("A").histogram())
    clear, opaque = counts[:_ALPHA_MARGIN].sum(), counts[-_ALPHA_MARGIN:].sum()
    is_mask = opaque > 0 and 2 * (clear + opaque) > counts.sum()

    def over(background: str | None) -> np.ndarray:
        flat = (
            Image.alpha_composite(Image.new("RGBA", image.size, background), image) if background else image
        )
        return np.asarray(flat.convert("RGB"))

    backgrounds = ("white", "black", None) if is_mask else (None, "white", "black")
    varied = (pixels for pixels in map(over, backgrounds) if (pixels != pixels[0, 0]).any())
    return over(backgrounds[0]) if (pixels := next(varied, None)) is None else pixels
