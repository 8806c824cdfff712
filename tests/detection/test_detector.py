import copy

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torch.nn.utils import prune

import yolo_kernels as yk
from tests.models.support import small_config
from tests.support.backends import cpu_calls
from yolo_kernels.bench import upstream as packages
from yolo_kernels.detection import Detections, Detector, read_picture
from yolo_kernels.detection.letterbox import Letterbox


def save_turned(image, path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=98)


def save_16_bit(image, path):
    Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257).save(path)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("turned.jpg", save_turned),
        ("turned.png", save_turned),
        (
            "turned.tif",
            lambda image, path: image.transpose(Image.Transpose.ROTATE_90).save(path, tiffinfo={274: 6}),
        ),
        ("grey.png", lambda image, path: image.convert("L").save(path)),
        ("alpha.png", lambda image, path: image.convert("RGBA").save(path)),
        ("palette.png", lambda image, path: image.quantize().save(path)),
        ("cmyk.jpg", lambda image, path: image.convert("CMYK").save(path, quality=98)),
        ("deep.png", save_16_bit),
        ("deep.tif", save_16_bit),
        ("写真 é.JPG", lambda image, path: image.save(path, quality=98)),
    ],
)
def test_photos_as_cameras_save_them(detector, photos, tmp_path, name, save):
    giraffe = Image.open(photos[1])
    giraffe = giraffe.convert("L") if name.startswith(("grey", "deep")) else giraffe
    save(giraffe, tmp_path / name)
    found, expected = detector(tmp_path / name), detector(giraffe)
    assert np.abs(found.picture.astype(int) - np.asarray(giraffe.convert("RGB"))).mean() < 5
    assert found.records()[0]["name"] == "giraffe"
    assert yk.ops.box_iou(found.boxes[0, :4], expected.boxes[0, :4], "iou", "xyxy") > 0.8


def test_a_live_model_of_upstreams_in_autoshape_with_a_mask(trained, upstream, photos):
    model = upstream("models.yolo").DetectionModel(copy.deepcopy(trained.yaml))
    model.load_state_dict(trained.state_dict())
    model.names = dict(enumerate(trained.names))
    prune.identity(model.model[1].conv, "weight")
    found = Detector(upstream("models.common").AutoShape(model), size=160, device="cpu")(photos[1])
    torch.testing.assert_close(
        found.boxes, Detector(trained, size=160, device="cpu")(photos[1]).boxes, rtol=1e-3, atol=0
    )
    assert found.records()[0]["name"] == "giraffe"


def test_a_wrappers_preprocessing_is_kept(trained, photos):
    class TakesBgr(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = trained

        def forward(self, x):
            return self.network(x.flip(1))

    picture = read_picture(photos[1])
    found = Detector(TakesBgr(), size=160, device="cpu")(picture[..., ::-1])
    assert found.records()[0]["name"] == "giraffe"
    torch.testing.assert_close(
        found.boxes, Detector(trained, size=160, device="cpu")(picture).boxes, rtol=1e-3, atol=0
    )


def test_a_live_models_hooks_keep_their_effect(trained, photos):
    model = copy.deepcopy(trained)
    model.model[0].bn.register_forward_hook(lambda module, inputs, output: output * 0)
    assert [len(Detector(each, size=160)(photos[1]).boxes) > 0 for each in (trained, model)] == [True, False]


@pytest.mark.parametrize(("width", "height"), [(640, 426), (333, 500), (50, 37), (7680, 4320)])
def test_letterboxing_takes_a_box_back_to_where_it_was(width, height):
    picture, box = np.zeros((height, width, 3), np.uint8), [width // 5, height // 3, width // 2, height - 9]
    picture[box[1] : box[3], box[0] : box[2]] = 255
    letterbox = Letterbox.fit(picture, 320, 32)
    image = letterbox.apply(picture)
    y, x = np.nonzero(image[..., 0] > 127)
    corners = torch.tensor([[x.min(), y.min(), x.max() + 1, y.max() + 1], [-9, -9, 999, 999]]).float()
    assert (max(image.shape), min(image.shape[:2]) % 32) == (320, 0)
    expected = torch.tensor([box, [0, 0, width, height]]).float()
    torch.testing.assert_close(
        letterbox.restore(corners), expected, rtol=0, atol=0.51 * max(width, height) / 320
    )


@pytest.mark.parametrize("shape", [(1, 1), (1, 3000), (3000, 2)])
def test_a_picture_of_any_shape(detector, shape):
    found = detector(np.zeros((*shape, 3), np.uint8))
    assert (found.boxes.shape, found.yolo_text(), found.annotated().size) == ((0, 6), "", shape[::-1])


def test_text_json_and_drawing():
    picture = np.zeros((426, 640, 3), np.uint8)
    found = Detections(torch.tensor([[385.52992, 60.030003, 600.50016, 357.190137, 0.5, 1]]), picture, "a猫")
    assert found.yolo_text() == "1 0.770336 0.489695 0.335891 0.697559\n"
    assert found.yolo_text(scores=True).endswith(" 0.697559 0.500000\n")
    assert found.records() == [
        {"class": 1, "name": "猫", "score": 0.5, "box": [385.53, 60.03, 600.5, 357.19]}
    ]
    drawn = np.asarray(found.annotated())
    assert (drawn[200, 386].any(), drawn[200, 500].any(), picture.any()) == (True, False, False)


def test_a_caption_is_never_drawn_as_placeholders():
    def drawn(name):
        boxes, picture = torch.tensor([[10, 30, 90, 60, 0.5, 0]]), np.zeros((64, 200, 3), np.uint8)
        return Detections(boxes, picture, [name]).annotated().tobytes()

    assert drawn("кот") != drawn("пёс") != drawn("class 0")
    assert drawn("\U0003fffd") == drawn("class 0")  # no font has it


def test_classes_by_name_or_number_and_the_callers_model_is_untouched(trained, photos):
    for classes in ("bowl", ["45"], [45]):
        records = Detector(trained, size=320, classes=classes, conf_thres=0.1)(photos[0]).records()
        assert {record["name"] for record in records} == {"bowl"}
    assert isinstance(trained.head, yk.models.Detect)
    assert hasattr(trained.model[0], "bn")


def test_half_precision(trained, photos):
    full, half = (Detector(trained, size=160, half=half)(photos[1]).boxes for half in (False, True))
    torch.testing.assert_close(half[0], full[0], rtol=0.02, atol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": 100}, "multiple of the model's stride, 32"),
        ({"size": 64000}, "limit of 268,435,456 pixels"),
        ({"size": (64, 100)}, "multiple of the model's stride, 32"),
        ({"half": True, "dtype": torch.bfloat16}, "either `half` or `dtype`"),
        ({"dtype": torch.int8}, "dtype must be"),
        ({"conf_thres": 25}, "conf_thres must be from 0 to 1"),
        ({"classes": ["unicorn"]}, "no class 'unicorn'"),
        ({"classes": [80]}, "classes are 0 to 79"),
        ({"device": "graphics"}, "device must be"),
        ({"device": "cuda:99"}, "no such device"),
    ],
)
def test_bad_settings_are_refused_at_once(trained, settings, message):
    with pytest.raises(ValueError, match=message):
        Detector(trained, **settings)


def test_bad_pictures(detector):
    with pytest.raises(ValueError, match="RGB uint8"):
        detector(np.zeros((4, 4, 3)))
    with pytest.raises(TypeError, match="not Tensor"):
        detector(torch.zeros(3, 4, 4))
    with pytest.raises(ValueError, match=r"'absent\.jpg': No such file"):
        detector("absent.jpg")
    with pytest.raises(ValueError, match="these 5 bytes: it is not a picture"):
        detector(b"hello")
    with pytest.raises(ValueError, match="pass a list"):
        detector(np.zeros((2, 4, 4, 3), np.uint8))
    with pytest.raises(TypeError, match="no setting 'conf'"):
        detector(np.zeros((4, 4), np.uint8), conf=0.5)


def assert_same_boxes(found, expected):
    assert len(found.boxes)
    torch.testing.assert_close(found.boxes, expected.boxes, rtol=1e-3, atol=0.01)


def test_a_list_of_any_kinds_gives_what_each_gives_alone(detector, photos):
    grey = Image.open(photos[1]).convert("L")
    pictures = [photos[1].read_bytes(), photos[0], np.asarray(grey), np.asarray(grey)[..., None]]
    with cpu_calls() as calls:
        found = detector(pictures)
    assert calls.count("nms") == 2 and detector([]) == []
    for each, alone in zip(found, (photos[1], photos[0], grey, grey), strict=True):
        assert_same_boxes(each, detector(alone))
    assert found[2].annotated().mode == "RGB"


def test_a_calls_settings_hold_for_it_alone(trained, detector, photos):
    before, settings = detector(photos[0]), {"conf_thres": 0.05, "classes": "bowl", "size": (128, 256)}
    found = detector(photos[0], **settings)
    assert_same_boxes(found, Detector(trained, **settings)(photos[0]))
    assert {record["name"] for record in found.records()} == {"bowl"} and found.boxes[-1, 4] < 0.25
    assert torch.equal(detector(photos[0]).boxes, before.boxes)


def test_a_rectangular_size_is_the_inputs_shape(trained, photos):
    model, shapes = copy.deepcopy(trained), []
    model.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    found = Detector(model, size=(320, 192))(photos[1])
    assert shapes == [(1, 3, 320, 192)]
    padded = np.pad(read_picture(photos[1]), ((320, 320), (0, 0), (0, 0)), constant_values=114)
    expected = Detector(trained, size=320)(padded).boxes[0, :4] - torch.tensor([0, 320, 0, 320])
    assert yk.ops.box_iou(found.boxes[0, :4], expected, "iou", "xyxy") > 0.9


def test_a_frozen_model_and_a_dtype(trained, detector, photos):
    frozen = yk.freeze(trained, torch.bfloat16)
    found = Detector(frozen, size=320, device="cpu")(photos[1])
    assert torch.equal(found.boxes, Detector(trained, size=320, dtype=torch.bfloat16)(photos[1]).boxes)
    torch.testing.assert_close(found.boxes[0], detector(photos[1]).boxes[0], rtol=0.05, atol=0)
    with pytest.raises(ValueError, match="keeps its dtype"):
        Detector(frozen, dtype=torch.float32)


@pytest.mark.parametrize("is_anchor_free", [False, True])
def test_a_head_of_the_users_own(trained, detector, photos, is_anchor_free):
    class Head(yk.models.Detect):
        def forward(self, features):
            rows = super().forward(features)[0]
            return (
                torch.cat([rows[..., :4], rows[..., 4:5] * rows[..., 5:]], 2).mT if is_anchor_free else rows
            )

    model = copy.deepcopy(trained)
    model.head.__class__ = Head
    assert_same_boxes(Detector(model, size=320)(photos[1]), detector(photos[1]))


def test_a_model_for_grey_pictures(photos):
    model, seen = yk.models.build(small_config() | {"ch": 1}), []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    picture = Image.open(photos[1]).resize((64, 32))
    Detector(model, size=64)(picture)
    expected = torch.tensor(np.asarray(picture.convert("L")))[None, None] / 255
    torch.testing.assert_close(seen[0], expected, rtol=0, atol=0.6 / 255)


def test_a_classifier_is_refused():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    with pytest.raises(ValueError, match=r"it returns a tensor of the shape \(1, 4\)"):
        Detector(model, size=32)


@pytest.mark.skipif(not packages.is_installed("ultralytics"), reason="ultralytics is not installed")
@pytest.mark.parametrize("task", ["seg", "pose"])
def test_the_boxes_of_an_anchor_free_model_with_more_to_say(task):
    model = packages.load("models", "ultralytics").YOLO(f"yolo11n-{task}.yaml")
    found = Detector(model, size=64, conf_thres=0, max_det=3)(np.zeros((64, 64), np.uint8))
    output = model.model.eval()(torch.zeros(1, 3, 64, 64))[0]
    scores = (output[0] if task == "seg" else output)[0, 4 : 4 + len(found.names)]
    assert found.boxes.shape == (3, 6)
    torch.testing.assert_close(found.boxes[0, 4], scores.max(), rtol=1e-3, atol=0)
