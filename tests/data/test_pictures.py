"""Pictures as sensors and tools save them. None is blanked, and none loses a page without a word."""

import io
import re

import cv2
import numpy as np
import pytest
from PIL import Image

from yolo_kernels.data.pictures import read_pages, read_picture

RGB = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
GREY = RGB[..., 0]


def written(path, samples):
    """By OpenCV, which writes the depths that Pillow cannot."""
    assert cv2.imwrite(
        str(path), samples if samples.ndim == 2 else samples[..., [2, 1, 0, 3][: samples.shape[2]]]
    )
    return path


def assert_near(pixels, expected, levels=1):
    np.testing.assert_allclose(
        pixels.astype(int), np.broadcast_to(np.atleast_3d(expected), pixels.shape), atol=levels
    )


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        (np.float32, 0, 1),
        (np.float32, 0, 255),
        (np.float32, -2.5, 2.5),
        (np.float32, 0, 1e-4),
        (np.float32, 290, 310),
        (np.int32, 0, 255),
        (np.int32, 0, 2**30),
        (np.int16, -1024, 3071),
        (np.uint16, 0, 255),
        (np.uint16, 0, 1023),
        (np.uint16, 0, 4095),
        (np.uint16, 0, 65535),
        (np.uint16, 29000, 30000),
    ],
)
def test_grey_of_any_depth_and_range(dtype, black, white, tmp_path):
    samples = (black + GREY / 255 * (white - black)).astype(dtype)
    assert_near(read_picture(written(tmp_path / "a.tif", samples)), GREY, 2)


@pytest.mark.parametrize(("dtype", "marker"), [(np.float32, np.nan), (np.float32, -9999), (np.uint16, 65535)])
def test_a_marker_does_not_flatten_the_rest(dtype, marker, tmp_path):
    samples = (GREY / 255 * 4095).astype(dtype)
    samples[:8] = marker
    assert_near(read_picture(written(tmp_path / "a.tif", samples))[8:], GREY[8:])


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("white", [255, 4095, 65535])
def test_16_bit_colour(name, white, tmp_path):
    assert_near(read_picture(written(tmp_path / name, (RGB / 255 * white).round().astype(np.uint16))), RGB)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("band", [GREY * 0, GREY // 5, GREY], ids=["unused", "dim", "bright"])
def test_a_fourth_band_that_is_no_mask_is_dropped(name, band, tmp_path):
    assert_near(read_picture(written(tmp_path / name, np.dstack([RGB, band]))), RGB, 0)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize(("colour", "background"), [(0, 255), (255, 0)])
def test_a_cut_out_stands_out_from_its_background(name, colour, background, tmp_path):
    shape = np.tri(32, 48, dtype=bool)
    logo = np.dstack([np.full_like(RGB, colour), shape * np.uint8(255)])
    Image.fromarray(logo).save(tmp_path / name, lossless=True)
    assert_near(read_picture(tmp_path / name), np.where(shape, colour, background), 0)


@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.webp"])
def test_every_page_is_read_or_the_file_is_refused(name, tmp_path):
    first, *others = (Image.fromarray(RGB // divisor) for divisor in (1, 2, 3))
    first.save(tmp_path / name, save_all=True, append_images=others, lossless=True)
    pages = list(read_pages(tmp_path / name))
    assert [(pixels.max(), count) for pixels, count in pages] == [(255, 3), (127, 3), (85, 3)]
    with pytest.raises(ValueError, match="it has 3 pages or frames"):
        read_picture(tmp_path / name)


def test_a_preview_is_not_a_page(tmp_path):
    photo, preview = Image.fromarray(RGB), Image.fromarray(RGB[:8, :8])
    photo.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[preview])
    preview = Image.fromarray(RGB[:8, :8])
    preview.encoderinfo = {"tiffinfo": {254: 1}}
    photo.save(tmp_path / "a.tif", save_all=True, append_images=[preview])
    assert [read_picture(tmp_path / name).shape for name in ("a.jpg", "a.tif")] == [RGB.shape] * 2


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
@pytest.mark.parametrize("seed", range(4))
def test_a_jpeg_needs_all_its_pixels_but_no_end_marker(options, seed, tmp_path):
    file, path = io.BytesIO(), tmp_path / "a.jpg"
    noise = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8)
    Image.fromarray(noise).resize((160, 120)).save(file, "JPEG", **options)
    content = file.getvalue()
    path.write_bytes(content[:-2])
    assert_near(read_picture(path), np.asarray(Image.open(file)), 0)
    markers = [match.start() for match in re.finditer(rb"\xff[\xd0-\xd7\xda]", content)]
    for length in (len(content) - 9, len(content) - 30, *markers[1:]):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="truncated"):
            read_picture(path)


def test_a_refusal_says_what_the_file_is(tmp_path):
    (tmp_path / "a.heic").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    written(tmp_path / "colour.tif", RGB.astype(np.float32))
    written(tmp_path / "void.tif", np.full((4, 4), np.nan, np.float32))
    Image.fromarray(RGB).save(tmp_path / "raw.dng", "TIFF", tiffinfo={254: 1})
    causes = {"a.heic": "HEIC", "colour.tif": "float colours", "void.tif": "finite", "raw.dng": "raw file"}
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=f"{name}': .*{cause}"):
            read_picture(tmp_path / name)
