import argparse
import copy
import sys
import zipfile
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn

from tests.models.support import assert_same_outputs, settled, small_config
from yolo_kernels import models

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
    ("place", "name", "value", "message"),
    [
        ("model.0", "act", nn.ReLU(), r"model.0.act is a torch.nn.*ReLU, where .* has a SiLU"),
        ("model.0", "act", Attention(), r"model.0.act is a .*Attention"),
        ("model.1", "gate", Attention(), r"model.1 has unknown modules: gate \(.*Attention\)"),
        ("model.1", "gain", nn.Parameter(torch.ones(1)), "model.1 has unknown tensors: gain"),
        ("model.1", "forward", torch.relu, "model.1 has a forward of its own"),
        ("model.2", "add", True, "model.2 has unknown attributes: add"),
        ("model.1.m.0", "add", False, "model.1.m.0.add is False, where .* gives True"),
        ("model.2.m", "kernel_size", 3, "model.2.m.kernel_size is 3"),
        ("model.3", "mode", "bilinear", "model.3.mode is 'bilinear'"),
        ("model.4", "f", 0, "model.4.f is 0"),
        ("model.4.conv", "stride", (1, 1), r"model.4.conv.stride is \[1, 1\]"),
        ("model.4.conv", "bias", nn.Parameter(torch.ones(16)), "model.4.conv has unknown tensors: bias"),
        ("model.4.bn", "bias", nn.Parameter(torch.ones(1)), "the shape of model.4.bn.bias"),
        ("", "yaml", small_config([-1, 1, "CBAM", [16]]), "row 1, .*unknown module 'CBAM'"),
        ("", "yaml", small_config(*ROWS, classic=True), "model.5.classic is False"),
        ("", "hyp", 3, "the saved model is malformed"),
    ],
)
def test_an_edited_model_is_refused(place, name, value, message, original, reload):
    setattr(original.get_submodule(place), name, value)
    with pytest.raises(ValueError, match=f"modèle.pt: {message}"):
        reload(original)


def test_hooks_are_refused(original, reload):
    original.model[1].register_forward_hook(print)
    with pytest.raises(ValueError, match=r"model\.1 has hooks"):
        reload(original)


def test_nothing_in_the_file_runs(reload, tmp_path):
    allowed = set(torch.serialization.get_safe_globals())
    assert reload(models.build(small_config()), extra=Touch(tmp_path / "touched")).nc == 2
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
        (lambda path: path.write_text("<html>Not found</html>"), "not a checkpoint .* starts with b'<htm'"),
        (lambda path: write_zip(path, "images/a.jpg", ""), "a zip archive of something else"),
        (lambda path: write_zip(path, "model/constants.pkl", ""), "a TorchScript export"),
        (lambda path: write_zip(path, "model/data.pkl", "text"), "cannot be read safely"),
        (lambda path: torch.save(nn.Linear(1, 1).state_dict(), path), "for a state dict, use build"),
        (lambda path: torch.save({"model": nn.Linear(1, 1)}, path), r"holds a torch.nn.*Linear, not a YOLO"),
    ],
)
def test_a_foreign_file(write, message, path):
    write(path)
    with pytest.raises(ValueError, match=message):
        models.load(path)


def test_a_missing_file(path):
    with pytest.raises(FileNotFoundError, match=r"modèle\.pt"):
        models.load(path)
