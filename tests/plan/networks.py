"""Networks that are built twice in step: as a plan, and as plain PyTorch that shares no code with plans."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import yolo_kernels.ops  # noqa: F401  (plans use the back ends of its ops)
from yolo_kernels.kernels.convolver import Geometry
from yolo_kernels.plan.bind import Refusal, bind
from yolo_kernels.plan.builder import Builder, Value
from yolo_kernels.plan.params import ConvParams
from yolo_kernels.plan.run import run
from yolo_kernels.runtime.normalization import NormActArgs

ACTIVATIONS = {
    "none": lambda x: x,
    "silu": F.silu,
    "relu": F.relu,
    "leaky_relu": lambda x: F.leaky_relu(x, 0.2),
    "hardswish": F.hardswish,
    "mish": F.mish,
    "relu6": F.relu6,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}
VECTORS = "running_mean", "running_var", "weight", "bias", "num_batches_tracked"


class Node(NamedTuple):
    value: Value
    index: int
    stride: int

    @property
    def channels(self):
        return self.value.channels


class Network:
    """`state` holds the tensors by name. `norm` is "train", "eval" or None."""

    def __init__(self):
        self.builder, self.state, self.input_nodes = Builder(), {}, []
        self.process_group = None
        self._entries: list[Callable[[dict], Any]] = []
        self._rules: list[Callable[[list, list, dict], torch.Tensor]] = []

    def _node(self, value, stride, rule):
        self._rules.append(rule)
        return Node(value, len(self._rules) - 1, stride)

    def input(self, channels, stride=1):
        position = len(self.input_nodes)
        self.input_nodes.append(
            self._node(self.builder.input(channels), stride, lambda _, x, __: x[position])
        )
        return self.input_nodes[-1]

    def _norm_act(self, channels, norm, act):
        name = len(self._entries)
        if norm:
            self.state |= {
                f"{name}.running_mean": torch.randn(channels) / 10,
                f"{name}.running_var": torch.rand(channels) / 2 + 0.3,
                f"{name}.weight": (torch.rand(channels) + 0.5).requires_grad_(),
                f"{name}.bias": (torch.randn(channels) / 3).requires_grad_(),
                f"{name}.num_batches_tracked": torch.tensor(0),
            }
        settings = {"training": norm == "train", "momentum": 0.25, "eps": 1e-2, "act": act}

        def plain(x, state):
            *vectors, batches = (state.get(f"{name}.{own}") for own in VECTORS)
            if norm == "train":
                batches.add_(1)
            return ACTIVATIONS[act](F.batch_norm(x, *vectors, norm == "train", 0.25, 1e-2) if norm else x)

        def arguments(state):
            vectors = {own: state.get(f"{name}.{own}") for own in VECTORS}
            return NormActArgs(**vectors, **settings, negative_slope=0.2, process_group=self.process_group)

        return name, plain, arguments

    def conv(self, x, channels, size=1, stride=1, groups=1, norm="train", act="silu", bias=False, dilation=1):
        name, plain, arguments = self._norm_act(channels, norm, act)
        weight = torch.randn(channels, x.channels // groups, size, size)
        self.state[f"{name}.kernel"] = (weight / weight[0].numel() ** 0.5).requires_grad_()
        if bias:
            self.state[f"{name}.offset"] = torch.randn(channels).requires_grad_()
        settings = (stride,) * 2, (dilation * (size - 1) // 2,) * 2, (dilation,) * 2, groups

        def tensors(state):
            return state[f"{name}.kernel"], state.get(f"{name}.offset")

        self._entries.append(lambda state: ConvParams(*tensors(state), arguments(state)))
        return self._node(
            self.builder.convolve(x.value, Geometry((size, size), *settings), channels),
            x.stride * stride,
            lambda y, _, state: plain(F.conv2d(y[x.index], *tensors(state), *settings), state),
        )

    def normalize(self, x, norm="train", act="silu"):
        _, plain, arguments = self._norm_act(x.channels, norm, act)
        self._entries.append(arguments)
        return self._node(
            self.builder.normalize(x.value), x.stride, lambda y, _, state: plain(y[x.index], state)
        )

    def add(self, a, b):
        return self._node(self.builder.add(a.value, b.value), a.stride, lambda y, *_: y[a.index] + y[b.index])

    def cat(self, *parts):
        value = self.builder.concatenate([x.value for x in parts])
        return self._node(value, parts[0].stride, lambda y, *_: torch.cat([y[x.index] for x in parts], 1))

    def slice(self, x, start, stop):
        value = self.builder.channels(x.value, start, stop)
        return self._node(value, x.stride, lambda y, *_: y[x.index][:, start:stop])

    def upsample(self, x):
        value = self.builder.upsample(x.value, 2)
        return self._node(value, x.stride // 2, lambda y, *_: F.interpolate(y[x.index], scale_factor=2))

    def pool(self, x, sizes=(3, 3), chained=True):
        def plain(y, *_):
            maps = [y[x.index]]
            for size in sizes:
                maps.append(F.max_pool2d(maps[-1 if chained else 0], size, 1, size // 2))
            return torch.cat(maps, 1)

        return self._node(self.builder.pool(x.value, sizes, chained), x.stride, plain)

    def finish(self, *outputs):
        self.plan, self.output_nodes = self.builder.finish([x.value for x in outputs]), outputs
        return self

    def inputs(self, images=2, height=8, width=12, requires_grad=False):
        shapes = ((images, x.channels, height // x.stride, width // x.stride) for x in self.input_nodes)
        return [torch.randn(shape, requires_grad=requires_grad) for shape in shapes]

    def params(self, state=None):
        return [entry(state or self.state) for entry in self._entries]

    def plain(self, inputs, state=None):
        values = []
        for rule in self._rules:
            values.append(rule(values, inputs, state or self.state))
        return [values[x.index] for x in self.output_nodes]

    def fused(self, inputs, state=None, recompute=False):
        bound = bind(self.plan, self.params(state), inputs)
        assert not isinstance(bound, Refusal), bound
        return run(bound, inputs, recompute)


def copy_of(x, dtype=None, device="cpu"):
    dtype = dtype if x.is_floating_point() else None
    return x.detach().to(device, dtype, copy=True).requires_grad_(x.requires_grad)


def loss_of(outputs):
    waves = (torch.arange(x.numel(), device=x.device).view(x.shape).sin() for x in outputs)
    return sum((x * wave).sum() for x, wave in zip(outputs, waves, strict=True))


def outcome(function, network, inputs, dtype=None, device="cpu", loss=loss_of):
    """The outputs, all gradients and the final state of `function(inputs, state)`, run on copies."""
    state = {name: copy_of(x, dtype, device) for name, x in network.state.items()}
    inputs = [copy_of(x, dtype, device) for x in inputs]
    outputs = function(inputs, state)
    if any(x.requires_grad for x in outputs):
        loss(outputs).backward()
    named = state | {f"input {index}": x for index, x in enumerate(inputs)}
    results = {f"output {index}": x for index, x in enumerate(outputs)}
    results |= {f"gradient of {name}": x.grad for name, x in named.items()}
    return results | {name: x for name, x in state.items() if "running" in name or "batches" in name}


def assert_matches(actual, expected, tolerance=1e-4):
    """BatchNorm cancels some gradients but for rounding, so none is judged by under 1% of the largest."""
    assert {name for name, x in actual.items() if x is None} == {
        name for name, x in expected.items() if x is None
    }
    exact = {name: x.detach().double() for name, x in expected.items() if x is not None}
    floor = 0.01 * max((x.norm() for name, x in exact.items() if "gradient" in str(name)), default=0)
    for name, x in exact.items():
        assert actual[name].shape == x.shape, name
        error, scale = (
            (actual[name].detach().cpu() - x).norm(),
            max(x.norm(), floor * ("gradient" in str(name))),
        )
        assert error <= tolerance * scale, f"{name} is off by {error / scale:.2e}"


def c3(net, x, channels, depth=1, shortcut=True, **options):
    y = net.conv(x, channels // 2, **options)
    for _ in range(depth):
        z = net.conv(net.conv(y, y.channels, **options), y.channels, 3, **options)
        y = net.add(y, z) if shortcut else z
    return net.conv(net.cat(y, net.conv(x, channels // 2, **options)), channels, **options)


def c2f(net, x, channels, **options):
    whole, half = net.conv(x, channels, **options), channels // 2
    first, second = net.slice(whole, 0, half), net.slice(whole, half, channels)
    third = net.add(second, net.conv(net.conv(second, half, 3, **options), half, 3, **options))
    return net.conv(net.cat(first, second, third), channels, **options)


def pyramid(**options):
    """A small YOLO with a step of every kind."""
    net = Network()
    first = c3(net, net.conv(net.input(3), 8, 6, 2, **options), 16, **options)
    top = net.conv(net.pool(net.conv(first, 8, 3, 2, **options)), 8, **options)
    fine = c2f(net, net.cat(net.upsample(top), first), 16, **options)
    coarse = net.cat(net.conv(fine, 16, 3, 2, groups=16, **options), top)
    coarse = net.normalize(coarse, options.get("norm", "train"))
    return net.finish(fine, net.conv(coarse, 6, norm=None, act="none", bias=True))


def random_network(seed, norms=("train", "train", "eval", None), size=12):
    """Any wiring: tensors that are sliced, read twice, joined to themselves, returned twice or never read."""
    pick, net = random.Random(seed), Network()
    nodes = [net.input(pick.choice([3, 8]), stride) for stride in (1, 2)[: pick.choice([1, 2])]]

    def options():
        return {"norm": pick.choice(norms), "act": pick.choice([*ACTIVATIONS, "none", "none"])}

    def conv(x, channels=None, **settings):
        settings = {"size": pick.choice([1, 1, 3]), "bias": pick.random() < 0.4} | options() | settings
        return net.conv(x, channels or pick.choice([8, 16, 24]), **settings)

    def part(x, width):
        start = pick.randrange(x.channels - width + 1)
        return net.slice(x, start, start + width)

    def add(x, y):
        width = min(x.channels, y.channels)
        return net.add(part(x, width), part(y, width))

    moves = [
        lambda x, _: conv(x),
        lambda x, _: conv(x),
        lambda x, _: net.add(x, conv(x, x.channels)),
        lambda x, _: conv(x, size=3, stride=2) if x.stride == 1 else net.upsample(x),
        lambda x, _: conv(x, x.channels, groups=x.channels, size=pick.choice([3, 5])),
        lambda x, _: conv(x, 16, groups=2 - x.channels % 2, dilation=pick.choice([1, 1, 2])),
        lambda x, _: net.normalize(x, **options()),
        lambda x, _: part(x, pick.randint(1, x.channels)),
        lambda x, _: net.pool(part(x, min(x.channels, 8)), (3, 5), pick.random() < 0.5),
        lambda x, y: net.cat(x, y),
        add,
    ]
    nodes.append(conv(nodes[0]))
    while len(nodes) < size:
        x = pick.choice([nodes[-1], nodes[-1], pick.choice(nodes)])
        nodes.append(pick.choice(moves)(x, pick.choice([y for y in nodes if y.stride == x.stride])))
    if seed % 3 == 1:
        for tensor in net.state.values():
            tensor.requires_grad_(tensor.requires_grad and pick.random() < 0.4)
    return net.finish(nodes[-1], *pick.choices(nodes, k=pick.randrange(4)))
