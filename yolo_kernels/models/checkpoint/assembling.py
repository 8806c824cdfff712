"""Makes a model from the plain data that describes it, and checks that its layers fit together."""

import contextlib
import itertools
import reprlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..config import Config, clean
from ..head import Detect
from ..layers import PROBE_SIDE, select
from ..limits import (
    MAX_ANCHORS,
    MAX_CHANNELS,
    MAX_CLASSES,
    MAX_LIST,
    MAX_NESTING,
    MAX_PARAMETERS,
    check_total,
    is_finite_number,
    whole_number,
)
from ..model import DetectionModel
from ..variants import Focus
from .describing import CustomCodeError
from .schema import MAX_MODULES, SCHEMAS, Node


def assemble(config: Config, root: Node, sources: list[Any], weights: dict[str, Tensor]) -> DetectionModel:
    """An fp32 model on the CPU, in evaluation mode, which shares no memory with `weights`."""
    config = clean(config)
    with torch.device("meta"):  # nothing is allocated, and no random number is drawn
        layers = _module(root, "model", weights, itertools.count(1), 0)
    if not isinstance(layers, nn.Sequential) or not isinstance(head := layers[-1], Detect):
        raise CustomCodeError("the model's last layer is not a Detect")
    _load_weights(layers, weights)
    config |= {"nc": head.nc, "ch": _image_channels(layers)}
    if head.classic != config.get("classic", False):
        config["classic"] = head.classic
    model = DetectionModel.from_layers(config, layers, sources).eval()
    _probe(model)
    return model


def _module(node: Node, path: str, weights: dict[str, Tensor], count: Iterator[int], depth: int) -> nn.Module:
    check_total(next(count), "modules", MAX_MODULES)
    check_total(depth, "levels of nesting", MAX_NESTING)
    kind, schema = node["kind"], SCHEMAS[node["kind"]]
    settings = {key: _setting(value, f"{path}.{key}") for key, value in node["settings"].items()}
    if not settings.keys() <= set(schema.settings):
        raise ValueError(f"{path} has the settings {reprlib.repr(list(settings))}, which no {kind} has")
    is_folded = settings.pop("folded", False)
    expected = [name for name in schema.children or () if not (is_folded and name == "bn")]
    if schema.children is not None and set(node["children"]) != set(expected):
        found = list(node["children"])[:MAX_LIST]
        raise CustomCodeError(f"{path} has the modules {found}, but a standard {kind} has {expected}")

    module: Any
    if schema.cls is nn.BatchNorm2d:
        module = _batch_norm(settings, path, has_statistics=f"{path}.running_mean" in weights)
    elif kind.startswith("nn."):
        module = schema.cls(**settings)
    else:  # a block's constructor would make children of its own
        module = schema.cls.__new__(schema.cls)
        nn.Module.__init__(module)
        vars(module).update({name: settings[name] for name in schema.settings if name != "folded"})
    for name, child in node["children"].items():
        module.add_module(name, _module(child, f"{path}.{name}", weights, count, depth + 1))
    if is_folded:
        module.forward = module.forward_fuse
        module.conv.requires_grad_(False)
    if isinstance(module, Detect):
        _finish_head(module)
    return module


def _setting(value: Any, name: str) -> Any:
    items = value if isinstance(value, list | tuple) else [value]
    if len(items) > MAX_LIST or not all(isinstance(item, int | float | str | None) for item in items):
        raise ValueError(f"{name} is {reprlib.repr(value)}, not a number, a word or a short list of those")
    return tuple(value) if items is value else value


def _batch_norm(settings: dict[str, Any], path: str, has_statistics: bool) -> nn.BatchNorm2d:
    """People freeze a layer's statistics by clearing `track_running_stats`, which leaves its buffers."""
    norm = nn.BatchNorm2d(**settings | {"track_running_stats": has_statistics})
    norm.track_running_stats = has_statistics and bool(settings.get("track_running_stats", True))
    numbers = norm.eps, 0 if norm.momentum is None else norm.momentum
    if not all(is_finite_number(value) and 0 <= value < 2**31 for value in numbers):
        raise ValueError(f"{path} has an eps and a momentum of {reprlib.repr(numbers)}")
    return norm


def _finish_head(head: Detect) -> None:
    """Checks the head's settings, and gives it its buffers."""
    strides = vars(head).pop("stride")
    if not all(is_finite_number(stride) and 1e-9 < stride < 1e9 for stride in strides):
        raise ValueError(f"the strides must be positive, not {list(strides)}")
    head.nc = whole_number(head.nc, "the number of classes", 1, MAX_CLASSES)
    head.na = whole_number(head.na, "the number of anchors on a level", 1, MAX_ANCHORS)
    if (head.no, head.nl, head.nl) != (5 + head.nc, len(head.m), len(strides)):
        raise CustomCodeError("the head's `no`, `nl` and `stride` do not suit its classes and convolutions")
    head.no, head.nl, head.classic = 5 + head.nc, len(strides), bool(head.classic)
    head.register_buffer("stride", torch.tensor(strides, dtype=torch.float32, device="cpu"), persistent=False)
    head.register_buffer("anchors", torch.empty(head.nl, head.na, 2))


def _load_weights(layers: nn.Module, weights: dict[str, Tensor]) -> None:
    wanted = layers.state_dict(prefix="model.")
    check_total(sum(tensor.numel() for tensor in wanted.values()), "parameters", MAX_PARAMETERS)
    if unknown := [key for key in weights if key not in wanted and not key.endswith("num_batches_tracked")]:
        raise CustomCodeError(f"the model has tensors that standard blocks lack: {reprlib.repr(unknown)}")
    copies = {}
    for key, empty in wanted.items():
        if key not in weights:
            raise ValueError(f"the model lacks the tensor {key}")
        if weights[key].shape != empty.shape:
            raise ValueError(f"the shape of {key} is {list(weights[key].shape)}, not {list(empty.shape)}")
        dtype = torch.float32 if empty.is_floating_point() else empty.dtype
        copy = torch.empty(empty.shape, dtype=dtype, device="cpu").copy_(weights[key].detach())
        copies[key.removeprefix("model.")] = copy
    layers.load_state_dict(copies, assign=True)


def _image_channels(layers: nn.Module) -> int:
    """Read from the first convolution, since a YAML had no `ch` until release 4.0."""
    factor = 1
    for module in layers.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            return whole_number(module.in_channels // factor, "an image's channels", 1, MAX_CHANNELS)
        factor *= 4 if isinstance(module, Focus) else 1
    raise ValueError("the model has no convolution")


@torch.no_grad()
def _probe(model: DetectionModel) -> None:
    """Runs the layers on a batch of no images, which checks every shape and computes nothing."""

    def check_width(norm: Any, inputs: tuple[Tensor, ...]) -> None:  # torch skips this for an empty batch
        if inputs[0].shape[1] != norm.num_features:
            raise ValueError(f"a BatchNorm2d of {norm.num_features} channels is given {inputs[0].shape[1]}")

    images = torch.empty(0, model.yaml["ch"], PROBE_SIDE, PROBE_SIDE, dtype=torch.float32, device="cpu")
    head, width, outputs = model.head, model.head.na * model.head.no, list[Any]()
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                hooks.enter_context(module.register_forward_pre_hook(check_width))
        layer: Any
        for layer in model.model:
            inputs = select(layer.f, outputs or [images])
            try:
                if layer is not head:
                    outputs.append(layer(inputs))
                elif any(conv(x).shape[1] != width for conv, x in zip(head.m, inputs, strict=True)):
                    raise ValueError(f"its convolutions must give {width} channels")
            except (AssertionError, RuntimeError, ValueError) as error:
                raise ValueError(f"model.{layer.i} does not fit the layers before it: {error}") from None
