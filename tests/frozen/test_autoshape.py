"""`freeze` of torch.hub's AutoShape, against the `yolov5` package's own."""

import copy
import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import yolo_kernels as yk
from tests.support.backends import cpu_calls
from yolo_kernels.detection import Detector


@pytest.fixture(scope="module")
def common(upstream):
    return upstream("models.common")


@pytest.fixture(scope="module")
def photos(data):
    return sorted(data.glob("coco128/images/*/*.jpg"))[:3]


@pytest.fixture(scope="module")
def network(upstream, data):
    trained = yk.models.load(data / "yolov5n.pt")
    model = upstream("models.yolo").DetectionModel(copy.deepcopy(trained.yaml))
    model.load_state_dict(trained.state_dict())
    model.names = dict(enumerate(trained.names))
    return model.fuse().eval()


def backend_of(kind, network):
    """Its constructor wants a file, and looks for it online."""
    backend = kind.__new__(kind)
    nn.Module.__init__(backend)
    backend.model = copy.deepcopy(network)
    vars(backend).update(pt=True, fp16=False, nhwc=False, stride=32, names=network.names, w="best.onnx")
    return backend


@pytest.fixture
def hub(common, network):
    return common.AutoShape(backend_of(common.DetectMultiBackend, network))


def assert_same(ours, theirs, is_empty=False):
    assert type(ours) is type(theirs)
    assert (ours.files, ours.s, ours.names, len(ours.t)) == (theirs.files, theirs.s, theirs.names, 3)
    assert all(map(np.array_equal, ours.ims, theirs.ims))
    torch.testing.assert_close(
        (ours.xyxy, ours.xywhn), (theirs.xyxy, theirs.xywhn), rtol=1e-3, atol=2e-3, check_dtype=False
    )
    assert any(map(len, ours.xyxy)) != is_empty


@pytest.mark.parametrize("has_backend", [True, False])
def test_every_kind_of_input(common, network, hub, photos, has_backend):
    hub = hub if has_backend else common.AutoShape(copy.deepcopy(network))
    frozen, pixels = yk.freeze(hub), np.asarray(Image.open(photos[1]))
    arrays = pixels[..., ::-1], pixels[..., 0], pixels.transpose(2, 0, 1), pixels.astype(np.float32)
    for pictures in (photos[1], str(photos[1]), Image.open(photos[1]), *arrays, [*photos, pixels]):
        with cpu_calls() as calls:
            ours = frozen(pictures, size=192)
        assert_same(ours, hub(pictures, size=192))
        assert [calls.count(name) for name in ("screen", "nms")] == [1, 1]
    assert_same(frozen(ims=pixels, size=(96, 192)), hub(pixels, (96, 192)))
    assert_same(frozen(pixels, 128, augment=True), hub(pixels, 128, augment=True))
    assert_same(frozen(np.zeros_like(pixels), 64), hub(np.zeros_like(pixels), 64), is_empty=True)
    images = torch.rand(2, 3, 64, 96)
    torch.testing.assert_close(frozen(images), hub(images), rtol=1e-3, atol=1e-3)
    assert [boxes.shape for boxes in frozen.detect(images, conf_thres=0, max_det=2)] == [(2, 6)] * 2


def test_settings_that_are_set_later(hub, photos):
    """In float32, upstream's shift of each class by 7,680 pixels would round an IoU across the threshold."""
    frozen, counts = yk.freeze(hub), []
    hub.model.register_forward_hook(lambda _, __, rows: rows.double())
    steps = {
        "conf": 0.02,
        "iou": 0.7,
        "multi_label": True,
        "agnostic": True,
        "classes": [45, 99],
        "max_det": 1,
    }
    for name, value in steps.items():
        before = getattr(hub, name)
        setattr(frozen, name, value)
        assert (getattr(hub, name), getattr(frozen, name)) == (before, value)
        setattr(hub, name, value)
        assert_same(ours := frozen(photos, size=192), hub(photos, size=192))
        counts.append(sum(map(len, ours.xyxy)))
    assert len(set(counts)) >= 5
    frozen.conf = 25
    with pytest.raises(AssertionError, match="Invalid Confidence"):
        frozen(photos[0], size=64)


def edit_forward(common, hub, _):
    class Mirrored(common.AutoShape):
        def forward(self, picture, size):
            return super().forward(np.asarray(Image.open(picture))[:, ::-1], size)

    hub.__class__ = Mirrored


def edit_backend(common, hub, monkeypatch):
    stock = common.DetectMultiBackend.forward
    monkeypatch.setattr(common.DetectMultiBackend, "forward", lambda *args, **_: stock(*args).sqrt())


def edit_nms(common, hub, monkeypatch):
    stock = common.non_max_suppression
    monkeypatch.setattr(common, "non_max_suppression", lambda rows, *_, **__: stock(rows, 0.01))


def edit_letterbox(common, hub, monkeypatch):
    stock = common.letterbox
    monkeypatch.setattr(
        common, "letterbox", lambda picture, *args, **kwargs: stock(picture // 2, *args, **kwargs)
    )


def hook_network(common, hub, _):
    hub.model.model.register_forward_pre_hook(lambda _, inputs: inputs[0].view(-1).view_as(inputs[0]).flip(3))


def hook_autoshape(common, hub, _):
    hub.register_forward_pre_hook(lambda _, inputs: (inputs[0], 128))


@pytest.mark.parametrize(
    "edit", [edit_forward, edit_backend, edit_nms, edit_letterbox, hook_network, hook_autoshape]
)
def test_an_edit_keeps_its_effect(common, hub, photos, monkeypatch, edit):
    before = hub(photos[1], 192).xyxy[0]
    edit(common, hub, monkeypatch)
    with cpu_calls() as calls:
        ours = yk.freeze(hub)(photos[1], 192)
    assert_same(ours, hub(photos[1], 192))
    assert "bind_network" in calls
    assert before.shape != ours.xyxy[0].shape or not torch.allclose(before, ours.xyxy[0], atol=0.01)


def test_a_class_that_is_patched_after_freezing(common, hub, photos, monkeypatch):
    frozen = yk.freeze(hub)
    frozen(photos[1], 192)
    edit_backend(common, hub, monkeypatch)
    assert_same(frozen(photos[1], 192), hub(photos[1], 192))


def test_it_is_moved_saved_and_given_to_a_detector(hub, photos):
    frozen = yk.freeze(hub)
    frozen.conf = hub.conf = 0.1
    assert frozen.to("cpu").eval() is frozen and next(frozen.parameters()).device == frozen.device
    torch.save(frozen, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same(loaded(photos[1], 192), hub(photos[1], 192))
    assert Detector(loaded, size=192)(photos[1]).records()[0]["name"] == "giraffe"
    for name in ("model", "load_state_dict", "train"):
        with pytest.raises(AttributeError, match="before `freeze`"):
            getattr(frozen, name)


def test_16_bit_products(hub, photos):
    ours = yk.freeze(hub, torch.bfloat16)(photos[1], 192).xyxy[0]
    torch.testing.assert_close(ours[0], hub(photos[1], 192).xyxy[0][0], rtol=0.02, atol=1)


def test_an_exported_model_is_refused(hub):
    hub.model.pt = False
    with pytest.raises(ValueError, match=r"exported file best\.onnx"):
        yk.freeze(hub)
