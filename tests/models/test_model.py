import copy
import math
import pickle
import subprocess
import sys

import numpy
import pytest
import torch

from yolo_kernels import models
from yolo_kernels.models.head import decode

from .support import assert_same_outputs, settled, small_config

ROWS = {
    "Conv": [-1, 1, "Conv", [16, 3, 1, "None", 2, 2]],
    "Conv without activation": [-1, 2, "Conv", [16, [1, 3], 1, "None", 1, 1, False]],
    "Conv with its own activation": [-1, 1, "Conv", [16, 1, 1, "None", 1, 1, "nn.ReLU()"]],
    "Bottleneck": [-1, 2, "Bottleneck", [16]],
    "BottleneckCSP": [-1, 2, "BottleneckCSP", [24]],
    "C3": [-1, 2, "C3", [16, True, 2, 1.0]],
    "C3x": [-1, 2, "C3x", [16]],
    "C3SPP": [-1, 1, "C3SPP", [32, [3, 5]]],
    "C3TR": [-1, 2, "C3TR", [16]],
    "C3Ghost": [-1, 2, "C3Ghost", [16]],
    "Focus": [-1, 1, "Focus", [16, 3]],
    "SPP": [-1, 1, "SPP", [16, [3, 7]]],
    "SPPF": [-1, 1, "SPPF", [16, 3]],
    "DWConv": [-1, 1, "DWConv", [24, 3, 2]],
    "DWConvTranspose2d": [-1, 1, "DWConvTranspose2d", [8, 3, 2, 1, 1]],
    "GhostConv": [-1, 1, "GhostConv", [16, 3, 2]],
    "GhostBottleneck": [-1, 1, "GhostBottleneck", [32, 3, 2]],
    "CrossConv": [-1, 1, "CrossConv", [24, 3, 2]],
    "MixConv2d": [-1, 1, "MixConv2d", [32, [1, 3, 5]]],
    "MixConv2d by weights": [-1, 1, "MixConv2d", [32, [1, 3, 5], 2, False]],
    "ConvTranspose2d": [-1, 1, "nn.ConvTranspose2d", [8, 2, 2]],
    "BatchNorm2d": [-1, 1, "nn.BatchNorm2d", []],
    "a width equal to the head's": [-1, 1, "Conv", [14]],
}


@pytest.fixture
def model(images):
    return settled(models.build(small_config(ROWS["C3"], ROWS["SPPF"], ROWS["DWConv"])), images)


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_each_module_loads_and_computes_as_upstreams(row, upstream_model, tmp_path):
    images = torch.rand(2, 3, 32, 48)
    expected = settled(upstream_model(copy.deepcopy(small_config([-1, 1, "Conv", [16, 3, 4]], row))), images)
    torch.save({"model": expected}, tmp_path / "model.pt")
    model = models.load(tmp_path / "model.pt")
    assert list(model.state_dict()) == list(expected.state_dict())
    assert_same_outputs(model, expected, images)

    model.to(memory_format=torch.channels_last)
    assert_same_outputs(model, expected, images.to(memory_format=torch.channels_last), tolerance=1e-3)


def test_attributes():
    model = models.build("yolov5n", nc=numpy.int64(3), in_channels=1)
    assert model.training and not model.head.classic
    assert (model.nc, model.yaml["nc"], model.names) == (3, 3, ["0", "1", "2"])
    assert (model.head.nl, model.head.na, model.head.nc, model.head.no) == (3, 3, 3, 8)
    assert model.model[0].conv.in_channels == 1
    assert (model.model[12].i, model.model[12].f) == (12, [-1, 6])
    assert model.stride.tolist() == [8, 16, 32]
    assert {tensor.dtype for tensor in model.parameters()} == {torch.float32}


def test_models_share_no_settings():
    first = models.build("yolov5n")
    first.hyp["box"] = 1.0
    first.yaml["anchors"][0][0] = 99
    second = models.build("yolov5n")
    assert (second.hyp["box"], second.yaml["anchors"][0][0]) == (0.05, 10)


def test_what_each_mode_returns(model, images):
    decoded, levels = model(images)
    assert [level.shape for level in levels] == [(2, 2, 16, 24, 7), (2, 2, 8, 12, 7)]
    assert all(level.is_contiguous() for level in levels)
    assert decoded.shape == (2, 960, 7)
    model.head.export = True
    (exported,) = model(images)
    assert torch.equal(exported, decoded)
    assert isinstance(model.train()(images), list)


@pytest.mark.parametrize(
    ("classic", "box"), [(False, [(1 + 2) * 8, (0.5 + 1) * 8, 54, 160]), (True, [22, 12, 72, 40_000])]
)
def test_decode(classic, box):
    logits = torch.zeros(1, 1, 2, 3, 6)
    logits[0, 0, 1, 2] = torch.tensor([math.log(3), 0, math.log(3), 30, 0, -math.log(3)])
    rows = decode([logits], torch.tensor([[[3.0, 5.0]]]), torch.tensor([8.0]), classic)
    torch.testing.assert_close(rows[0, 5], torch.tensor([*box, 0.5, 0.25]))


def test_fuse_keeps_the_outputs(model, images):
    fused = copy.deepcopy(model).fuse().fuse()
    assert not any("bn" in key for key in fused.state_dict())
    assert_same_outputs(fused, model, images, tolerance=1e-3)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_fused_model_runs_its_own_weights(duplicate, model, images):
    expected = model.fuse()(images)
    twin = duplicate(model)
    model.model[0].conv.weight.zero_()
    torch.testing.assert_close(twin(images), expected)


def test_changing_the_dtype_takes_strides_and_anchors_along(model, images):
    expected = model(images)[0]
    decoded = model.half()(images.half())[0]
    assert decoded.dtype == model.stride.dtype == torch.float16
    torch.testing.assert_close(decoded.float(), expected, rtol=0.05, atol=0.05)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_trace_holds_for_other_sizes(model, images):
    model.head.export = True
    assert_same_outputs(torch.jit.trace(model, images), model, torch.rand(1, 3, 32, 16))


def test_compiles_as_one_graph_after_another_model(model, images):
    torch.compiler.reset()
    for own in (settled(models.build(small_config(ROWS["C3"])), images), model):
        assert_same_outputs(torch.compile(own, backend="eager", fullgraph=True), own, images)


@pytest.mark.parametrize("name", ["yolov5n", "yolov5n6"])
def test_augmentation_matches_upstream(name, upstream_model):
    images = torch.rand(2, 3, 192, 256)
    model = settled(models.build(name, nc=2), images)
    expected = upstream_model(copy.deepcopy(model.yaml)).eval()
    expected.load_state_dict(model.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(model(images, augment=True), expected(images, augment=True))


def test_augmentation_needs_evaluation_mode(model, images):
    with pytest.raises(RuntimeError, match=r"call model.eval\(\)"):
        model.train()(images, augment=True)


def test_building_by_name_imports_nothing_slow():
    script = (
        "import sys; from yolo_kernels import models; models.build('yolov5n');"
        "print([name for name in ('yaml', 'yolov5') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
