"""`freeze(model, dtype=...)`."""

import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import yolo_kernels as yk
from tests.frozen.test_freeze import decoded, logits
from tests.frozen.test_freeze_cpu import lively
from tests.plan.networks import random_network
from tests.support.anchor_free import small_model
from tests.support.backends import cpu_calls, running_on, threads
from tests.support.networks import enlivened, trained
from tests.support.tensors import assert_same_bits
from yolo_kernels.bench.edited_models import edited
from yolo_kernels.conv import aten
from yolo_kernels.data.data_file import DataFile
from yolo_kernels.data.dataset import Split
from yolo_kernels.frozen.model import restore
from yolo_kernels.kernels import loading
from yolo_kernels.plan.frozen.frozen_plan import FrozenPlan
from yolo_kernels.runtime.torch_compat import tree_leaves
from yolo_kernels.training import scoring

KERNELS = loading.cpu().kernels
needs_instructions = pytest.mark.skipif(
    not KERNELS.has_fast_products(torch.bfloat16), reason="this processor has no 16-bit dot products"
)


@pytest.fixture(autouse=True)
def without_amx():
    with mock.patch.object(KERNELS, "has_amx", lambda: False):
        yield


def error(actual, expected):
    pairs = [*zip(tree_leaves(actual), tree_leaves(expected), strict=True)]
    assert all(own.dtype == torch.float32 and own.shape == other.shape for own, other in pairs)
    return max(((own - other).norm() / other.norm()).item() for own, other in pairs)


def assert_was_rounded(actual, expected, bound=0.02):
    """The lower bound shows that 16 bits were used."""
    assert 1e-6 < error(actual, expected) < bound


@needs_instructions
def test_a_detector_takes_and_gives_float32():
    model, images = lively(), torch.rand(3, 3, 32, 48)
    frozen = yk.freeze(model, dtype=torch.bfloat16)
    assert (frozen.dtype, frozen.precision) == (torch.float32, torch.bfloat16)
    with cpu_calls() as calls:
        rows = frozen(images)
    assert {"bind_network", "predict"} <= set(calls)
    assert_was_rounded(rows, decoded(model, images))
    assert_same_bits(frozen.detect(images, 0.5), yk.non_max_suppression(rows, 0.5))
    with threads(3):
        assert_same_bits(frozen(images.contiguous(memory_format=torch.channels_last)), rows)


@needs_instructions
@pytest.mark.parametrize("seed", range(30))
def test_plans_of_any_wiring(seed):
    net = random_network(seed, ("eval", None))
    inputs, frozen = net.inputs(), FrozenPlan(net.plan, net.params(), torch.bfloat16)
    expected = FrozenPlan(net.plan, net.params())(inputs)
    assert error(frozen(inputs), expected) < 0.02
    assert error([x.float() for x in frozen(inputs, may_round=True)], expected) < 0.02


@needs_instructions
@pytest.mark.parametrize("name", ["CBAM in C3", "decoupled head", "Ghost", "MobileNet"])
def test_edited_models(name):
    model, images = enlivened(edited(yk.models.build("yolov5n"), name)), torch.rand(1, 3, 64, 96)
    assert_was_rounded(yk.freeze(model, torch.bfloat16)(images), yk.freeze(model)(images))


@needs_instructions
def test_an_anchor_free_model():
    model, images = enlivened(small_model()), torch.rand(2, 3, 32, 48)
    frozen = yk.freeze(model, torch.bfloat16)
    assert_was_rounded(frozen(images)[:, 4:], yk.freeze(model)(images)[:, 4:])
    assert [boxes.dtype for boxes in frozen.detect(images, 1e-4)] == [torch.float32] * 2


@needs_instructions
def test_a_network_with_a_layer_that_has_no_kernel():
    layers = nn.Conv2d(3, 16, 3), nn.SiLU(), nn.Conv2d(16, 16, 3, dilation=2), nn.ReLU(), nn.Conv2d(16, 8, 1)
    model, images = (
        nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 5)),
        torch.rand(2, 3, 12, 12),
    )
    assert_was_rounded(yk.freeze(model, torch.bfloat16)(images), model(images))


@pytest.mark.parametrize(
    ("backend", "dtype"), [("baseline", torch.bfloat16), ("avx2", torch.bfloat16), ("avx512", torch.float16)]
)
def test_without_the_instructions_it_is_the_float32_model(backend, dtype):
    model, images = lively(), torch.rand(1, 3, 16, 16)
    with running_on(backend):
        frozen = yk.freeze(model, dtype)
        assert frozen.precision == torch.float32
        assert_same_bits(frozen(images), yk.freeze(model)(images))


@needs_instructions
def test_with_amx_onednn_takes_the_wide_layers():
    model, images = trained("yolov5n"), torch.rand(1, 3, 64, 64)
    with (
        mock.patch.object(KERNELS, "has_amx", lambda: True),
        mock.patch.object(aten, "_convolution", wraps=aten._convolution) as onednn,
        cpu_calls() as calls,
    ):
        rows = yk.freeze(model, torch.bfloat16)(images)
    weights = [call.args[1] for call in onednn.call_args_list]
    assert len(weights) > 20 and calls.count("convolve") > 10
    assert all(own.dtype == torch.bfloat16 and own[0].numel() >= 128 for own in weights)
    assert_was_rounded(rows, decoded(model, images))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_16_bit_model_is_widened_first(dtype):
    model, images = lively().half(), torch.rand(1, 3, 16, 16)
    frozen = yk.freeze(model, dtype)
    assert next(model.parameters()).dtype == torch.float16
    assert_same_bits(frozen(images), yk.freeze(model.float(), dtype)(images))


def test_the_dtype_is_saved_and_format_1_still_opens():
    model, images = lively().eval(), torch.rand(1, 3, 16, 16)
    frozen = yk.freeze(model, torch.bfloat16)
    loaded = pickle.loads(pickle.dumps(frozen))
    assert loaded.precision == frozen.precision
    assert_same_bits(loaded(images), frozen(images))
    assert_same_bits(restore(1, model)(images), yk.freeze(model)(images))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float64, "bfloat16"], ids=str)
def test_other_dtypes_are_refused(dtype):
    with pytest.raises(ValueError, match=r"dtype must be None or one of torch\.float32"):
        yk.freeze(lively(), dtype)


@needs_instructions
def test_the_map_on_coco128(data, tmp_path):
    (tmp_path / "coco128.yaml").write_text(f"path: {data / 'coco128'}\nval: images/train2017\nnc: 80")
    model, split = yk.models.load(data / "yolov5n.pt"), Split(DataFile(tmp_path / "coco128.yaml"), "val", 640)
    scores = []
    for dtype in (torch.float32, torch.bfloat16):
        with mock.patch.object(scoring, "freeze", lambda model, dtype=dtype: yk.freeze(model, dtype)):
            detections = scoring.detect(model, split, 32, 0, use_frozen=True)
        scores.append(scoring.score(detections, split.labels, split.names)[0][2:])
    print(scores)
    assert scores[0] == pytest.approx((0.545, 0.350), abs=0.01)
    assert scores[1] != scores[0] and scores[1] == pytest.approx(scores[0], abs=0.002)


@pytest.mark.parametrize("backend", ["interpreted", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float16, 4e-3), (torch.bfloat16, 3e-2)], ids=str)
def test_the_gpu_kernels(backend, dtype, bound):
    model, images = lively().eval(), torch.rand(2, 3, 8, 12)
    with torch.no_grad():
        expected = model(images)[1]
    with running_on(backend) as device:
        levels = logits(yk.freeze(model.to(device), dtype), images.to(device))
    assert [level.dtype for level in levels] == [dtype] * 2
    assert_was_rounded([level.float().cpu() for level in levels], expected, bound)


@pytest.mark.stub_gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("edit", ["unedited", "SE"])
def test_on_the_stub_gpu(dtype, edit):
    frozen = yk.freeze(edited(yk.models.build("yolov5n"), edit).cuda(), dtype)
    images, call = torch.rand(1, 3, 64, 64, device="cuda"), FrozenPlan.__call__
    seen = set()

    def noting_dtypes(*arguments, **options):
        outputs = call(*arguments, **options)
        seen.update(x.dtype for x in outputs)
        return outputs

    with mock.patch.object(FrozenPlan, "__call__", noting_dtypes):
        for _ in range(5):  # the last ones replay a graph
            rows, (boxes,) = frozen(images), frozen.detect(images)
    assert (rows.dtype, rows.shape, boxes.dtype) == (torch.float32, (1, 252, 85), torch.float32)
    # An edited model's features reach the head in float32, which is then the dtype of its convolutions.
    assert frozen.precision == dtype and seen == ({dtype} if edit == "unedited" else {dtype, torch.float32})
