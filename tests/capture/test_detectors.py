"""Whole detectors, patched, against float64."""

import copy
import functools
import gc
import random
import types
import weakref

import pytest
import torch
from torch import nn

import yolo_kernels as yk
from tests.support.backends import cpu_calls
from tests.support.networks import (
    NEAREST,
    TINY_PYRAMID,
    assert_near,
    exact_outcome,
    outcome,
    plan_stages,
    relative_errors,
    trained,
)
from tests.support.tensors import assert_same_bits, random_targets
from yolo_kernels.bench.memory import peak_bytes, saved_bytes
from yolo_kernels.capture import entry, stages, tape
from yolo_kernels.models import C3

RECOMPUTE = pytest.mark.parametrize("recompute", [False, True])


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(stages, "_LEAST_VALUES_PER_WEIGHT", 0)


@pytest.fixture
def images():
    return torch.rand(2, 3, 8, 12)


def links_in(levels):
    nodes, pending = set(), [x.grad_fn for x in levels]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [following for following, _ in node.next_functions]
    return sum(node.name() == "LinkFunctionBackward" for node in nodes)


def check(model, images, recompute=False, tolerance=1e-4):
    expected = exact_outcome(model, images)
    assert_near(outcome(yk.patch(model, recompute=recompute), images), expected, tolerance)
    model.zero_grad()


@RECOMPUTE
def test_training(layer_device, images, recompute):
    model, images = trained().to(layer_device), images.to(layer_device).requires_grad_()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check(model, images, recompute)
    assert len(plan_stages(model, images)) == 1


def test_half_precision_is_as_accurate_as_stock(layer_device, images):
    stock, images = trained().to(layer_device), images.to(layer_device)
    expected, errors = exact_outcome(stock, images), []
    for model in (yk.patch(copy.deepcopy(stock)), stock):
        with torch.autocast(layer_device.type, torch.float16):
            result = outcome(model, images)
        assert result["logits"].dtype == torch.float16
        errors.append(max(relative_errors(result, expected).values()))
    assert errors[0] < 2 * errors[1]


@pytest.mark.parametrize("folded", [False, True])
def test_inference(layer_device, images, folded):
    model = trained().eval()
    expected = copy.deepcopy(model).double()(images.double())[1]
    model = yk.patch(model.fuse() if folded else model).to(layer_device)
    model.head.train()  # the layers' back ends cannot decode
    with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_near(dict(enumerate(model(images.to(layer_device)))), dict(enumerate(expected)))


def test_an_unedited_model_is_one_plan():
    model, images = yk.patch(yk.models.build("yolov5s")), torch.rand(1, 3, 64, 64)
    (stage,) = plan_stages(model, images)
    assert (len(stage.layers), len(stage.inputs), len(stage.results)) == (57, 1, 3)
    with cpu_calls() as calls:
        model(images)
    assert calls.count("convolve_with_stats") == 49
    assert plan_stages(model, torch.rand(2, 3, 96, 64))[0].plan is stage.plan


def random_model(seed):
    """Any wiring: maps that are read twice, joined to themselves, enlarged before a 3 x 3, or never read."""
    pick = random.Random(seed)
    rows, strides = [[-1, 1, "Conv", [8, 3, 2]]], [2]
    while len(rows) < 12:
        source = pick.choice([len(rows) - 1, pick.randrange(len(rows))])
        stride, width = strides[source], pick.choice([8, 16, 24])
        peers = [index for index, other in enumerate(strides) if other == stride]
        choices = [
            ([source, 1, "Conv", [width, pick.choice([1, 3])]], stride),
            ([source, pick.choice([1, 2]), "C3", [width, pick.random() < 0.7]], stride),
            ([source, 1, "Bottleneck", [width]], stride),
            ([source, 1, pick.choice(["SPPF", "SPP", "GhostConv", "C3x", "BottleneckCSP"]), [16]], stride),
            ([[source, *pick.choices(peers, k=pick.choice([1, 2]))], 1, "Concat", [1]], stride),
            ([source, 1, "Conv", [width, 3, 2]], 4)
            if stride == 2
            else ([source, 1, "nn.Upsample", NEAREST], 2),
        ]
        row, stride = pick.choice(choices + choices[-2:])
        rows.append(row), strides.append(stride)
    read = {index for row in rows[1:] for index in (row[0] if isinstance(row[0], list) else [row[0]])}
    ends = [index for index in range(12) if index not in read][-2 - seed % 2 * 3 :]
    head = [[ends, 1, "Detect", ["nc", "anchors"]]]
    model = trained(TINY_PYRAMID | {"anchors": [[4, 4]] * len(ends), "backbone": rows, "head": head})
    if seed % 3 == 1:
        model.model[: pick.randrange(10)].requires_grad_(False)
    if seed % 3 == 2:
        for module in model.model[:-1].modules():
            if isinstance(module, nn.Conv2d | nn.BatchNorm2d):
                module.train(pick.random() < 0.6).requires_grad_(pick.random() < 0.6)
    return model


@RECOMPUTE
@pytest.mark.parametrize("seed", range(18))
def test_any_wiring_with_any_part_frozen(seed, recompute):
    model, images = random_model(seed), torch.rand(2, 3, 16, 24).requires_grad_(seed % 6 == 5)
    check(model, images, recompute, 1e-3)
    assert plan_stages(model, images)
    with torch.no_grad():
        expected = yk.unpatch(copy.deepcopy(model)).eval().double()(images.double())[0]
        assert_near({0: model.eval()(images)[0]}, {0: expected})
        assert_near({0: yk.freeze(model)(images)}, {0: expected})


@pytest.mark.parametrize("name", ["yolov5s", "yolov5m", "yolov5n6"])
def test_recompute_keeps_two_fifths_of_the_activations(name):
    model, images = yk.models.build(name), torch.rand(1, 3, 128, 128)
    stock = saved_bytes(lambda: model(images), model)
    assert saved_bytes(lambda: yk.patch(model, recompute=True)(images), model) <= 0.40 * stock


def test_nothing_is_held_but_what_autograd_saves():
    model, images, cpu = (
        yk.patch(yk.models.build("yolov5n"), recompute=True),
        torch.rand(4, 3, 256, 256),
        torch.device("cpu"),
    )
    kept = saved_bytes(lambda: model(images), model)
    with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: None):
        assert peak_bytes(lambda: model(images), cpu) < 0.6 * kept


def test_recompute_is_remembered_until_it_is_switched_off(images):
    model = yk.patch(trained(), recompute=True)
    sizes = [
        saved_bytes(lambda network=network: network(images), network)
        for network in (
            model,
            yk.patch(copy.deepcopy(model)),
            yk.patch(copy.deepcopy(model), recompute=False),
        )
    ]
    assert sizes[0] == sizes[1] < sizes[2]


@RECOMPUTE
def test_backward_twice_and_in_part(images, recompute):
    model = yk.patch(trained(), recompute=recompute)
    levels, parameters = model(images), list(model.parameters())
    assert links_in(levels) > 2
    loss = sum(x.square().sum() for x in levels)
    late = torch.autograd.grad(loss, parameters[-7], retain_graph=True)
    shallow = torch.autograd.grad(levels[0].sum(), parameters, retain_graph=True, allow_unused=True)
    first = torch.autograd.grad(loss, parameters, retain_graph=True)
    assert_same_bits(torch.autograd.grad(loss, parameters), first)
    assert_same_bits(late[0], first[-7])
    assert shallow[0].any() and shallow[-7] is None
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_two_forward_passes_before_one_backward(images):
    def gradients(model):
        sum(x.square().sum() for batch in (images, images.flip(3) / 2) for x in model(batch)).backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    stock = trained()
    assert_near(gradients(yk.patch(copy.deepcopy(stock))), gradients(stock), 1e-3)


def test_a_gradient_penalty(images):
    def penalised(model, images):
        images = images.clone().requires_grad_()
        (slope,) = torch.autograd.grad(sum(x.sin().sum() for x in model(images)), images, create_graph=True)
        slope.view(2, -1).square().sum().backward()
        return {name: p.grad for name, p in model.named_parameters()} | dict(model.named_buffers())

    stock = trained()
    assert_near(
        penalised(yk.patch(copy.deepcopy(stock)), images), penalised(stock.double(), images.double()), 1e-3
    )


def test_a_vectorised_jacobian(images):
    stock = trained().eval()
    jacobians = [
        torch.autograd.functional.jacobian(lambda x, own=own: own(x)[0][0, :2, 4], images, vectorize=True)
        for own in (yk.patch(copy.deepcopy(stock)), stock)
    ]
    torch.testing.assert_close(*jacobians, rtol=1e-3, atol=1e-7)


def test_a_weight_that_changes_before_backward_is_refused(images):
    model = yk.patch(trained())
    levels = model(images)
    with torch.no_grad():
        model.model[0].bn.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        levels[0].sum().backward()


@RECOMPUTE
def test_a_hook_that_hands_saved_tensors_back_in_another_layout(images, recompute):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.contiguous().clone(), lambda x: x):
        check(trained(), images, recompute)


def test_gradients_arrive_while_backward_is_still_running(images):
    model, progress = yk.patch(trained()), []
    with cpu_calls() as calls:
        model.model[10].conv.weight.register_hook(lambda _: progress.append(len(calls)))
        loss = sum(x.sum() for x in model(images))
        calls.clear()
        loss.backward()
    assert progress[0] < len(calls) / 2


def test_training_statistics_without_gradients(images):
    stock = trained()
    model = yk.patch(copy.deepcopy(stock))
    with torch.no_grad():
        torch.testing.assert_close((model(images), model.state_dict()), (stock(images), stock.state_dict()))


class Doubling(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1).view(x.shape) * 2


@pytest.mark.parametrize(
    ("change", "plans"),
    [
        (lambda layers: setattr(layers[1].m[0], "add", False), 1),
        (
            lambda layers: (
                setattr(layers[2].conv, "dilation", (2, 2)) or setattr(layers[2].conv, "padding", (2, 2))
            ),
            1,
        ),
        (lambda layers: setattr(layers[1].cv2, "act", nn.ReLU()), 1),
        (lambda layers: setattr(layers[1].cv2.bn, "eps", 0.5), 1),
        (lambda layers: layers[1].cv2.bn.eval(), 1),
        (lambda layers: layers[9].f.reverse(), 1),
        (lambda layers: setattr(layers[1].m[1], "cv1", layers[1].m[0].cv1), 1),
        (lambda layers: setattr(layers[5], "mode", "bilinear"), 2),
        (lambda layers: setattr(layers[3].m, "__class__", type("Other", (nn.MaxPool2d,), {})), 1),
        (lambda layers: layers[7].m.append(Doubling()), None),
        (lambda layers: setattr(layers[4], "act", nn.Mish()), 1),
        (lambda layers: layers[1].m[0].register_forward_hook(lambda _, __, out: out + 1), 2),
    ],
)
def test_a_change_after_the_first_call(images, change, plans):
    model = yk.patch(trained())
    model(images)
    change(model.model)
    check(model, images)
    assert len(plan_stages(model, images)) == plans or plans is None


def test_a_class_that_is_edited_after_the_first_call(images, monkeypatch):
    model = yk.patch(trained())
    model(images)
    monkeypatch.setattr(
        C3, "forward", lambda self, x: self.cv3(torch.cat([self.cv2(x), self.m(self.cv1(x))], 1))
    )
    check(model, images)
    assert len(plan_stages(model, images)) == 1


def test_an_edited_loop_keeps_its_own_wiring(images):
    def skipping(self, x):
        y = []
        for layer in self.model:
            x = layer(y[layer.f] if isinstance(layer.f, int) and y else [y[j] for j in layer.f] if y else x)
            y.append(x + x if layer.i == 2 else x)
        return x

    model = trained()
    model.__class__ = type("Edited", (type(model),), {"_forward_once": skipping})
    check(model, images)
    assert len(plan_stages(model, images)) == 1


def test_sizes_that_do_not_fit_get_the_stock_error():
    model = yk.patch(trained())
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        model(torch.rand(2, 3, 10, 10))
    with pytest.raises(RuntimeError, match="to have 3 channels"):
        model(torch.rand(2, 4, 8, 8))
    model.model[4].bn.weight.data = torch.ones(3)
    with pytest.raises(RuntimeError, match="weight should contain 8 elements"):
        model(torch.rand(2, 3, 8, 8))
    assert model.eval().model[:1](torch.rand(0, 3, 8, 8)).shape == (0, 8, 4, 4)


def test_a_model_and_its_activations_are_freed(images):
    model, kept = yk.patch(trained()), []

    def pack(tensor):
        kept.append(weakref.ref(alias := tensor.detach()))
        return alias

    gc.disable()
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda alias: alias):
            loss = model(images)[0].sum()
        loss.backward(retain_graph=True)
        del loss
        assert kept and all(reference() is None for reference in kept)
    finally:
        gc.enable()
    model.model[0].register_forward_hook(lambda *_, model=model: None)
    model(images)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_the_head_stays_in_the_recording_for_any_number_of_targets(images):
    model, recordings = yk.patch(trained()), []
    criterion = yk.ComputeLoss(model)
    with entry.using(listeners=(lambda _, recording: recordings.append(recording),)):
        for rows in range(20):
            criterion.from_images(model, images, random_targets(rows, 2, 2))
    assert {(len(own.schedules), own.summary().share) for own in recordings} == {(1, 1)}


def test_known_layers_are_recorded_once(images, monkeypatch):
    model, calls = yk.patch(trained()), []
    original = tape.Tape.append
    monkeypatch.setattr(tape.Tape, "append", lambda *args: calls.append(args[1]) or original(*args))
    for expected in (True, False):
        calls.clear()
        check(model, images)
        assert (torch.conv2d in calls) == expected
    model.model[1].cv2.conv.weight.data = torch.randn(8, 8, 1, 1).to(memory_format=torch.channels_last)
    model.model[4].bn.requires_grad_(False)
    check(model, images)
    assert torch.conv2d in calls


@pytest.mark.parametrize("where", ["class", "instance", "call", "property"])
def test_code_that_is_switched_on_later_is_never_skipped(images, monkeypatch, where):
    model, is_on, convolve = trained(), [], nn.Conv2d._conv_forward

    def switched(conv, x, weight, bias):
        return convolve(conv, x, weight.flip(0) if is_on else weight, bias)

    block = model.model[1].m[0]
    if where == "class":
        monkeypatch.setattr(nn.Conv2d, "_conv_forward", functools.wraps(convolve)(switched))
    elif where == "instance":
        block.cv1.conv._conv_forward = types.MethodType(switched, block.cv1.conv)
    elif where == "call":
        block.__class__ = type(
            "Own", (type(block),), {"__call__": lambda self, x: x if is_on else self.forward(x)}
        )
    else:
        block.__class__ = type("Own", (type(block),), {"add": property(lambda _: not is_on)})
    exact, frozen = copy.deepcopy(model).double().eval(), yk.freeze(yk.patch(model))
    for _ in range(2):
        model(images), frozen(images)
    is_on.append(True)
    assert_near({0: frozen(images)}, {0: exact(images.double())[0]})
    check(model, images)
