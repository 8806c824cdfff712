"""`save` keeps all that a live model computes, or refuses it and says why."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from tests.models.support import assert_same_outputs, settled, small_config
from tests.support.full_disk import files_limited_to
from yolo_kernels import models

ROWS = [[-1, 1, "C3", [16]], [-1, 1, "SPPF", [16, 5]]]


@pytest.fixture(params=["ours", "upstream's"])
def model(request, images):
    build = models.build if request.param == "ours" else request.getfixturevalue("upstream_model")
    return settled(build(copy.deepcopy(small_config(*ROWS))), images)


class Normalising(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x - 0.5)


def test_edits_that_need_no_code_are_kept(model, path, images):
    layers = model.model
    layers[-1].stride = layers[-1].stride * 2
    layers[0].conv.padding_mode = "reflect"
    layers[1].cv1, layers[1].cv2 = layers[1].cv2, layers[1].cv1
    layers[1].cv3.act = nn.PReLU(16)
    layers[2].cv1.bn.track_running_stats = False
    prune.l1_unstructured(layers[2].cv2.conv, "weight", 0.5)
    models.save(model, path)
    loaded = models.load(path)
    assert_same_outputs(loaded, model, images)
    assert loaded.model[2].cv2.conv.weight.eq(0).float().mean() == 0.5
    assert not loaded.model[2].cv1.bn.track_running_stats


@pytest.mark.parametrize("wrap", [functools.partial(torch.compile, backend="eager"), nn.DataParallel])
def test_a_wrapper_that_changes_nothing_is_left_out(wrap, model, path, images):
    models.save(wrapper := wrap(copy.deepcopy(model)), path)
    assert_same_outputs(models.load(path), model, images)
    wrapper.register_forward_pre_hook(lambda _, inputs: inputs[0] / 255)
    with pytest.raises(ValueError, match="hooks"):
        models.save(wrapper, path)


def test_autoshape_is_left_out(upstream, upstream_model, path, images):
    model = settled(upstream_model(small_config()), images)
    models.save(upstream("models.common").AutoShape(copy.deepcopy(model), verbose=False), path)
    assert_same_outputs(models.load(path), model, images)


@pytest.mark.parametrize(
    ("place", "method"),
    [
        ("", "forward"),
        ("", "_forward_once"),
        ("model.1.m.0", "forward"),
        ("model.1.m.0", "__call__"),
        ("model.1.m", "forward"),
        ("model.0.conv", "_conv_forward"),
        ("model.0.act", "forward"),
        ("model.4", "forward"),
    ],
)
@pytest.mark.parametrize("on_class", [True, False])
def test_a_replaced_method_is_refused(place, method, on_class, model, path, monkeypatch):
    module = model.get_submodule(place)
    target = type(module) if on_class else module
    stock = getattr(target, method)
    replacement = functools.wraps(stock)(lambda *values: stock(*values))
    with (
        monkeypatch.context() as patches,
        pytest.raises(ValueError, match=r"(replaced|of its own).*torch\.save"),
    ):
        patches.setattr(target, method, replacement, raising=False)
        models.save(model, path)
    assert not path.exists()


def test_edited_source_is_refused(model, path, tmp_path):
    (tmp_path / "common.py").write_text(
        "import torch\n\nclass Bottleneck(torch.nn.Module):\n    def forward(self, x):\n"
        "        return x + 0.5 * self.cv2(self.cv1(x)) if self.add else self.cv2(self.cv1(x))\n"
    )
    namespace = {"__name__": "fork.models.common"}
    exec(compile((tmp_path / "common.py").read_text(), tmp_path / "common.py", "exec"), namespace)
    model.model[1].m[0].__class__ = namespace["Bottleneck"]
    with pytest.raises(ValueError, match=r"model\.1\.m\.0, a fork\.models\.common\.Bottleneck, runs edited"):
        models.save(model, path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (Normalising, "is a .*Normalising, with code or hooks around a detector"),
        (lambda model: model.register_forward_hook(print), "the model has hooks"),
        (lambda model: model.model[0].bn.register_forward_pre_hook(print), r"model\.0\.bn has hooks"),
        (lambda model: model.register_buffer("mean", torch.ones(3)), "the model holds .*'mean'"),
        (lambda model: parametrizations.weight_norm(model.model[0].conv) and None, "ParametrizedConv2d"),
    ],
)
def test_what_needs_code_is_refused(edit, message, model, path):
    wrapper = edit(model)
    with pytest.raises(ValueError, match=message):
        models.save(wrapper if isinstance(wrapper, nn.Module) else model, path)


def test_a_full_disk_leaves_the_earlier_checkpoint(path):
    model = models.build(small_config())
    models.save(model, path, {"epoch": 1})
    with pytest.raises(OSError, match=r"too large: .*modèle\.pt"), files_limited_to(1000):
        models.save(model, path, {"epoch": 2})
    assert (models.load_training_state(path), list(path.parent.iterdir())) == ({"epoch": 1}, [path])
