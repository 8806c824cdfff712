"""What only a frozen model on the CPU does: one native call, reused memory, and a head that skips rows."""

import functools

import pytest
import torch

import yolo_kernels as yk
from tests.frozen.test_freeze import decoded
from tests.support.backends import cpu_calls, running_on, threads
from tests.support.networks import TINY_PYRAMID, assert_near, trained
from tests.support.tensors import assert_same_bits
from yolo_kernels.frozen import body
from yolo_kernels.kernels.loading import INSTRUCTION_SETS
from yolo_kernels.plan.frozen import native_plan as network


def lively(config=TINY_PYRAMID):
    """About half of its rows pass a threshold of 0.5."""
    model = trained(config)
    for conv in model.head.m:
        torch.nn.init.normal_(conv.weight, std=0.3), torch.nn.init.zeros_(conv.bias)
    return model


def held_bytes(frozen):
    return sum(
        buffer.nbytes for memory in frozen._session.workspaces._idle for buffer in memory._buffers.values()
    )


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize("classes", [1, 21])
def test_detect_gives_exactly_the_boxes_of_all_rows(instruction_set, classes):
    model, images = lively(TINY_PYRAMID | {"nc": classes}), torch.rand(3, 3, 44, 52)
    frozen = yk.freeze(model)
    with running_on(instruction_set):
        everything = frozen(images)
        assert_near({0: everything}, {0: decoded(model, images)})
        objectness = everything[..., 4]
        for threshold in (0.0, objectness.median().item(), objectness.amax(1).median().item(), 1.0):
            expected = yk.non_max_suppression(everything, threshold, multi_label=True)
            assert_same_bits(frozen.detect(images, threshold, multi_label=True), expected)
            rows = frozen._run_parts(
                images, functools.partial(frozen._parts[1]._on_cpu, threshold=threshold), None
            )
            for found, own in zip(rows, everything, strict=True):
                passed = own[own[:, 4] > threshold]
                assert_same_bits(found[: len(passed)], passed)
                assert not found[len(passed) :].any()


@pytest.mark.parametrize("images_per_pass", [1, 2])
def test_how_threads_share_the_images_changes_nothing(monkeypatch, images_per_pass):
    monkeypatch.setattr(network, "_PIXELS_PER_PASS", images_per_pass * 24 * 32)
    model, images = lively(), torch.rand(7, 3, 24, 32)
    frozen, results = yk.freeze(model), []
    for count in (1, 2, 3):
        frozen(torch.rand_like(images))  # or the reused memory would hold the right values already
        with threads(count):
            results.append(frozen(images))
    assert_near({0: results[0]}, {0: decoded(model, images)})
    assert_same_bits(results[1:], results[:-1])


def test_weights_are_packed_once_and_layers_are_not_called_from_python():
    frozen = yk.freeze(lively())
    with cpu_calls() as calls:
        frozen(torch.rand(1, 3, 68, 64))
        assert "pack_weight" in calls
        calls.clear()
        frozen(torch.rand(1, 3, 68, 64))
        assert calls == ["predict"]
        frozen(torch.rand(1, 3, 64, 68))
        assert "pack_weight" not in calls


def test_memory_is_bounded_over_many_shapes(monkeypatch):
    monkeypatch.setattr(body, "_MOST_SHAPES", 4)
    frozen, largest = yk.freeze(lively()), torch.rand(1, 3, 48, 48)
    expected, held = frozen(largest), held_bytes(frozen)
    for height in range(4, 48, 4):
        frozen(torch.rand(1, 3, height, 52 - height))
    assert 0 < held == held_bytes(frozen)
    assert len(frozen._parts[0]._traces) <= 4
    assert_same_bits(frozen(largest), expected)


def test_a_result_is_reused_only_when_nothing_refers_to_it():
    frozen, (first, second) = yk.freeze(lively()), torch.rand(2, 1, 3, 16, 16)
    expected = frozen(first).clone()
    view, array = frozen(first)[0, 1:], frozen(first).numpy()
    address = frozen(second).data_ptr()
    decoy = torch.empty_like(expected)  # it would take the memory, had that been freed
    assert frozen(second).data_ptr() == address != decoy.data_ptr()
    assert_same_bits((view, torch.from_numpy(array)), (expected[0, 1:], expected))


def test_what_a_hook_keeps_is_not_overwritten():
    model, kept = lively(), []
    model.model[4].register_forward_pre_hook(lambda _, inputs: kept.append((inputs[0], inputs[0].clone())))
    frozen = yk.freeze(model)
    for _ in range(2):
        frozen(torch.rand(1, 3, 16, 16))
    assert_same_bits(*kept[0])


def test_a_layer_without_a_kernel_leaves_the_others_theirs():
    backbone = [*TINY_PYRAMID["backbone"]]
    backbone[2] = [-1, 1, "Conv", [16, 3, 2, None, 1, 2]]
    model, images = lively(TINY_PYRAMID | {"backbone": backbone}), torch.rand(2, 3, 16, 24)
    frozen = yk.freeze(model)
    with cpu_calls() as calls:
        frozen(images)
        calls.clear()
        assert_near({0: frozen(images)}, {0: decoded(model, images)})
    assert "convolve" in calls and "pack_weight" not in calls


def test_inputs_of_different_batch_sizes():
    class Pair(torch.nn.Conv2d):
        def forward(self, x):
            small = x[:1].clone()
            return [torch.nn.Conv2d.forward(self, own).relu() for own in (x, small)]

    model, x = Pair(8, 8, 1), torch.randn(3, 8, 5, 5)
    torch.testing.assert_close(yk.freeze(model)(x), model(x))


def test_a_nan_reaches_only_its_own_image():
    frozen, images = yk.freeze(lively()), torch.rand(2, 3, 16, 16)
    images[0, 1, 7, 7] = torch.nan
    assert frozen(images).isnan().flatten(1).any(1).tolist() == [True, False]
    assert frozen(images[1:].expand(2, -1, -1, -1)).isfinite().all()


@pytest.mark.parametrize("shape", [(1, 3, 640, 640), (2, 3, 224, 352)], ids=str)
def test_real_weights_stay_within_the_bound(data, shape):
    model = yk.models.load(data / "yolov5n.pt").eval()
    images = torch.nn.functional.interpolate(torch.rand(shape[0], 3, 24, 24), shape[2:], mode="bilinear")
    torch.testing.assert_close(
        yk.freeze(model)(images).double(), decoded(model, images), rtol=1e-4, atol=1e-5
    )
