import numpy
import pytest
from PIL import ExifTags, Image

from tests.support.programs import BOXES, LINES, picture
from yolo_kernels.data.data_file import DataFile
from yolo_kernels.data.dataset import Split
from yolo_kernels.data.settings import read_hyperparameters
from yolo_kernels.ops import Canvas, warp_pictures


@pytest.fixture
def parse(data_file):
    def write_and_parse(text, encoding="utf-8"):
        data_file.write_text(text, encoding)
        return DataFile(data_file)

    return write_and_parse


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "names",
    [
        "nc:\t'3.0'\nnames:\n\t- no\n\t- 007\n\t- chèvre",
        "nc: 3\r\nnames: [no, 007, chèvre]",
        "names:\n  1: '007'\n  0: no\n  2: chèvre  # a goat\nnc:",
    ],
)
def test_names_stay_as_they_are_written(names, encoding, parse):
    assert parse(names, encoding).names == ["no", "007", "chèvre"]


@pytest.mark.parametrize(
    "text",
    [
        "train: images",
        "path:\ntrain: ./images/\ndownload: exit 1",
        "path: ..\ntrain: données\\images",
        "path: données\ntrain: images",
        "train: ../images",
        "train: [images, list.txt]",
        "train: list.txt",
    ],
)
def test_ways_to_name_the_pictures(text, parse, data_file, monkeypatch):
    folder = data_file.parent
    monkeypatch.chdir(folder.parent)
    (folder / "list.txt").write_text("\ufeff" + "".join(f"./images/{index}.png\r\n\n" for index in range(8)))
    for clutter in ("._0.png", "Thumbs.db"):
        (folder / "images" / clutter).touch()
    found = parse(f"{text}\nnc: 2").pictures("train")
    assert [path.resolve() for path in found] == [folder / f"images/{index}.png" for index in range(8)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected lines of the form"),
        ("names: [a", "not valid YAML"),
        ("train: images", "`names` must list the classes"),
        ("names: cat, dog", "`names` must list the classes"),
        ("names: {1: a, 2: b}", "has no class 0"),
        ("nc: two", "`nc` must be a whole number"),
        ("nc: 1000000000000", "`nc` must be a whole number from 1 to 32,768"),
        ("nc: 2\ntrain: ~nobody-at-all", "`train` is not at"),
        ("nc: 3\nnames: [a, b]", "`nc` is 3, but `names` has 2"),
        ("nc: 2\ntrain:", "there is no `train:` entry"),
        ("nc: 2\ntrain: {a: b}", "`train` a path or a list of paths"),
        ("nc: 2\ntrain: photos", "`train` is not at .*données.photos or "),
        ("nc: 2\ntrain: labels", "names .*labels, which has no pictures"),
        ("nc: 2\ntrain: data.yaml", "line 1: there is no picture 'nc: 2'"),
    ],
)
def test_a_bad_data_file(text, message, parse):
    with pytest.raises(ValueError, match=rf"data\.yaml.* {message}"):
        parse(text).pictures("train")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 0.1", "unknown hyperparameter 'lr'"),
        ("lr0: 0,1", "lr0 must be a number, not '0,1'"),
        ("lr0: -1", "lr0 must be finite and not negative"),
        ("fliplr: 50", "fliplr must lie between 0 and 1"),
    ],
)
def test_a_bad_hyperparameter(text, message, tmp_path):
    (tmp_path / "hyp.yaml").write_text(text)
    with pytest.raises(ValueError, match=rf"hyp\.yaml: {message}"):
        read_hyperparameters(tmp_path / "hyp.yaml", ["lr0", "fliplr"])


def test_an_exponent_needs_no_point(tmp_path):
    (tmp_path / "hyp.yaml").write_text("lr0: 1e-3")
    assert read_hyperparameters(tmp_path / "hyp.yaml", ["lr0"]) == {"lr0": 0.001}


def test_a_picture_with_no_label_file_is_reported_as_background(data_file, capsys):
    (data_file.parent / "labels/3.txt").unlink()
    split = Split(DataFile(data_file), "train", 64)
    assert [len(labels) for labels in split.labels] == [2, 2, 2, 0, 2, 2, 2, 2]
    assert "3.png: has no label file" in capsys.readouterr().out


def test_every_bad_file_is_named_at_once(data_file):
    (data_file.parent / "labels/1.txt").write_text("\n7 0.5 0.5 0.1 0.1")
    (data_file.parent / "images/5.png").write_text("<html>")
    with pytest.raises(ValueError, match=r"(?s)2 of the files.*1\.txt, line 2: the class is 7.*5\.png"):
        Split(DataFile(data_file), "train", 64)


def test_a_split_with_no_labels(data_file):
    (data_file.parent / "labels").rename(data_file.parent / "elsewhere")
    with pytest.raises(ValueError, match="`train` has no labels"):
        Split(DataFile(data_file), "train", 64)


def save_turned(image, path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=100, subsampling=0)


def save_deep_grey(image, path):
    Image.fromarray(numpy.asarray(image.convert("L"), numpy.uint16) * 257).save(path)


@pytest.mark.parametrize(
    ("name", "save", "mode"),
    [
        ("0.JPG", save_turned, "RGB"),
        ("0.png", save_turned, "RGB"),
        ("0.tif", save_turned, "RGB"),
        ("0.png", save_deep_grey, "L"),
        ("0.png", lambda image, path: image.convert("L").save(path), "L"),
        ("0.png", lambda image, path: image.convert("RGBA").save(path), "RGB"),
        ("0.jpg", lambda image, path: image.convert("CMYK").save(path, quality=100), "RGB"),
    ],
)
def test_photos_as_cameras_save_them(name, save, mode, data_file):
    (data_file.parent / "images/0.png").unlink()
    save(picture(), data_file.parent / "images" / name)
    split = Split(DataFile(data_file), "train", 64)
    assert split.sizes[0] == (64, 48)
    pixels = numpy.empty((48, 64, 3), numpy.uint8)
    warp_pictures(Canvas([split.tile(0, 0, 0)], 64, 48), pixels.transpose(2, 0, 1))
    numpy.testing.assert_allclose(pixels, picture().convert(mode).convert("RGB"), atol=4)
    assert split.labels[0].tolist() == BOXES.tolist()


def test_bccd(bccd, capsys):
    splits = [Split(DataFile(bccd), name, 64) for name in ("train", "val", "test")]
    assert sum(map(len, splits)) == 364
    assert sum(len(labels) for split in splits for labels in split.labels) == 4888 - 2
    assert capsys.readouterr().out.count("dropped a box that has no area") == 2


@pytest.mark.parametrize(
    "line", ["data/images/0.png", "/content/set/images/0.png", '"C:\\set\\images\\0.png"']
)
def test_a_list_that_was_made_elsewhere(line, parse, data_file):
    data_file.with_name("train.txt").write_text(line)
    assert parse("train: train.txt\nnc: 2").pictures("train") == [data_file.parent / "images/0.png"]


def test_a_listed_picture_is_not_taken_from_another_folder(parse, data_file):
    (data_file.parent / "images/train.txt").write_text("data/others/0.png")
    with pytest.raises(ValueError, match="line 1: there is no picture"):
        parse("train: images/train.txt\nnc: 2").pictures("train")


@pytest.mark.parametrize(("shape", "points"), [("[2, 2]", " .2 .4 .3 .6"), ("[2, 3]", " .2 .4 2 0 0 0")])
def test_a_pose_data_set_gives_its_boxes(shape, points, parse, data_file):
    (data_file.parent / "labels/0.txt").write_text(LINES.replace("\n", f"{points}\n"))
    split = Split(parse(f"train: images\nnc: 2\nkpt_shape: {shape}"), "train", 64)
    assert split.labels[0].tolist() == BOXES.tolist()
    with pytest.raises(ValueError, match="`kpt_shape` asks for 56 values"):
        Split(parse("train: images\nnc: 2\nkpt_shape: [17, 3]"), "train", 64)


def test_what_a_split_leaves_out_is_named(data_file, capsys):
    (data_file.parent / "images/8.CR2").touch()
    picture().save(data_file.parent / "images/9.tif", save_all=True, append_images=[picture()])
    assert len(Split(DataFile(data_file), "train", 64)) == 9
    report = capsys.readouterr().out
    assert "8.CR2" in report and "9.tif: has 2 pages" in report
