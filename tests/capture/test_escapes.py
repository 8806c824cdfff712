"""A deferred tensor behaves as the real one wherever it gets to: values, strides and gradients."""

import collections.abc
import copy
import cProfile
import ctypes
import functools
import gc
import threading
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import yolo_kernels as yk
from tests.support.backends import cpu_calls
from tests.support.networks import Between, assert_like_stock, plan_stages, trained
from yolo_kernels.capture.deferred import Deferred


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -2 * gradient.view(len(gradient), -1).view(gradient.shape)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x**3 / 10

    @staticmethod
    def setup_context(ctx, inputs, _):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 0.3 * ctx.saved_tensors[0] ** 2


reverse = Reverse.apply
scripted = torch.jit.CompilationUnit("def gate(x):\n    return x * torch.sigmoid(x)\n").gate


def on_a_thread(_, x):
    results = []
    thread = threading.Thread(target=lambda: results.append(x.view(len(x), -1).view(x.shape) * 2))
    thread.start(), thread.join()
    return results[0]


def through_a_pointer(_, x):
    first = (ctypes.c_float if x.dtype == torch.float32 else ctypes.c_double).from_address(
        x.data_ptr() + x.element_size()
    )
    return x * first.value


def through_native_code(_, x):
    return x + torch.utils.dlpack.from_dlpack(torch.utils.dlpack.to_dlpack(x.detach())).view(-1)[1]


def without_grad(self, x):
    with torch.no_grad():
        teacher = self.inner(x)
    return x + teacher


def changing_a_weight(self, x):
    x = self.inner(x)
    self.inner.bn.weight.data.mul_(2)
    with torch.no_grad():
        y = self.inner(x)
    self.inner.bn.weight.data.div_(2)
    return x + y


def writing_through_a_view(_, x):
    x = x + x
    first, second = x[:, :4], x[:, 4:]
    first.mul_(3)
    x.add_(1)
    return torch.cat([second, first], 1) + x


def writing_to_an_input(self, x):
    with torch.no_grad():
        own = x.clone()
        y = self.inner(own)
        own.zero_()
    return x + y


def keeping_an_alias(_, x):
    y = alias = x + x
    y += x
    F.relu(y, inplace=True)
    return alias


def reading_statistics(self, x):
    return (
        self.inner(x)
        * self.inner.bn.running_var.detach().clone()[:, None, None]
        * self.inner.bn.num_batches_tracked
    )


def catching_an_error(self, x):
    try:
        return torch.cat([x, F.max_pool2d(x, 2)], 1)
    except RuntimeError:
        return self.inner(x)


CODE = {
    "view": lambda _, x: x.view(len(x), -1).roll(1, 1).view(x.shape),
    "function": lambda _, x: Reverse.apply(x),
    "function bound early": lambda _, x: reverse(x),
    "function with setup_context": lambda _, x: Cube.apply(x),
    "torchscript": lambda _, x: scripted(x),
    "reentrant checkpoint": lambda self, x: checkpoint(self.inner, x, use_reentrant=True),
    "checkpoint": lambda self, x: checkpoint(self.inner, x, use_reentrant=False),
    "checkpoint of operators": lambda self, x: checkpoint(
        lambda y: F.silu(self.inner.conv(y)) + y, x, use_reentrant=False
    ),
    "vmap": lambda self, x: torch.vmap(lambda y: self.inner.conv(y[None])[0])(x),
    "subclass": lambda _, x: x.as_subclass(torch.Tensor) * 2,
    "item": lambda _, x: x * (2 if x.max() > 0 else 3),
    "numpy": lambda _, x: x + float(x.detach().numpy().ravel()[1]),
    "clock": lambda self, x: (time.time(), self.inner(x))[1],
    "weight from a map": lambda _, x: F.conv2d(x, torch.cat([x[:, :, :1, :1]] * 4) / 8),
    "spelled-out activations": lambda self, x: (
        (y := self.inner.conv(x * torch.sigmoid(x))) * F.softplus(y).tanh()
    ),
    "dropout": lambda _, x: F.dropout(F.dropout(x, 0.5, False), 0.0, True).contiguous(),
    **{
        function.__name__: function
        for function in (
            *(on_a_thread, through_a_pointer, through_native_code, without_grad, changing_a_weight),
            *(
                writing_through_a_view,
                writing_to_an_input,
                keeping_an_alias,
                reading_statistics,
                catching_an_error,
            ),
        )
    },
}


@pytest.mark.parametrize("name", CODE)
def test_code_between_two_blocks(name):
    assert_like_stock(Between(CODE[name]))


@pytest.mark.parametrize("name", ["function bound early", "function with setup_context", "torchscript"])
def test_code_that_starts_on_a_later_call(name):
    def later(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return CODE[name](self, x) if self.calls > 2 else x

    assert_like_stock(Between(later), calls=4)


def test_a_native_function_that_takes_the_tensor_itself():
    """`to_dlpack` is one, like any function of a C++ extension. Here a hook brings it after two calls."""
    model, seen = yk.patch(Between(lambda _, x: x)), []
    with torch.no_grad():
        for call in range(4):
            if call == 2:
                model.first.register_forward_hook(
                    lambda _, __, out: seen.append(torch.utils.dlpack.to_dlpack(out))
                )
            model(x := torch.randn(2, 8, 6, 7))
        torch.testing.assert_close(torch.from_dlpack(seen[1]), yk.unpatch(model).first(x))


TENSOR_TYPES = torch.Tensor, nn.Parameter
NATIVE = {
    "partial": functools.partial(torch.utils.dlpack.to_dlpack),
    "map": lambda x: next(map(torch.utils.dlpack.to_dlpack, [x])),
    "beside isinstance": lambda x: torch.utils.dlpack.to_dlpack(x) if isinstance(x, torch.Tensor) else None,
}


@pytest.mark.parametrize("first_call", [0, 3])
@pytest.mark.parametrize("name", NATIVE)
def test_native_code_however_and_whenever_it_is_reached(name, first_call):
    def code(self, x):
        self.calls = getattr(self, "calls", -1) + 1
        return x if self.calls < first_call else x + torch.from_dlpack(NATIVE[name](x)).view(-1)[1]

    assert_like_stock(Between(code), calls=5)


def test_native_code_that_is_reached_unseen_keeps_the_gradient():
    gate = functools.partial(vars(torch._C.ScriptFunction)["__call__"].__get__(scripted))
    assert_like_stock(Between(lambda _, x: gate(x)), calls=3)


def by_pattern(x):
    match x:
        case torch.Tensor():
            return True


@pytest.mark.parametrize(
    "test",
    [
        lambda x: isinstance(x, torch.Tensor) and not isinstance(x, (list, tuple)),
        lambda x: torch.is_tensor(x) and not isinstance(x, collections.abc.Sequence),
        lambda x: x.__class__ is torch.Tensor and type(x).__name__ == "Tensor",
        lambda x: type(x) is not list and type(x) not in (tuple, nn.Module),
        by_pattern,
    ],
)
def test_asking_for_the_class_does_not_cut_a_plan(test):
    model = yk.patch(Between(lambda self, x: self.inner(x) if test(x) else None))
    for _ in range(12):  # Python specialises a call after some runs
        assert len(plan_stages(model, torch.rand(2, 8, 6, 7))) == 1


@pytest.mark.parametrize(
    "test",
    [
        lambda x, y: type(x) == type(y),  # noqa: E721
        lambda x, y: type(x) is y.__class__,
        lambda x, y: y.__class__ is type(x),
        lambda x, _: {torch.Tensor: True}.get(type(x)),
        lambda x, _: type(x) in TENSOR_TYPES,
        lambda x, _: issubclass(type(x), torch.Tensor),
        lambda x, y: len(set(map(type, (x, y)))) == 1,
    ],
)
def test_code_that_compares_types_and_what_follows_it(test):
    def code(self, x):
        return self.inner(x) if test(x, self.first.bn.running_mean) else None

    assert yk.explain(assert_like_stock(Between(code), calls=3), torch.rand(2, 8, 6, 7)).share > 0.99


def doubled_if_tensor(x):
    return x * 2 if type(x) is torch.Tensor else x + 1


class Doubling(nn.Module):
    def forward(self, x):
        return x * 2 if type(x) is torch.Tensor else x + 1

    def each(self, x):
        return [own * 2 if type(own) is torch.Tensor else own + 1 for own in [x]].pop()


class LateMethod(Doubling):
    def forward(self, x):
        return self.each(x) if self.is_late else x


@pytest.mark.parametrize(
    ("code", "part"),
    [
        (lambda self, x: doubled_if_tensor(x) if self.part.is_late else x, nn.Identity()),
        (lambda self, x: self.steps[0](x) if self.part.is_late else x, nn.Identity()),
        (lambda self, x: self.part(x) if self.part.is_late else x, Doubling()),
        (lambda self, x: self.part(x), LateMethod()),
    ],
    ids=["function", "attribute", "submodule", "method"],
)
def test_a_type_test_that_only_a_later_call_reaches(code, part):
    model = Between(code)
    model.part, model.steps, part.is_late = part, [doubled_if_tensor], False
    assert_like_stock(model, calls=3, change=lambda own: setattr(own.part, "is_late", True))


def test_a_type_test_in_a_module_that_is_put_in_later():
    model = Between(lambda self, x: self.part(x))
    model.part = nn.Identity()
    assert_like_stock(model, calls=3, change=lambda own: setattr(own, "part", Doubling()))


def test_under_a_profiler():
    with cProfile.Profile() as profile:
        assert_like_stock(
            Between(
                lambda _, x: (
                    x + torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)).detach()
                    if not x.requires_grad
                    else x
                )
            )
        )
        time.process_time()
    assert any("process_time" in str(entry.code) for entry in profile.getstats())


@pytest.mark.parametrize("kept", ["first", "first.conv", "first.bn", "inner", "half"])
def test_a_tensor_that_is_kept_gets_its_whole_gradient(kept):
    def code(self, x):
        self.parts = (x + x).chunk(2, 1)
        return self.inner(torch.cat(self.parts[::-1], 1)) + x

    stock, x, results = Between(code), torch.randn(2, 8, 6, 7), []
    for model in (yk.patch(copy.deepcopy(stock)), stock):
        seen = []
        if kept != "half":
            model.get_submodule(kept).register_forward_hook(lambda _, __, out, seen=seen: seen.append(out))
        out = model(x)
        (tensor,) = seen or model.parts[1:]
        (gradient,) = torch.autograd.grad(out.sin().sum(), tensor)
        assert type(tensor) is torch.Tensor
        results.append((tensor, gradient, tensor.stride(), gradient.stride() if seen else None))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_backward_hooks_see_stock_gradients():
    stock, x, results = (
        Between(lambda self, x: self.inner(x)),
        torch.randn(2, 8, 6, 7, requires_grad=True),
        [],
    )
    stock.inner.act.inplace = False
    for model in (yk.patch(copy.deepcopy(stock)), stock):
        results.append(seen := [])
        model.inner.register_full_backward_hook(
            lambda _, a, b, seen=seen: seen.extend(g.view(2, -1) for g in a + b)
        )
        model(x).sin().sum().backward()
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_tool_that_reads_autograds_graph_sees_stocks():
    def names(model):
        nodes = []
        model.first.conv.register_forward_hook(lambda _, __, out: out.grad_fn and None)
        pending = [model(torch.randn(2, 8, 6, 7)).grad_fn]
        while pending:
            if node := pending.pop():
                nodes.append(node.name())
                pending += [following for following, _ in node.next_functions]
        return nodes

    stock = Between(lambda _, x: torch.cat([x[:, 4:], x[:, :4]], 1) + x)
    assert names(yk.patch(copy.deepcopy(stock))) == names(stock)


def rounded(weight):
    return weight + ((weight * 16).round() / 16 - weight).detach()


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (nn.Conv2d, "forward", lambda self, x: self._conv_forward(x, rounded(self.weight), self.bias)),
        (
            nn.BatchNorm2d,
            "forward",
            lambda self, x: F.batch_norm(x, None, None, self.weight, self.bias, True) + 1,
        ),
        (nn.SiLU, "forward", lambda _, x: F.elu(x)),
    ],
)
def test_a_patch_of_a_layer_made_after_the_first_call(monkeypatch, owner, name, replacement):
    assert_like_stock(
        Between(lambda self, x: self.inner(x)), change=lambda _: monkeypatch.setattr(owner, name, replacement)
    )


@pytest.mark.parametrize(
    ("owner", "name"), [(F, "silu"), (F, "batch_norm"), (F, "conv2d"), (torch, "cat"), (torch.Tensor, "add")]
)
def test_a_wrapper_around_a_function_runs_once(monkeypatch, owner, name):
    stock, x, original = Between(lambda _, x: x.add(x) + x), torch.randn(2, 8, 6, 7), getattr(owner, name)
    model = yk.patch(copy.deepcopy(stock))
    model(x)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: original(*args, **kwargs).sin())
    torch.testing.assert_close(model(x), stock(x), rtol=1e-4, atol=1e-4)
    assert yk.explain(model, x).reason.endswith(f"{name} has been replaced")


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_function_mode_keeps_its_effect(is_inside):
    class Quantize(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            args = (args[0], rounded(args[1]), *args[2:]) if function is torch.conv2d else args
            return function(*args, **(kwargs or {}))

    def inside(self, x):
        with Quantize():
            return self.inner(x)

    if is_inside:
        assert_like_stock(Between(inside))
    else:
        with Quantize():
            assert_like_stock(Between(lambda _, x: x), is_fused=False)


def test_a_dispatch_mode_sees_every_operator():
    def inside(self, x):
        with FlopCounterMode(display=False) as counter:
            x = self.inner(x)
        self.flops = counter.get_total_flops()
        return x

    stock = Between(inside)
    models = stock, yk.patch(copy.deepcopy(stock))
    for model in models * 2:
        model(torch.randn(2, 8, 6, 7))
    assert models[0].flops == models[1].flops > 0


def test_autocast_that_is_switched_off_for_one_block():
    def precise(self, x):
        with torch.autocast("cpu", enabled=False):
            self.dtype = (x := self.inner(x.float())).dtype
        return x

    stock, x = Between(precise), torch.randn(2, 8, 26, 27)
    with torch.autocast("cpu"):
        expected, model = stock(x), yk.patch(copy.deepcopy(stock))
        for _ in range(2):
            out = model(x)
            assert (out.dtype, model.dtype) == (expected.dtype, torch.float32)
            assert (out - expected).norm() < 0.03 * expected.norm()


def test_a_compiled_part():
    model = Between(lambda self, x: self.compiled(x))
    expected, x = copy.deepcopy(model), torch.randn(2, 8, 6, 7)
    expected.compiled, model.compiled = expected.inner, torch.compile(model.inner, backend="aot_eager")
    for _ in range(3):
        torch.testing.assert_close(yk.patch(model)(x), expected(x), rtol=1e-4, atol=1e-4)


def test_an_error_leaves_nothing_deferred_and_torch_as_it_was():
    def failing(self, x):
        self.kept = x
        raise KeyError("mine")

    model, before = yk.patch(Between(failing)), dict(vars(torch.autograd.function.FunctionMeta))
    with cpu_calls() as calls, pytest.raises(KeyError, match="mine"):
        model(torch.randn(2, 8, 6, 7))
    assert calls and type(model.kept) is not Deferred and model.kept.isfinite().all()
    assert model.first.bn.num_batches_tracked == 1
    assert (
        dict(vars(torch.autograd.function.FunctionMeta)) == before
        and not torch.overrides._len_torch_function_stack()
    )


def test_a_number_that_changes_on_every_call_does_not_grow_the_recordings():
    def scaled(self, x):
        self.step = getattr(self, "step", 0) + 1
        return x * (1 + self.step / 100)

    model = assert_like_stock(Between(scaled), calls=24)
    session = vars(model)["_yolo_kernels_session"]
    before = session.nodes
    model(torch.randn(2, 8, 6, 7, requires_grad=True))
    assert session.nodes <= before + 1


def test_a_checkpointed_block_that_fills_a_cache_once():
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.table = yk.models.C3(8, 8), yk.models.C3(8, 8), None

        def forward(self, x):
            x = self.first(x)
            y = x + x
            if self.table is None:
                self.table = np.zeros(3)
            del x
            return self.second(y)

    model = Between(lambda self, x: checkpoint(self.cached, x, use_reentrant=False))
    model.cached = Cached()
    assert_like_stock(model)


def test_the_garbage_collector_does_not_cut_a_plan():
    def clock(*_):
        time.perf_counter()

    model, thresholds = yk.patch(trained()), gc.get_threshold()
    gc.callbacks.append(clock)
    gc.set_threshold(1, 1000, 1000)
    try:
        assert len(plan_stages(model, torch.rand(2, 3, 8, 12))) == 1
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(clock)
    assert gc.isenabled()
