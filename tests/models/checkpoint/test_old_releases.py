"""Checkpoints of releases 1.0 to 5.0, made of our blocks with the traits of those releases' files."""

import copy

import pytest
import torch
from torch import nn

from tests.models.support import assert_same_outputs, settled, small_config
from yolo_kernels import models
from yolo_kernels.models.variants import BottleneckCSP, MixConv2d


@pytest.fixture
def model(images):
    """Until release 4.0, a Conv and a BottleneckCSP had different activations, and a YAML had no `ch`."""
    config = small_config([-1, 1, "BottleneckCSP", [16]])
    config["backbone"][0] = [-1, 1, "Focus", [16, 3]]
    model = models.build(config)
    for block in list(model.modules()):
        if hasattr(block, "act"):
            block.act = nn.LeakyReLU(0.1) if isinstance(block, BottleneckCSP) else nn.Hardswish()
    del model.yaml["ch"]
    return settled(model, images)


def reload(saved, path, is_legacy=False):
    torch.save({"model": saved, "epoch": -1}, path, _use_new_zipfile_serialization=not is_legacy)
    return models.load(path)


@pytest.mark.parametrize("is_legacy", [False, True])
def test_mixed_activations(is_legacy, model, path, images):
    loaded = reload(model, path, is_legacy)
    assert_same_outputs(loaded, model, images)
    assert (loaded.yaml["ch"], loaded.yaml["activation"]) == (3, "nn.Hardswish()")


@pytest.mark.parametrize("kept", [20, 2000, -100])
def test_a_truncated_file_of_the_older_format(kept, model, path):
    reload(model, path, is_legacy=True)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"older format of PyTorch 1\.5, and may be truncated"):
        models.load(path)


def test_the_anchors_that_the_decode_read_are_taken(model, path, images):
    saved = copy.deepcopy(model)
    pixels = saved.head.anchors * saved.stride[:, None, None]
    saved.head.register_buffer("anchor_grid", pixels.view(2, 1, 2, 1, 1, 2))
    saved.head.anchors = saved.head.anchors.flip(0)
    assert_same_outputs(reload(saved, path), model, images)


def test_a_folded_conv_whose_norm_is_none(model, path, images):
    saved = copy.deepcopy(model).fuse()
    saved.model[2].add_module("bn", None)
    assert_same_outputs(reload(saved, path), model, images, 1e-4)


def test_a_head_without_convolutions(model, path, images):
    """Release 1.0 has them as layers, and calls the configuration `md`."""
    saved = copy.deepcopy(model)
    stem, stage, down, head = saved.model
    fine, coarse = head._modules.pop("m")
    saved.model = nn.Sequential(stem, stage, fine, down, coarse, head)
    fine.f, down.f, coarse.f, head.f = -1, -2, -1, [2, -1]
    predictor = [-1, 1, "nn.Conv2d", ["na * (nc + 5)", 1, 1]]
    rows = [predictor, [-2, 1, "Conv", [16, 3, 2]], predictor, [[], 1, "Detect", ["nc", "anchors"]]]
    saved.md = vars(saved).pop("yaml") | {"head": rows}
    loaded = reload(saved, path, is_legacy=True)
    assert_same_outputs(loaded, model, images)
    assert models.build(loaded.yaml).state_dict().keys() == loaded.state_dict().keys()


def test_the_old_mixconv_is_not_taken_for_the_new(model, path):
    model.model[1].cv4 = MixConv2d(16, 16)
    model.model[1].cv4.act = nn.LeakyReLU(0.1)
    with pytest.raises(ValueError, match=r"MixConv2d of release 6\.0 or earlier.*run detect\.py"):
        reload(model, path)
