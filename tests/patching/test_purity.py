"""The code of a pure block is skipped on later calls. That of any other block never is."""

import copy
import math
import random
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import yolo_kernels as yk
from tests.support.networks import assert_near, enlivened, trained
from yolo_kernels.bench.edited_models import EDITS, edited
from yolo_kernels.capture.tape import Tape
from yolo_kernels.patching.purity import Proof

SCALE = 2.0
SETTINGS = {"scale": 2.0}
OPTIONS = types.SimpleNamespace(scale=2.0)


def scaled(x, by=2):
    return x * SCALE * by


class Block(nn.Module):
    factor = 1.5

    def __init__(self):
        super().__init__()
        self.conv, self.more = yk.models.Conv(8, 8, 3), nn.ModuleList([yk.models.Conv(8, 8)])
        self.gain, self.sizes, self.table, self.calls = 0.5, [4, 4], {"gain": 0.5}, 0
        self.weight = nn.Parameter(torch.rand(8, 1, 1))
        self.register_buffer("steps", torch.tensor(0))
        self.register_buffer("total", torch.ones(8, 1, 1))

    def helper(self, x):
        return self.conv(x) * self.gain

    @staticmethod
    def static(x):
        return x * SCALE


def block_with(forward):
    return type("Custom", (Block,), {"forward": forward})()


def detector_with(block):
    model = trained()
    stem = model.model[0]
    model.model[0] = nn.Sequential(stem, enlivened(block))
    vars(model.model[0]).update(i=stem.i, f=stem.f)
    return model.eval()


def counting(self, x):
    self.calls += 1
    return self.conv(x) * self.calls


def catching(self, x):
    try:
        return x * self.conv.weight.mean()
    except RuntimeError:
        return x


def rebinding(self, x):
    self = self.conv
    return self(x)


PURE = {
    "attributes": lambda self, x: (
        self.conv(x) * self.gain * self.factor * self.weight / math.sqrt(x.shape[1])
    ),
    "globals": lambda self, x: scaled(F.relu(self.conv(x))) + torch.nn.functional.silu(x),
    "methods": lambda self, x: self.helper(x) + self.static(x),
    "comprehension": lambda self, x: torch.cat([x * self.gain for x in x.split(self.sizes, 1)], 1),
    "views": lambda self, x: self.conv(x).view(len(x), 2, 4, -1).transpose(1, 2).reshape(x.shape),
    "children": lambda self, x: sum([layer(x) for layer in self.more], x),
}
IMPURE = {
    "a counter": counting,
    "an exception handler": catching,
    "another self": rebinding,
    "a dictionary": lambda self, x: x * self.table["gain"],
    "a global dictionary": lambda _, x: x * SETTINGS["scale"],
    "a global object": lambda _, x: x * OPTIONS.scale,
    "random": lambda _, x: x * random.random(),
    "a setting of torch": lambda _, x: x * torch.get_num_threads(),
    "getattr": lambda self, x: x * getattr(self, "gain", 1),
    "an attribute of the input": lambda _, x: x * x.gain,
    "a private table": lambda self, x: self._modules["conv"](x),
    "a closure": (lambda scale: lambda _, x: x * scale)(2),
    "a mutable default": lambda _, x, table=SETTINGS: x * table["scale"],
    "print": lambda _, x: print(x.shape) or x,
}
# These pass the proof, and show what they are when they run.
STATEFUL = {
    "a list that grows": lambda self, x: self.sizes.append(1) or self.conv(x) * len(self.sizes),
    "a count at the end": lambda self, x: (self.conv(x), self.steps.add_(1))[0],
    "a count that is used": lambda self, x: self.conv(x) * self.steps.add_(1),
    "a buffer that changes": lambda self, x: self.conv(x) * self.total.mul_(1.5),
    "noise": lambda self, x: self.conv(x) + torch.rand_like(x),
    "a branch on values": lambda self, x: self.conv(x) if x.mean() > x[0, 0, 0, 0] else x,
}


def recorded_calls(monkeypatch, run):
    calls, append = [], Tape.append
    with monkeypatch.context() as patches:
        patches.setattr(Tape, "append", lambda *args: calls.append(args[1]) or append(*args))
        run()
    return calls


@pytest.mark.parametrize("name", IMPURE)
def test_impure_code_fails_the_proof(name):
    assert not Proof(block_with(IMPURE[name])).holds


def test_a_child_with_operators_of_its_own_fails_the_proof():
    block = block_with(lambda self, x: self.more[0](x))
    assert Proof(block).holds
    block.more.__class__ = type("Picky", (nn.ModuleList,), {"__getitem__": lambda *_: random.choice})
    assert not Proof(block).holds


CHANGES = [
    lambda block, _: setattr(block, "gain", 3.0),
    lambda block, _: setattr(type(block), "factor", -1.0),
    lambda block, _: block.sizes.__setitem__(slice(None), [2, 6]),
    lambda block, _: block.more.append(nn.ReLU()),
    lambda block, _: setattr(block.weight, "data", torch.full((1, 1, 1), 2.0)),
    lambda block, _: setattr(type(block), "helper", lambda _, x: -x),
    lambda _, patches: patches.setattr(sys.modules[__name__], "SCALE", -3.0),
    lambda _, patches: patches.setattr(scaled, "__defaults__", (5,)),
    lambda _, patches: patches.setitem(globals(), "sum", lambda parts, x: parts[0] - x),
    lambda _, patches: patches.setattr(math, "sqrt", math.log),
]


@pytest.mark.parametrize("name", PURE)
@torch.no_grad()
def test_pure_code_is_skipped_and_follows_every_change(name, monkeypatch):
    stock, x = detector_with(block_with(PURE[name])), torch.rand(2, 3, 16, 24)
    model = yk.patch(copy.deepcopy(stock))
    for _ in range(3):
        model(x)
    assert torch.conv2d not in recorded_calls(monkeypatch, lambda: model(x))
    for change in CHANGES:
        for own in (model, stock):
            change(own.model[0][1], monkeypatch)
        for _ in range(3):
            assert_near({0: model(x)[0]}, {0: stock(x)[0]})


def test_a_frozen_model_follows_a_global(monkeypatch):
    stock, x = detector_with(block_with(PURE["globals"])), torch.rand(2, 3, 16, 24)
    frozen = yk.freeze(stock)
    for scale in (2.0, 2.0, 2.0, -1.0, -1.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert_near({0: frozen(x)}, {0: stock(x)[0]})


@pytest.mark.parametrize("name", STATEFUL)
@torch.no_grad()
def test_code_with_effects_runs_once_on_each_call(name):
    stock = detector_with(block_with(STATEFUL[name]))
    model, frozen = yk.patch(copy.deepcopy(stock)), yk.freeze(stock)
    for seed, x in enumerate(torch.rand(6, 1, 3, 16, 24)):
        results = []
        for run in (lambda x: stock(x)[0], lambda x: model(x)[0], frozen):
            torch.manual_seed(seed)
            results.append({0: run(x), 1: torch.rand(1)})
        assert_near(results[1], results[0]), assert_near(results[2], results[0])
    assert model.model[0][1].steps == stock.model[0][1].steps


@pytest.mark.parametrize("name", sorted(EDITS.keys() - {"decoupled head"}))
def test_a_frozen_edited_model_records_nothing_after_its_first_call(name, monkeypatch):
    model, x = enlivened(edited(yk.models.build("yolov5n", nc=3), name)).eval(), torch.rand(2, 1, 3, 64, 96)
    frozen = yk.freeze(model)
    frozen(x[0])
    assert not recorded_calls(monkeypatch, lambda: assert_near({0: frozen(x[1])}, {0: model(x[1])[0]}))
