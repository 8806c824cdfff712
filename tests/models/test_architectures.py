import pytest
import torch
import yaml
from torch import nn

from yolo_kernels import models
from yolo_kernels.models.architectures import ARCHITECTURES
from yolo_kernels.models.config import clean

from .support import assert_same_outputs, settled

MILLIONS = {"n": 1.9, "s": 7.2, "m": 21.2, "l": 46.5, "x": 86.7}
MILLIONS |= {"n6": 3.2, "s6": 12.6, "m6": 35.7, "l6": 76.8, "x6": 140.7}
NAMED_UPSTREAM = [*(f"yolov5{size}" for size in MILLIONS), "yolov5-p2", "yolov3", "yolov3-spp", "yolov3-tiny"]
ONLY_UPSTREAM = [f"yolov5-{kind}" for kind in ("bifpn", "fpn", "p34", "p6", "p7", "panet")]
ONLY_UPSTREAM += [f"yolov5s-{kind}" for kind in ("LeakyReLU", "ghost", "transformer")]


def read(folder, name):
    return yaml.safe_load(next(folder.rglob(f"{name}.yaml")).read_text())


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(("size", "millions"), MILLIONS.items())
def test_parameters_match_the_published_table(size, millions):
    with torch.device("meta"):
        model = models.build(f"yolov5{size}")
    # Folding turns the weight and bias of each normalisation into one bias. The table counts
    # l6 before folding and x6 after it.
    folded = sum(norm.num_features for norm in model.modules() if isinstance(norm, nn.BatchNorm2d))
    assert millions in (round(count(model) / 1e6, 1), round((count(model) - folded) / 1e6, 1))


def test_exact_parameter_counts():
    with torch.device("meta"):
        assert count(models.build("yolov5s")) == 7_235_389
        assert count(models.build("yolov3-classic")) == 61_949_149
    assert count(models.SPP(32, 3)) == count(models.SPPF(32, 3)) == 742


def test_the_lists_here_cover_every_detection_yaml(upstream_folder):
    found = {path.stem for path in upstream_folder.rglob("yolo*.yaml") if not path.stem.endswith("-seg")}
    assert found == {*NAMED_UPSTREAM, *ONLY_UPSTREAM}


@pytest.mark.parametrize("name", NAMED_UPSTREAM)
def test_names_stand_for_upstreams_configurations(name, upstream_folder):
    expected, actual = clean(read(upstream_folder, name)), clean(ARCHITECTURES[name]())
    if name == "yolov5-p2":
        expected["anchors"] = actual["anchors"]
    assert actual == expected


@pytest.mark.parametrize("name", NAMED_UPSTREAM + ONLY_UPSTREAM)
def test_takes_upstreams_weights_and_gives_its_outputs(name, upstream_folder, upstream_model):
    config = read(upstream_folder, name) | {"width_multiple": 1 / 16, "nc": 3}
    model = models.build(config)
    expected = upstream_model(config)
    assert list(model.state_dict()) == list(expected.state_dict())
    assert model.save == sorted(set(expected.save))
    assert torch.equal(model.stride, expected.stride)
    assert torch.equal(model.head.anchors, expected.model[-1].anchors)

    images = torch.rand(2, 3, 128, 256)
    model.load_state_dict(settled(expected, images).state_dict())
    assert_same_outputs(model.eval(), expected, images)


@pytest.mark.parametrize("name", ["yolov5n", "yolov5n6", "yolov3-tiny"])
def test_a_seed_gives_upstreams_initial_parameters(name, upstream_folder, upstream_model):
    torch.manual_seed(7)
    expected = upstream_model(read(upstream_folder, name))
    torch.manual_seed(7)
    actual = models.build(name)
    torch.testing.assert_close(dict(actual.named_parameters()), dict(expected.named_parameters()))
    norms = [module for module in actual.modules() if isinstance(module, nn.BatchNorm2d)]
    assert {(norm.eps, norm.momentum) for norm in norms} == {(1e-3, 0.03)}


def test_classic_yolov3():
    model = models.build(ARCHITECTURES["yolov3-classic"]() | {"width_multiple": 1 / 32})
    assert model.head.classic
    activations = [block.act for block in model.modules() if isinstance(block, models.Conv)]
    assert {(type(act), act.negative_slope) for act in activations} == {(nn.LeakyReLU, 0.1)}
    with torch.no_grad():
        levels = model(torch.rand(1, 3, 608, 608))
    assert [level.shape for level in levels] == [(1, 3, side, side, 85) for side in (76, 38, 19)]


def test_p2_has_real_anchors_on_four_levels():
    model = models.build("yolov5n-p2")
    assert model.stride.tolist() == [4, 8, 16, 32]
    assert model.head.anchors[0, 0].tolist() == [1.25, 1.625]
