import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import yolo_kernels as yk
from tests.models.support import assert_same_outputs, settled, small_config
from yolo_kernels import models
from yolo_kernels.models.layers import MODULES


@pytest.fixture
def model(images):
    model = settled(models.build(small_config([-1, 1, "C3", [16]], activation="nn.ReLU()")), images)
    model.names = ["chat", "no"]
    model.hyp["box"] = 0.25
    model.head.anchors *= 1.5
    model.model[0].bn.eps = 0.5
    return model


def version_1():
    """A file as the first release wrote it. Never edit this: add another version beside it."""
    return {
        "format": "yolo-kernels",
        "version": 1,
        "config": {
            "nc": 1,
            "ch": 1,
            "depth_multiple": 1.0,
            "width_multiple": 1.0,
            "anchors": [[2, 2]],
            "activation": "nn.ReLU()",
            "backbone": [[-1, 1, "Conv", [8, 1, 2]], [-1, 1, "Conv", [8, 1, 1]]],
            "head": [[[-1], 1, "Detect", ["nc", "anchors"]]],
        },
        "names": ["cell"],
        "hyp": {"box": 0.25},
        "folded": ["model.1"],
        "batch_norms": {"model.0.bn": {"eps": 1.0, "momentum": 0.5}},
        "weights": {
            "model.0.conv.weight": torch.full((8, 1, 1, 1), 5.0),
            "model.0.bn.weight": torch.ones(8),
            "model.0.bn.bias": torch.zeros(8),
            "model.0.bn.running_mean": torch.ones(8),
            "model.0.bn.running_var": torch.full((8,), 3.0),
            "model.0.bn.num_batches_tracked": torch.tensor(7),
            "model.1.conv.weight": torch.ones(8, 8, 1, 1),
            "model.1.conv.bias": torch.ones(8),
            "model.2.anchors": torch.tensor([[[3.0, 4.0]]]),
            "model.2.m.0.weight": torch.ones(6, 8, 1, 1),
            "model.2.m.0.bias": torch.full((6,), -136.0),  # 8 * (8 * (5 - 1) / sqrt(3 + 1) + 1)
        },
        "training": {"epoch": 3},
    }


def version_2():
    """The same model in the second version. Never edit this either."""

    def node(kind, children=(), **settings):
        return {"kind": kind, "settings": settings, "children": dict(children)}

    def conv(in_channels, out_channels, stride, bias):
        sizes = {"kernel_size": [1, 1], "stride": [stride, stride], "padding": [0, 0], "dilation": [1, 1]}
        widths = {"in_channels": in_channels, "out_channels": out_channels, "groups": 1}
        return node("nn.Conv2d", **sizes, **widths, bias=bias, padding_mode="zeros")

    act = node("nn.ReLU", inplace=True)
    norm = node(
        "nn.BatchNorm2d", num_features=8, eps=1.0, momentum=0.5, affine=True, track_running_stats=True
    )
    predictors = node("nn.ModuleList", {"0": conv(8, 6, 1, True)})
    layers = {
        "0": node("Conv", {"conv": conv(1, 8, 2, False), "bn": norm, "act": act}, folded=False),
        "1": node("Conv", {"conv": conv(8, 8, 1, True), "act": act}, folded=True),
        "2": node("Detect", {"m": predictors}, nc=1, no=6, nl=1, na=1, stride=[2.0], classic=False),
    }
    kept = {key: value for key, value in version_1().items() if key not in ("folded", "batch_norms")}
    return kept | {"version": 2, "modules": node("nn.Sequential", layers), "sources": [-1, -1, [-1]]}


@pytest.mark.parametrize("version", [version_1, version_2])
def test_every_version_opens(version, path):
    torch.save(version(), path)
    model = models.load(path)
    assert model(torch.ones(1, 1, 2, 2))[0].tolist() == [[[1, 1, 6, 8, 0.5, 0.5]]]
    assert (model.names, model.hyp["box"], model.model[0].bn.momentum) == (["cell"], 0.25, 0.5)
    assert models.load_training_state(path) == {"epoch": 3}


def test_version_1_is_saved_again_as_version_2_with_nothing_lost(path):
    expected = version_2()
    torch.save(version_1(), path)
    models.save(models.load(path), path, models.load_training_state(path))
    written = torch.load(path, weights_only=True)
    torch.testing.assert_close(written.pop("weights"), expected.pop("weights"), rtol=0, atol=0)
    assert written.pop("hyp").items() >= expected.pop("hyp").items()
    assert written == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "version 3, and this release reads up to version 2; upgrade yolo-kernels"),
        ({"names": []}, "needs 1 class names"),
        ({"batch_norms": {"model.0.bn": {"eps": "1", "momentum": 0.5}}}, "model.0.bn has an eps"),
        ({"weights": {}}, "lacks the tensor model.0.conv.weight"),
        ({"folded": ["model.9"]}, "malformed: 'model.9'"),
    ],
)
def test_a_file_that_cannot_be_read(change, message, path):
    torch.save(version_1() | change, path)
    with pytest.raises(ValueError, match=message):
        models.load(path)


@pytest.mark.parametrize(
    "prepare",
    [lambda model: model, yk.patch, models.DetectionModel.fuse, nn.SyncBatchNorm.convert_sync_batchnorm],
)
def test_a_round_trip(prepare, model, path, images):
    random_state = torch.get_rng_state()
    models.save(prepare(copy.deepcopy(model)), path)
    loaded = models.load(path)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (loaded.names, loaded.hyp, loaded.yaml) == (model.names, model.hyp, model.yaml)
    assert_same_outputs(loaded, model, images)


def test_upstreams_model_can_be_saved(upstream_model, path, images):
    original = settled(upstream_model(copy.deepcopy(small_config())), images)
    models.save(original, path)
    assert_same_outputs(models.load(path), original, images)


def test_what_could_not_be_loaded_is_not_saved(model, path):
    with pytest.raises(ValueError, match=r"cannot save .*plain data, not pathlib"):
        models.save(model, path, {"folder": Path("runs")})
    model.model[1].cv1.act = nn.Softmax(1)
    with pytest.raises(ValueError, match=r"cannot save .*model\.1\.cv1\.act is a torch"):
        models.save(model, path)
    assert not list(path.parent.iterdir())


def test_every_kind_of_block_comes_back(path, images):
    names = [name for name in MODULES if not name.startswith("nn.") and name not in ("Concat", "Detect")]
    rows = [[-1, 1, name, [16]] for name in names] + [[-1, 1, "nn.ZeroPad2d", [[0, 1, 0, 1]]]]
    model = settled(models.build(small_config(*rows)), images)
    models.save(model, path)
    assert_same_outputs(models.load(path), model, images, 0)


@pytest.mark.parametrize("save", [models.save, lambda model, path: torch.save({"model": model}, path)])
def test_a_file_with_no_training_state(save, model, path):
    save(model, path)
    with pytest.raises(ValueError, match=r"modèle\.pt: the file holds no training state"):
        models.load_training_state(path)
