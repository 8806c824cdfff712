import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import yolo_kernels as yk
from tests.support.backends import cpu_calls, running_on
from tests.support.networks import assert_near, trained
from tests.support.tensors import TINY_MODEL, assert_same_bits
from yolo_kernels.runtime import dispatch


def logits(frozen, images):
    """The layers' back ends cannot decode."""
    return frozen._run_parts(images, frozen._parts[1].logits, None)


def decoded(model, images):
    with torch.no_grad():
        return yk.unpatch(copy.deepcopy(model)).eval().cpu().double()(images.cpu().double())[0]


@pytest.fixture
def model():
    model = trained()
    for conv in model.head.m:
        nn.init.normal_(conv.bias)
    return model


@pytest.fixture
def images():
    return torch.rand(2, 3, 8, 12)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 1e-2)])
def test_the_layers_on_every_back_end(layer_device, model, images, dtype, tolerance):
    expected = model.eval()(images)[1]
    frozen = yk.freeze(model.to(layer_device, dtype))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        levels = logits(frozen, images.to(layer_device))
    assert_near(dict(enumerate(levels)), dict(enumerate(expected)), tolerance)


@pytest.mark.parametrize("name", ["yolov5n", "yolov5n6", "yolov5n-p2", "yolov3-tiny"])
def test_whole_models_at_any_size(name):
    model = trained(name)
    frozen = yk.freeze(model)
    for shape in ((1, 3, 64, 64), (3, 3, 128, 64)):
        images = torch.rand(shape)
        with cpu_calls() as calls:
            assert_near({0: frozen(images)}, {0: decoded(model, images)})
        assert {"bind_network", "predict"} <= set(calls)


def test_the_classic_decode(images):
    model = trained(TINY_MODEL | {"classic": True})
    assert_near({0: yk.freeze(model)(images)}, {0: decoded(model, images)})


@pytest.mark.parametrize("folded", [False, True])
def test_an_upstream_model(upstream, folded):
    yolo = upstream("models.yolo")
    model, images = yolo.Model(str(yolo.FILE.with_name("yolov5n.yaml"))), torch.rand(2, 3, 64, 96)
    expected = decoded(model, images)
    assert_near({0: yk.freeze(model.fuse() if folded else model)(images)}, {0: expected})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"conf_thres": 0.01, "multi_label": True, "max_det": 7},
        {"conf_thres": 0.01, "classes": [1], "multi_label": True, "agnostic": True, "iou_thres": 0.2},
    ],
    ids=str,
)
def test_detect(model, images, options):
    expected = yk.non_max_suppression(decoded(model, images), **options)
    assert all(map(len, expected))
    torch.testing.assert_close(yk.freeze(model).detect(images, **options), expected, rtol=1e-4, atol=1e-4)


def test_it_is_a_snapshot_and_leaves_the_model_alone(model, images):
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    frozen = yk.freeze(model)
    assert_same_bits((model.state_dict(), torch.get_rng_state()), (state, random_state))
    assert model.training and all(parameter.requires_grad for parameter in model.parameters())
    assert {row.kernel for row in yk.explain(model)} == {None}
    expected = decoded(model, images)
    for tensor in model.state_dict().values():
        tensor.add_(1)
    model.stride.mul_(2)
    assert_near({0: frozen(images)}, {0: expected})


def test_results_are_the_callers_own(model, images):
    frozen, original = yk.freeze(model), images.clone()
    first = frozen(images.requires_grad_())
    kept = first.clone()
    frozen(torch.rand_like(images))
    assert_same_bits((first, images.detach()), (kept, original))
    assert not first.requires_grad


def test_modes_and_layouts_change_nothing(model, images):
    with torch.inference_mode():
        frozen = yk.freeze(nn.DataParallel(model).cpu())
        expected = frozen(images)
    with torch.autocast("cpu"):
        assert_same_bits(frozen(images), expected)
    for same in (
        images.contiguous(memory_format=torch.channels_last),
        images.double(),
        images.mT.contiguous().mT,
    ):
        torch.testing.assert_close(frozen(same), expected)
    for twin in (copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen))):
        assert_same_bits(twin(images), expected)


def test_without_kernels(model, images):
    expected = decoded(model, images)
    with yk.ops.reference_only():
        assert_near({0: yk.freeze(model)(images)}, {0: expected})
    assert_near({0: yk.freeze(model.double())(images)}, {0: expected}, 1e-12)


def test_each_call_takes_the_convolutions_that_are_forced_then(model, images):
    frozen = yk.freeze(model)
    with running_on("interpreted"):
        calls = dispatch._override.backend.kernels.calls
        for name in ("cudnn", "triton", "cudnn"):
            calls.clear()
            with yk.ops.use_convolutions(name):
                logits(frozen, images)
            assert ("convolve" in calls) == (name == "triton")


def test_an_empty_batch(model):
    frozen, images = yk.freeze(model), torch.rand(0, 3, 8, 12)
    assert (frozen(images).shape, frozen.detect(images)) == ((0, 60, 7), [])


def test_threads_with_different_sizes(model):
    batches = [torch.rand(1 + index % 2, 3, 8 + 4 * (index % 5), 16) for index in range(40)]
    expected, frozen = [*map(yk.freeze(model), batches)], yk.freeze(model)
    with ThreadPoolExecutor(4) as threads:
        assert_same_bits([*threads.map(frozen, batches)], expected)


def test_a_batch_norm_without_running_statistics(model, images):
    model.model[2].bn = nn.BatchNorm2d(16, track_running_stats=False)
    assert_near({0: yk.freeze(model)(images)}, {0: decoded(model, images)})


@pytest.mark.parametrize(
    ("bad", "error", "cause"),
    [
        (torch.zeros(1, 3, 8, 8, dtype=torch.uint8), TypeError, "floating-point"),
        (torch.zeros(3, 8, 8), ValueError, "batch, channels, height, width"),
        (torch.zeros(1, 1, 8, 8), RuntimeError, "to have 3 channels"),
        (torch.zeros(1, 3, 10, 8), ValueError, "multiples of the model's stride"),
        (torch.zeros(1, 3, 8, 8, device="meta"), ValueError, "frozen on cpu"),
    ],
)
def test_bad_images(model, bad, error, cause):
    with pytest.raises(error, match=cause):
        yk.freeze(model).detect(bad)


class Bgr(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x.flip(1) / 255)


def test_a_wrapper_keeps_what_it_computes(model, images):
    wrapper, pixels = Bgr(model).eval(), (255 * images).to(torch.uint8)
    wrapper.register_forward_pre_hook(lambda _, inputs: 255 - inputs[0])
    frozen, expected = yk.freeze(wrapper), wrapper(pixels)
    with cpu_calls() as calls:
        torch.testing.assert_close(frozen(pixels), expected, rtol=1e-4, atol=1e-4)
    assert "bind_network" in calls
    torch.testing.assert_close(frozen.detect(pixels), yk.non_max_suppression(expected), rtol=1e-4, atol=1e-4)


def test_a_classifier(images):
    layers = yk.models.C3(3, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(8, 5)
    frozen = yk.freeze(model := nn.Sequential(*layers))
    with cpu_calls() as calls:
        torch.testing.assert_close(frozen(images), model.eval()(images))
    assert "bind_network" in calls
    with pytest.raises(ValueError, match="one known head"):
        frozen.detect(images)


@pytest.mark.parametrize("name", ["model.4", "model.11", "model.11.m.0", ""])
def test_a_hook_runs_on_every_call(model, images, name):
    calls = []

    def count(_, inputs):
        calls.append(None)
        return inputs if name == "model.11" else inputs[0] * len(calls)

    model.get_submodule(name).register_forward_pre_hook(count)
    frozen = yk.freeze(model.eval())
    results = [frozen(images) for _ in range(3)]
    calls.clear()
    for result in results:
        assert_near({0: result[0] if isinstance(result, tuple) else result}, {0: model(images)[0]})


def test_weights_that_the_model_computes_or_changes(model, images):
    prune.l1_unstructured(model.model[2].conv, "weight", 0.5)
    model.model[8].register_forward_pre_hook(lambda block, _: block.bn.running_mean.add_(0.1) is None or None)
    frozen = yk.freeze(model.eval())
    for _ in range(3):
        with torch.no_grad():
            assert_near({0: frozen(images)}, {0: model(images)[0]})


def test_a_patch_of_torch_made_after_the_first_call(model, images, monkeypatch):
    frozen = yk.freeze(model)
    frozen(images)
    monkeypatch.setattr(nn.SiLU, "forward", lambda _, x: nn.functional.hardswish(x))
    assert_near({0: frozen(images)}, {0: decoded(model, images)})


def test_it_can_be_saved_and_loaded(model, images, tmp_path):
    torch.save(frozen := yk.freeze(model), tmp_path / "frozen.pt")
    loaded = torch.load(tmp_path / "frozen.pt", weights_only=False)
    assert_same_bits(loaded.detect(images), frozen.detect(images))
    restore, (_, inner) = frozen.__reduce__()
    assert (restore.__module__, restore.__name__) == ("yolo_kernels.frozen.model", "restore")
    with pytest.raises(ValueError, match="format 3"):
        restore(3, inner)
