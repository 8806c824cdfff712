import copy
import io
import random
from collections import Counter

import pytest
import torch
from torch import nn

import yolo_kernels as yk
from tests.support.backends import cpu_calls, running_on
from tests.support.networks import plan_stages
from tests.support.tensors import TINY_MODEL, random_targets
from yolo_kernels.bench.memory import saved_bytes
from yolo_kernels.models import SPP, SPPF, Bottleneck, Conv


@pytest.fixture(params=["ours", "upstream"])
def model(request):
    if request.param == "ours":
        return yk.models.build("yolov5n")
    yolo = request.getfixturevalue("upstream")("models.yolo")
    return yolo.Model(str(yolo.FILE.with_name("yolov5n.yaml")))


def kernel_calls(module, x):
    with cpu_calls() as calls:
        module(x)
    return Counter(calls)


def check_same_result(stock, x=None, calls=None):
    """A patched copy gives the stock outputs, gradients and buffers. Returns the copy."""
    x = torch.randn(2, 8, 6, 7) if x is None else x
    patched, results = yk.patch(copy.deepcopy(stock)), []
    for module in (stock, patched):
        leaf = x.clone().requires_grad_()
        random.seed(0)
        with cpu_calls() as seen:
            out = module(leaf)
        forward_calls = Counter(seen)
        gradients = torch.autograd.grad(out.square().sum(), [leaf, *module.parameters()])
        results.append((out, gradients, list(module.buffers())))
    torch.testing.assert_close(*results, rtol=1e-4, atol=2e-4)
    assert calls is None or forward_calls.items() >= calls.items()
    return patched


def test_patch_is_in_place_idempotent_and_undone_by_unpatch(model):
    x, keys, types = torch.rand(2, 3, 64, 64), list(model.state_dict()), list(map(type, model.modules()))
    bystander = copy.deepcopy(model)
    assert yk.patch(yk.patch(model)) is model
    assert kernel_calls(model, x).items() >= {("convolve_with_stats", 49), ("pool_forward", 1)}
    assert (list(model.state_dict()), list(map(type, model.modules()))) == (keys, types)
    assert not kernel_calls(bystander, x)
    assert yk.unpatch(model) is model
    assert not kernel_calls(model, x)


@pytest.mark.parametrize("order", ["unfused", "patch then fuse", "fuse then patch"])
def test_inference(model, order):
    x = torch.rand(2, 3, 64, 96)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.1), module.running_var.uniform_(0.1, 0.4)
    expected = model.eval()(x)
    model = yk.patch(model.fuse() if order == "fuse then patch" else model)
    model = model.fuse() if order == "patch then fuse" else model
    with torch.inference_mode():
        assert kernel_calls(model, x)["bind_network"] == 1
        assert [len(stage.layers) for stage in plan_stages(model, x)] == [57]
        torch.testing.assert_close(model(x), expected, rtol=1e-4, atol=1e-4)


def test_a_deep_copy_runs_its_own_current_weights(model):
    x, average = torch.rand(1, 3, 64, 64), copy.deepcopy(yk.patch(model)).eval()
    before = average(x)[0]
    for name, value in average.state_dict().items():
        value.data += 0.1 if name.endswith("bn.bias") else 0
    after = average(x)[0]
    assert kernel_calls(average, x)
    assert not torch.allclose(after, before)
    torch.testing.assert_close(after, yk.unpatch(average)(x)[0], rtol=1e-4, atol=1e-4)
    assert torch.equal(model.eval()(x)[0], before)


def test_a_pickled_upstream_model_needs_nothing_of_ours(upstream, tmp_path):
    yolo = upstream("models.yolo")
    model = yk.patch(yolo.Model(str(yolo.FILE.with_name("yolov5n.yaml"))))
    torch.save({"model": model}, tmp_path / "last.pt")
    names = torch.serialization.get_unsafe_globals_in_checkpoint(tmp_path / "last.pt")
    assert not [name for name in names if "yolo_kernels" in name]
    torch.testing.assert_close(yk.models.load(tmp_path / "last.pt").state_dict(), model.state_dict())
    torch.save(model.fuse(), file := io.BytesIO())
    assert kernel_calls(torch.load(io.BytesIO(file.getvalue()), weights_only=False), torch.rand(1, 3, 32, 32))


def test_forward_and_single_layers_can_be_called_directly(model):
    x = torch.rand(2, 3, 64, 64)
    yk.patch(model)
    assert kernel_calls(model.forward, x)["convolve_with_stats"] == 49
    assert kernel_calls(model.model[:3], x)["convolve_with_stats"] >= 4


def test_a_bare_sequential():
    layers = (
        nn.Conv2d(8, 8, 3),
        nn.BatchNorm2d(8),
        nn.Mish(),
        nn.Conv2d(8, 8, 3, padding=1, groups=8),
        nn.ReLU6(),
    )
    assert yk.explain(check_same_result(nn.Sequential(*layers)), torch.rand(2, 8, 6, 7)).share == 1
    assert not kernel_calls(nn.Sequential(*layers), torch.rand(2, 8, 6, 7))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
def test_tracing_records_the_stock_operators(model):
    yk.patch(model).eval().model[-1].export = True
    x = torch.rand(1, 3, 64, 64)
    model(x)  # the dry run that upstream's head needs before a trace
    traced = torch.jit.trace(model, torch.zeros_like(x))
    torch.testing.assert_close(traced(x), model(x), rtol=1e-4, atol=1e-4)


def test_activations_kept_for_backward(model):
    x = torch.rand(1, 3, 256, 256)
    stock = saved_bytes(lambda: model(x), model)
    assert saved_bytes(lambda: yk.patch(model)(x), model) <= 0.36 * stock


@pytest.mark.parametrize(
    "act",
    [
        nn.SiLU(),
        nn.LeakyReLU(0.2),
        nn.ReLU(),
        nn.Hardswish(),
        nn.Identity(),
        nn.Mish(),
        nn.ReLU6(),
        nn.GELU(),
        nn.GELU("tanh"),
    ],
    ids=repr,
)
def test_activations(act):
    check_same_result(Conv(8, 4, 3, 2, activation=act), calls={"batch_norm_forward": 1})


@pytest.mark.parametrize(
    ("block", "calls"),
    [
        (lambda: Bottleneck(8, 8), {"convolve_with_stats": 2}),
        (lambda: Bottleneck(8, 8, shortcut=False), {"convolve_with_stats": 2}),
        (lambda: SPPF(8, 8, 3), {"convolve_with_stats": 2, "pool_forward": 1}),
        (lambda: SPP(8, 8, (3, 5)), {"convolve_with_stats": 2, "pool_forward": 1}),
    ],
)
def test_blocks(block, calls):
    check_same_result(block(), calls=calls)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda block: block.bn.eval(), None),
        (lambda block: setattr(block.bn, "track_running_stats", False), None),
        (
            lambda block: setattr(
                block, "bn", nn.BatchNorm2d(8, affine=False, track_running_stats=False).eval()
            ),
            None,
        ),
        (lambda block: setattr(block, "act", nn.ELU()), "elu has no fused form"),
        (lambda block: setattr(block, "bn", nn.GroupNorm(2, 8)), "has no fused form"),
        (lambda block: setattr(block.bn, "momentum", None), "has no fused form"),
        (lambda block: setattr(block.conv, "padding_mode", "reflect"), "pad has no fused form"),
        (lambda block: setattr(block, "conv", nn.Conv2d(8, 8, 1)), None),
        (lambda block: nn.utils.parametrizations.weight_norm(block.conv), "weight_norm has no fused form"),
        (lambda block: block.bn.register_forward_hook(lambda _, __, out: out * 2), "mul has no fused form"),
        (lambda block: setattr(block.act, "forward", torch.tanh), "tanh has no fused form"),
    ],
)
def test_changed_children(change, reason):
    block = Conv(8, 8, 3)
    change(block)
    (row,) = yk.explain(check_same_result(block), torch.rand(2, 8, 6, 7))
    assert row.share < 1 and row.reason if reason else row.kernel.startswith("C++") and row.share > 0.99


@pytest.mark.parametrize("name", ["model.2.m.0.cv2", "model.2.m.0.cv2.bn", "model.9.m"])
def test_a_hook_added_after_patching_fires_and_sees_the_stock_layout(model, name):
    seen = []
    yk.patch(model).get_submodule(name).register_forward_hook(lambda _, __, out: seen.append(out.view(2, -1)))
    model(torch.rand(2, 3, 160, 160))
    assert len(seen) == (3 if name == "model.9.m" else 1)
    assert yk.explain(model).share > 0.97


def test_an_unknown_layer_gets_the_layout_that_the_model_was_given(model):
    class Flatten(nn.Module):
        def forward(self, x):
            return x.view(len(x), -1).view(x.shape)

    x = torch.rand(2, 3, 160, 160)
    first = yk.patch(model)(x)
    model.model[2].m.append(Flatten())
    torch.testing.assert_close(model(x), first, rtol=1e-3, atol=1e-3)
    assert yk.explain(model).share > 0.99


def _remembers_its_output(self, x):
    self.features = self.act(self.bn(self.conv(x)))
    return self.features


EDITS = [
    (Conv, lambda self, x: self.bn(self.act(self.conv(x)))),
    (Conv, lambda self, x: self.act(self.bn(self.conv(x))) * 2),
    (Conv, lambda self, x: self.act(self.bn(self.conv(x + x if self.training else x)))),
    (Conv, lambda self, x: (self.bn(x), self.act(self.bn(self.conv(x))))[1]),
    (Conv, lambda self, x, twice=False: self.act(self.bn(self.conv(x + x if twice else x)))),
    (
        Bottleneck,
        lambda self, x: (
            x + self.cv2(self.cv1(x)) if self.add and random.random() < 0.5 else self.cv2(self.cv1(x))
        ),
    ),
    (Bottleneck, lambda self, x: x + self.cv2(self.cv1(x + x)) if self.add else self.cv2(self.cv1(x))),
    (Conv, _remembers_its_output),
    (SPPF, lambda self, x: self.cv2(torch.cat([y := self.cv1(x), self.m(y), self.m(y), self.m(y)], 1))),
    (
        SPP,
        lambda self, x: (lambda y: self.cv2(torch.cat([pool(y) for pool in self.m] + [y], 1)))(self.cv1(x)),
    ),
]


@pytest.mark.parametrize(("base", "forward"), EDITS)
def test_an_edited_block_keeps_its_own_result_whatever_its_name(base, forward):
    yk.patch(base(8, 8))
    edited = type(base.__name__, (base,), {"forward": forward, "__module__": base.__module__})
    assert yk.explain(check_same_result(edited(8, 8))).share > 0.5


def test_a_subclass_that_calls_the_stock_forward():
    class Doubled(Conv):
        def forward(self, x):
            return 2 * super().forward(x)

    check_same_result(Doubled(8, 8))


def test_a_pool_that_is_not_the_usual_one():
    block = SPPF(8, 8)
    block.m = nn.MaxPool2d(3, stride=1, padding=1, dilation=1, ceil_mode=True)
    check_same_result(block, calls={"convolve_with_stats": 2, "pool_forward": 1})
    block.m = nn.AvgPool2d(5, 1, 2)
    assert "pool_forward" not in kernel_calls(check_same_result(block), torch.rand(2, 8, 6, 7))


def test_explain_leads_with_one_true_line(model):
    state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert str(yk.explain(model)) == "nothing is fused, because the model is not patched"
    explanation = yk.explain(yk.patch(model))
    assert str(explanation) == "100% of the work is fused"
    assert len(explanation) == 83 and all(row.kernel.startswith("C++") for row in explanation)
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), state, rtol=0, atol=0)

    for block in model.model[:5].modules():
        if hasattr(block, "act"):
            block.act = nn.ELU()
    line, *table = str(explanation := yk.explain(model, details=True)).splitlines()
    assert 0.8 < explanation.share < 0.95
    assert line.endswith("most of the rest runs as written because elu has no fused form")
    assert [row.split()[0] for row in table if "elu" in row][:2] == ["(model)", "model.0"]
    assert not any("elu" in row for row in table if row.startswith("model.9"))
    with yk.ops.reference_only():
        assert yk.explain(model).share == 0
    assert yk.explain(model.double())[1].reason == "torch.float64 has no kernels"


def test_explain_asks_for_an_input_that_it_cannot_make_up():
    model = yk.patch(nn.Sequential(Conv(3, 4), nn.Flatten(), nn.Linear(4 * 64, 2)))
    with pytest.raises(ValueError, match=r"explain\(model, images\)"):
        yk.explain(model)
    assert yk.explain(model, torch.rand(2, 3, 8, 8)).reason == "linear has no fused form"


def test_a_whole_model_on_the_triton_kernels():
    stock, x, targets = yk.models.build(TINY_MODEL), torch.rand(2, 3, 16, 24), random_targets(5, 2, 2)
    patched = yk.patch(copy.deepcopy(stock))
    with running_on("interpreted"):
        levels = patched(x.contiguous(memory_format=torch.channels_last))
    for model, predictions in ((patched, levels), (stock, stock(x))):
        yk.ComputeLoss(model)(predictions, targets)[0].backward()
    gradients = ([parameter.grad for parameter in model.parameters()] for model in (patched, stock))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


def test_only_modules_can_be_patched():
    with pytest.raises(TypeError, match="not dict"):
        yk.patch({"model": None})
