"""A patched model in evaluation runs on a snapshot of its weights, and must miss no change of one."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import yolo_kernels as yk
from tests.models.support import small_config
from tests.support.backends import cpu_calls
from yolo_kernels.plan.frozen.frozen_plan import FrozenPlan


@pytest.fixture
def model():
    model = yk.models.build(small_config())
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1.0
    model.train()(torch.rand(4, 3, 64, 64))
    return yk.patch(model.eval())


@torch.no_grad()
def assert_as_stock(model, x):
    ours = model(x)
    torch.testing.assert_close(ours, yk.unpatch(copy.deepcopy(model))(x), rtol=1e-3, atol=1e-3)
    return ours[0]


def through_data(x):
    x.data.view(-1)[-1] += 0.5


def through_numpy(x):
    x.detach().numpy().reshape(-1)[-1] += 0.5


def by_new_memory(x):
    x.data = x.data + 0.05


@pytest.mark.parametrize("change", [through_data, through_numpy, by_new_memory])
def test_every_kind_of_tensor_is_watched(model, change):
    x, first = torch.rand(1, 3, 32, 64), model.model[0]
    tensors = first.conv.weight, first.bn.bias, first.bn.running_var, *model.head.m[-1].parameters()
    for tensor in (*tensors, model.head.anchors):
        with torch.no_grad():
            before = [model(x)[0] for _ in range(3)][-1]
        change(tensor)
        assert not torch.equal(assert_as_stock(model, x), before)


@torch.no_grad()
def test_unchanged_weights_are_packed_once_and_give_a_frozen_models_bits(model):
    x = torch.rand(2, 3, 32, 64)
    with cpu_calls() as calls:
        first = model(x)
        assert "pack_weight" in calls and "convolve" not in calls
        calls.clear()
        later = model(x)
        assert calls == ["predict"] or set(calls) == {"bind_hash", "predict"}
    torch.testing.assert_close(later, first, rtol=0, atol=0)
    assert torch.equal(first[0], yk.freeze(model)(x))
    assert all(logits.is_contiguous() for logits in first[1])


def test_weights_that_change_on_every_call_get_no_snapshot_until_they_rest(model):
    x, built = torch.rand(1, 3, 32, 32), []
    with cpu_calls() as calls:
        for step in range(10):
            if step < 6:
                through_data(model.model[0].bn.bias)
            assert_as_stock(model, x)
            built.append(calls.count("bind_network"))
    assert built == [1, 2, 3, 3, 3, 3, 3, 3, 4, 4]


def test_gradients_still_flow_in_evaluation(model):
    x = torch.rand(1, 3, 32, 32)
    assert_as_stock(model, x)
    model(x)[0].sum().backward()
    assert model.model[0].conv.weight.grad.any()
    model.requires_grad_(False)(x.requires_grad_())[0].sum().backward()
    assert x.grad.any()


def test_the_snapshot_is_freed_with_the_weights(model):
    def plans():
        return weakref.WeakSet(each for each in gc.get_objects() if type(each) is FrozenPlan)

    earlier = plans()
    assert_as_stock(model, torch.rand(1, 3, 32, 32))
    new = plans() - earlier
    assert new
    model.half()
    assert not new
