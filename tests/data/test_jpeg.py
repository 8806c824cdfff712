import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.support.programs import picture
from yolo_kernels.data import jpeg
from yolo_kernels.data.dataset import _resized
from yolo_kernels.data.jpeg import decode_jpeg, read_jpeg
from yolo_kernels.data.pictures import read_picture


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.jpg"


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(
    "options",
    [{}, {"subsampling": 0}, {"progressive": True}, {"restart_marker_rows": 1}, {"comment": b"\xff\xc0" * 9}],
    ids=str,
)
def test_the_rows_that_are_asked_for_have_the_whole_pictures_pixels(mode, options, path, monkeypatch):
    monkeypatch.setattr(jpeg, "_empty", lambda *shape: np.zeros(shape, np.uint8))
    picture(104, 200).convert(mode).save(path, **options)
    np.testing.assert_array_equal(read_jpeg(path), read_picture(path))
    for longer_side in (0, 30, 8):
        whole = decode_jpeg(path, 1, longer_side).pixels
        assert len(whole) == {0: 200, 30: 100, 8: 25}[longer_side]
        for share in np.linspace(0.01, 0.99, 23):
            rows = int(share * len(whole)) + 2
            np.testing.assert_array_equal(decode_jpeg(path, share, longer_side).pixels[:rows], whole[:rows])


def test_memory_is_used_again_only_once_no_view_is_left(path):
    picture().save(path)
    view, expected = read_jpeg(path)[5:, ::-1], read_picture(path)[5:, ::-1]
    picture(seed=1).save(path)
    assert len({read_jpeg(path).ctypes.data for _ in range(12)}) == 1
    np.testing.assert_array_equal(view, expected)


def test_the_other_rows_are_not_decoded(path, monkeypatch):
    picture(64, 200).save(path)
    monkeypatch.setattr(jpeg, "_empty", lambda *shape: np.zeros(shape, np.uint8))
    assert not read_jpeg(path, 0.25)[60:].any()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation(orientation, path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    picture().save(path, exif=exif)
    pixels, size = decode_jpeg(path, 0.5)
    np.testing.assert_array_equal(pixels[:24], read_picture(path)[:24])
    assert size == read_picture(path).shape[1::-1]


def test_other_files_are_left_to_the_general_reader(path):
    assert read_jpeg(path) is None
    for image, options in ((picture().convert("CMYK"), {}), (picture(), {"format": "PNG"})):
        image.save(path, **options)
        assert read_jpeg(path) is None
    picture().save(path)
    path.write_bytes(path.read_bytes()[:-200])
    assert read_jpeg(path) is None


def test_a_reduced_photograph_is_within_half_a_level(data, path):
    Image.open(data / "coco128/images/train2017/000000000009.jpg").resize((1280, 960)).save(path, quality=90)
    reduced, size = decode_jpeg(path, 1, 200)
    assert (reduced.shape, size) == ((480, 640, 3), (1280, 960))
    assert abs(_resized(reduced, 200, 150).astype(int) - _resized(read_picture(path), 200, 150)).mean() < 0.5
