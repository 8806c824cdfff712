"""Code as people write it in their forks, and PyTorch's tools, give the same results after `patch`."""

import copy
import functools
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import forward_ad

import yolo_kernels as yk
from tests.support.backends import cpu_calls
from tests.support.networks import Between, assert_like_stock, trained

close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


@pytest.fixture
def x():
    return torch.randn(2, 8, 6, 7)


def scaling_a_view(self, x):
    x = x + x
    x[:, :4].mul_(self.inner.bn.bias[0])
    return x


def scaling_under_a_view(self, x):
    x = x + x
    half = x[:, :4]
    x.mul_(self.inner.bn.bias[0])
    return torch.cat([half, half], 1)


def assigning_slices(self, x):
    y = x + x
    y[:, :4] += self.inner(x)[:, 4:]
    y[:, 7] = 0
    return y


def chunking_chunks(_, x):
    first, second = x.chunk(2, 1)
    third, fourth = second.chunk(2, 1)
    return torch.cat([fourth, first, third[:, 1:], third[:, :1].view(2, 1, 6, 7)], 1)


def inplace_as_a_number(_, x):
    F.relu(y := x + x, inplace=1)
    return y


def sharing_a_norm(self, x):
    first, second = self.inner.bn(self.inner.conv(x)), self.inner.bn(self.first.conv(x))
    return F.relu(second) + F.relu(first)


def keeping_features(self, x):
    self.features = {"maps": [x, self.inner(x)]}
    return self.features["maps"][1]


def in_forward_mode(self, x):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), torch.ones_like(x))
        return x + sum(forward_ad.unpack_dual(F.relu(self.inner.conv(dual))))


def on_two_threads(_, x):
    with ThreadPoolExecutor(2) as pool:
        means, y = [pool.submit(lambda: x.detach().mean()) for _ in range(2)], x
        for _ in range(10):
            y = F.relu(y + x) / 2
        return y + sum(mean.result() for mean in means)


CODE = {
    "Variable": lambda _, x: torch.autograd.Variable(x) + x,
    "as_subclass of the class": lambda _, x: Tensor.as_subclass(x, Tensor) * 2,
    "copies": lambda _, x: copy.copy(x) + pickle.loads(pickle.dumps(x)) + x,
    "printing": lambda _, x: x * str(x).startswith("tensor("),
    "keywords": lambda _, x: torch.cat(tensors=torch.chunk(chunks=2, input=x, dim=1)[::-1], axis=1),
    "keywords in place": lambda _, x: torch.relu_(input=x + x),
    "numpy sizes": lambda _, x: torch.cat(x.chunk(np.int64(2), np.int64(1))[::-1], 1) * np.float32(2),
    "a computed size": lambda _, x: x + x[:, : x.max(1).indices.max()].mean(),
    "shuffle": lambda _, x: x.view(2, 2, 4, 6, 7).transpose(1, 2).contiguous().view(x.shape),
    **{
        function.__name__: function
        for function in (
            *(scaling_a_view, scaling_under_a_view, assigning_slices, chunking_chunks, inplace_as_a_number),
            *(sharing_a_norm, keeping_features, in_forward_mode, on_two_threads),
        )
    },
}


@pytest.mark.parametrize("name", CODE)
def test_code_between_two_blocks(name):
    assert_like_stock(Between(CODE[name]))


@pytest.mark.parametrize("code", [scaling_a_view, scaling_under_a_view])
def test_a_learnt_write_to_the_result_of_a_frozen_layer(code, x):
    stock, gradients = Between(code), []
    stock.first.requires_grad_(False)
    for model in (yk.patch(copy.deepcopy(stock)), stock):
        gradients += torch.autograd.grad(model(x).sin().sum(), model.inner.bn.bias)
    close(*gradients)


@pytest.mark.parametrize(
    "code",
    [
        lambda _, x: x * 2 if type(x) is torch.Tensor else x + 1,
        lambda _, x: x * 2 if type(x) in (Tensor, list) else x + 1,
        lambda _, x: x * 2 if type(x) is x.__class__ else x + 1,
    ],
)
def test_a_test_of_the_exact_type(code, x):
    model = assert_like_stock(Between(code))
    assert yk.explain(model, x).reason == "`<lambda>` may test a tensor's exact type"


def test_a_type_in_an_error_message_costs_nothing(x):
    def checked(self, x):
        if not isinstance(x, torch.Tensor) or x.dim() != 4:
            raise TypeError(type(x))
        self.note = f"a {type(x)}"
        return self.inner(x)

    assert yk.explain(yk.patch(Between(checked)), x).share == 1


def test_a_hand_over_to_threads_that_starts_on_a_later_call():
    def later(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return on_two_threads(self, x) if self.calls > 2 else x

    assert_like_stock(Between(later), calls=5)


def test_a_sparse_operand(x):
    mask = (x > 0).float().to_sparse()
    stock = Between(lambda _, x: (x * mask).to_dense())
    with torch.no_grad():
        close(yk.patch(copy.deepcopy(stock))(x), stock(x))


@pytest.mark.parametrize(
    "code",
    [
        lambda _, x: F.interpolate(x, size=(12, 14), recompute_scale_factor=True),
        lambda _, x: x.expand_as([1]),
        lambda _, x: F.max_pool2d(x, 3, 1, 2),
        lambda self, x: F.conv2d(x, self.inner.conv.weight, groups=2),
    ],
)
def test_a_faulty_call_raises_pytorchs_error(code, x):
    errors = []
    for model in (Between(code), yk.patch(Between(code))):
        with pytest.raises((ValueError, TypeError, RuntimeError)) as caught:
            model(x)
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]


def test_a_cumulative_average_does_not_grow_the_recordings(x):
    stock = Between(lambda _, x: x)
    stock.first.bn.momentum = None
    model = assert_like_stock(stock)
    model(x)
    before = vars(model)["_yolo_kernels_session"].nodes
    model(x)
    assert vars(model)["_yolo_kernels_session"].nodes <= before + 1


@pytest.mark.parametrize("code", [scaling_under_a_view, keeping_features])
def test_under_the_profiler_that_records_shapes(code, x):
    stock, results = Between(code), []
    for model in (yk.patch(copy.deepcopy(stock)), stock):
        kept = []
        model.first.register_forward_hook(lambda _, __, out, kept=kept: kept.append(out))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True):
            out = model(x)
        gradients = torch.autograd.grad(out.sin().sum(), [*kept, model.inner.bn.bias])
        results.append((out, out.stride(), gradients))
    close(*results)


def test_a_profiler_that_the_model_starts_stays_on(x):
    def profiler(*_):
        pass

    before = sys.getprofile()
    try:
        yk.patch(Between(lambda _, x: sys.setprofile(profiler) or x))(x)
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(before)


def doubled(x):
    return 2 * x


def test_torchscript_finds_the_names_that_forward_uses(x):
    def shifted(x):
        return x + 1

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(8, 8, 3)

        def forward(self, x):
            return shifted(doubled(F.silu(self.conv(x))))

    model = yk.patch(Network())
    close(torch.jit.script(model)(x), model(x))


def test_a_static_forward(x):
    class Swish(nn.Module):
        @staticmethod
        def forward(x):
            return x * x.sigmoid()

    close(yk.patch(Swish())(x), F.silu(x))


def test_a_wrapper_around_what_a_recorded_function_calls(monkeypatch, x):
    stock, batch_norm = Between(lambda _, x: x), torch.batch_norm
    monkeypatch.setattr(torch, "batch_norm", lambda *args: batch_norm(*args).sin())
    model = yk.patch(copy.deepcopy(stock))
    close(model(x), stock(x))
    assert yk.explain(model, x).reason == "torch.batch_norm has been replaced"


def test_a_wrapper_around_torch_load_costs_nothing(monkeypatch, x):
    monkeypatch.setattr(torch, "load", functools.partial(torch.load, weights_only=False))
    assert yk.explain(yk.patch(Between(lambda _, x: x)), x).share == 1


@pytest.mark.parametrize("assigns", [False, True])
def test_a_frozen_model_that_writes_its_weights_through_data(assigns):
    def dynamic(self, x):
        weight = self.inner.conv.weight
        kernel = x[0, :, :3, :3].expand_as(weight).contiguous()
        if assigns:
            weight.data = kernel
        else:
            weight.data.copy_(kernel)
        return self.inner(x)

    stock = Between(dynamic).eval().requires_grad_(False)
    frozen = yk.freeze(stock)
    for x in torch.randn(4, 2, 8, 6, 7):
        close(frozen(x), stock(x), rtol=1e-3, atol=1e-3)


def test_freeze_and_explain_do_not_reach_the_original_through_closures(x):
    model = yk.patch(Between(lambda _, x: x))
    forward = model.first.forward
    model.first.forward = lambda x: forward(x) * 2
    model.last.register_forward_hook(lambda _, __, out, model=model: model.inner(out))
    state, frozen = copy.deepcopy(model.state_dict()), yk.freeze(model)
    yk.explain(model, x), frozen(x)
    close(model.state_dict(), state, rtol=0, atol=0)

    expected = model.eval()(x)
    nn.init.zeros_(model.first.conv.weight), nn.init.zeros_(model.inner.conv.weight)
    with cpu_calls() as calls:
        close(frozen(x), expected)
    assert calls


def test_freeze_a_model_whose_train_returns_nothing(x):
    class Backbone(Between):
        def train(self, mode=True):
            super().train(mode)

    frozen = yk.freeze(model := Backbone(lambda _, x: x))
    model.eval()
    close(frozen(x), model(x))


def test_explain_counts_the_part_that_is_not_patched(x):
    model = nn.Sequential(yk.patch(yk.models.Conv(8, 8)), nn.Conv2d(8, 256, 3))
    explanation = yk.explain(model, x)
    assert explanation.share < 0.2 and "outside every patched module" in explanation.reason
    assert [(row.name, row.share) for row in explanation] == [("0", 1)]


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("linear", lambda: nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 8))),
        ("multi_head_attention_forward", lambda: nn.TransformerEncoderLayer(8, 2, 1, 0, batch_first=True)),
    ],
)
def test_explain_counts_the_layers_of_a_transformer(name, layer):
    model = Between(lambda self, x: self.layer(x.flatten(2).mT).mT.reshape(x.shape))
    model.layer = layer()
    explanation = yk.explain(yk.patch(model), torch.randn(2, 8, 24, 24))
    assert explanation.share < 0.7 and explanation.reason == f"{name} has no fused form"


def test_explain_waits_for_no_other_rank(monkeypatch, x):
    model = yk.patch(nn.SyncBatchNorm.convert_sync_batchnorm(Between(lambda _, x: x)))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)  # any collective would now fail
    assert yk.explain(model, x).share == 1


def test_threads_that_make_their_first_calls_together():
    model, images = trained().eval(), [torch.rand(1, 3, 16 + 8 * (index % 2), 16) for index in range(8)]
    expected, interval = [model(x)[0] for x in images], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            for _ in range(5):
                close([*pool.map(yk.freeze(model), images)], expected)
    finally:
        sys.setswitchinterval(interval)
