import argparse
import copy
import struct
import sys
import zipfile
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from tests.models.support import assert_same_outputs, settled, small_config
from yolo_kernels import models
from yolo_kernels.models.variants import GhostConv

ROWS = [[-1, 1, "C3", [16]], [-1, 1, "SPPF", [16, 5]], [-1, 1, "nn.Upsample", ["None", 2, "nearest"]]]


class Attention(nn.Module):
    pass


class Touch:
    """Creates a file when an ordinary unpickler loads it."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.fixture
def original(upstream_model, images):
    return settled(upstream_model(copy.deepcopy(small_config(*ROWS))), images)


@pytest.fixture
def reload(path):
    def save_and_load(model, **others):
        torch.save({"model": model, **others}, path)
        return models.load(path)

    return save_and_load


def test_the_2022_release(data, upstream, monkeypatch, images):
    random_state = torch.get_rng_state()
    model = models.load(data / "yolov5n.pt")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not model.training
    assert (model.nc, model.names[0], model.names[79]) == (80, "person", "toothbrush")
    assert (model.hyp["weight_decay"], model.stride.tolist()) == (0.001, [8, 16, 32])
    assert all(weight.dtype == torch.float32 and weight.requires_grad for weight in model.parameters())

    for name in ("models", "models.common", "models.yolo"):
        monkeypatch.setitem(sys.modules, name, upstream(name))
    expected = torch.load(data / "yolov5n.pt", weights_only=False)["model"].float()
    assert_same_outputs(model, expected, images)


def test_a_training_checkpoint(original, reload, images):
    ema = copy.deepcopy(original).half()
    ema.model[-1].anchors *= 1.5
    ema.model[0].conv.weight.data *= -1
    ema.names = {1: "chien", 0: "chat"}
    ema.hyp = {"box": numpy.float64(0.25), "anchors": 3}
    model = reload(
        original,
        ema=ema,
        best_fitness=numpy.array([0.5]),
        optimizer=torch.optim.SGD(original.parameters(), 0.1).state_dict(),
        opt={"save_dir": Path("runs"), "more": argparse.Namespace(epochs=3)},
    )
    assert model.names == ["chat", "chien"]
    assert (model.hyp["box"], model.hyp["anchors"], model.hyp["obj"]) == (0.25, 3, 1.0)
    assert_same_outputs(model, ema.float(), images)


def test_a_fused_checkpoint(original, reload, images):
    assert_same_outputs(reload(original.fuse()), original, images)


def test_synchronised_normalisation_and_its_settings(original, reload, images):
    original.model[0].bn.eps = 0.5
    model = reload(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(original)))
    assert_same_outputs(model, original, images)


@pytest.mark.parametrize("fused", [False, True])
def test_our_own_pickled_model(fused, reload, images):
    model = settled(models.build(small_config(*ROWS, classic=True, activation="nn.ReLU()")), images)
    assert_same_outputs(reload(model.fuse() if fused else model), model, images)


def test_an_activation_changed_in_the_code_is_kept(original, reload, images):
    for block in list(original.modules()):
        if hasattr(block, "act"):
            block.act = nn.LeakyReLU(0.3)
    model = reload(original)
    assert model.yaml["activation"] == "nn.LeakyReLU(negative_slope=0.3)"
    assert_same_outputs(model, original, images)


@pytest.mark.parametrize(
    ("place", "name", "value"),
    [
        ("model.0", "act", nn.GELU("tanh")),
        ("model.0", "bn", nn.GroupNorm(4, 16)),
        ("model.0", "bn", nn.BatchNorm2d(16, affine=False).eval()),
        ("model.1", "m", nn.Sequential()),
        ("model.1", "cv1", GhostConv(16, 8).eval()),
        ("model.1.m.0", "add", False),
        ("model.2", "m", nn.AvgPool2d(3, 1, 1)),
        ("model.3", "mode", "bilinear"),
        ("model.2", "f", 0),
        ("model.4.conv", "stride", (1, 1)),
        ("model.4.conv", "bias", nn.Parameter(torch.ones(16))),
        ("", "yaml", small_config()),
    ],
)
def test_an_edit_of_standard_parts_is_kept(place, name, value, original, reload, images, path):
    setattr(original.get_submodule(place), name, value)
    original.save = range(6)
    model = reload(original)
    assert_same_outputs(model, original, images)
    models.save(model.fuse(), path)
    assert_same_outputs(models.load(path), original, images, 1e-3)


def test_upstreams_own_activation_classes(original, upstream, reload, images):
    activations = upstream("utils.activations")
    original.model[0].act, original.model[4].act = activations.Mish(), activations.Hardswish()
    assert_same_outputs(reload(original), original, images, 1e-4)


def test_pruned_channels_and_masks(original, reload, images):
    """As a slimming script does it: the tensors shrink, and the layers' attributes stay as they were."""
    first, second = original.model[1].m[0].cv1, original.model[1].m[0].cv2
    for tensor in [first.conv.weight, *first.bn.parameters(), first.bn.running_mean, first.bn.running_var]:
        tensor.data = tensor.data[:5]
    second.conv.weight.data = second.conv.weight.data[:, :5]
    prune.l1_unstructured(original.model[0].conv, "weight", 0.5)
    model = reload(nn.DataParallel(original))
    assert_same_outputs(model, original.cpu(), images)
    assert model.model[1].m[0].cv1.conv.out_channels == 5


FORK = r".*`yolo-kernels run detect\.py`"


@pytest.mark.parametrize(
    ("place", "name", "value", "message"),
    [
        ("model.0", "act", Attention(), f"model.0.act is a .*Attention, which is not a standard block{FORK}"),
        ("model.1", "gate", nn.Sigmoid(), f"model.1 has the modules .*'gate'.*, but a standard C3 has{FORK}"),
        ("model.1", "gain", nn.Parameter(torch.ones(1)), f"the model has tensors .*model.1.gain{FORK}"),
        ("model.1", "forward", torch.relu, f"model.1 has a forward of its own{FORK}"),
        ("model.2", "add", True, f"model.2 has attributes that a standard SPPF lacks: add{FORK}"),
        ("model.4.bn", "bias", nn.Parameter(torch.ones(1)), "the shape of model.4.bn.bias"),
        ("model.4", "bn", nn.BatchNorm2d(8), "model.4 does not fit .* of 8 channels is given 16"),
        ("model.4", "conv", nn.Conv2d(8, 16, 1), "model.4 does not fit the layers before it"),
        ("", "hyp", 3, "the saved model is malformed"),
    ],
)
def test_an_edit_that_needs_code_or_cannot_run_is_refused(place, name, value, message, original, reload):
    setattr(original.get_submodule(place), name, value)
    with pytest.raises(ValueError, match=f"modèle.pt: {message}"):
        reload(original)


def test_a_segmentation_model_is_named(upstream, reload):
    with pytest.raises(ValueError, match=r"SegmentationModel, not .*`yolo-kernels run segment/predict\.py`"):
        reload(object.__new__(upstream("models.yolo").SegmentationModel))


def test_a_model_of_the_ultralytics_package_is_named(upstream, reload):
    from ultralytics.nn.tasks import DetectionModel

    with pytest.raises(ValueError, match=r"anchor-free YOLOv5u .*yolo_kernels\.patch"):
        reload(object.__new__(DetectionModel))


def test_hooks_are_refused(original, reload):
    original.model[1].register_forward_hook(print)
    with pytest.raises(ValueError, match=r"model\.1 has hooks"):
        reload(original)


@pytest.mark.parametrize("is_zip", [True, False])
def test_nothing_in_the_file_runs(is_zip, path, tmp_path):
    allowed = set(torch.serialization.get_safe_globals())
    contents = {"model": models.build(small_config()), "extra": Touch(tmp_path / "touched")}
    torch.save(contents, path, _use_new_zipfile_serialization=is_zip)
    assert models.load(path).nc == 2
    assert not (tmp_path / "touched").exists()
    assert set(torch.serialization.get_safe_globals()) == allowed


@pytest.mark.parametrize(("kept", "message"), [(0, "is empty"), (2, "is truncated"), (-100, "is truncated")])
def test_a_truncated_file(kept, message, path):
    torch.save({"model": models.build(small_config())}, path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"modèle.pt: the file {message}"):
        models.load(path)


def test_damaged_weights(path):
    model = models.build(small_config())
    torch.save({"model": model}, path)
    weights = model.model[0].conv.weight.detach().numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weights, weights[::-1]))
    with pytest.raises(ValueError, match="the file is damaged"):
        models.load(path)


def write_zip(path, name, content):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(name, content)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_text("<html>Not found</html>"), "a web page"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (lambda path: path.write_bytes(struct.pack("<3iq", 0, 2, 5, 64000)), "Darknet weights"),
        (lambda path: path.write_text("other"), "not a PyTorch checkpoint: .* starts with b'other'"),
        (lambda path: write_zip(path, "images/a.jpg", ""), "a zip archive of something else"),
        (lambda path: write_zip(path, "model/constants.pkl", ""), "a TorchScript export"),
        (lambda path: write_zip(path, "model/data.pkl", "text"), "cannot be read safely"),
        (lambda path: torch.save(nn.Linear(1, 1).state_dict(), path), "for a state dict, use build"),
        (lambda path: torch.save({"model": nn.Linear(1, 1)}, path), r"is a torch.nn.*Linear, not a YOLO"),
    ],
)
def test_a_foreign_file(write, message, path):
    write(path)
    with pytest.raises(ValueError, match=message):
        models.load(path)


def test_a_missing_file(path):
    with pytest.raises(FileNotFoundError, match=r"modèle\.pt"):
        models.load(path)
