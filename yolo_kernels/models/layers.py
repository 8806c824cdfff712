"""Turns the `[from, number, module, args]` rows of a configuration into layers."""

import contextlib
import difflib
import math
import reprlib
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from . import blocks, variants
from .activations import parse_activation
from .config import Config
from .head import Detect
from .limits import (
    MAX_ANCHORS,
    MAX_BLOCKS,
    MAX_CHANNELS,
    MAX_LIST,
    MAX_PARAMETERS,
    check_total,
    is_finite_number,
    whole_number,
)

# These take (input width, output width, repeats, ...), and do their own repeating.
_STAGES = (blocks.C3, variants.BottleneckCSP, variants.C3x, variants.C3Ghost, variants.C3TR)
# These take (input width, output width, ...).
_RESIZING = (
    *_STAGES,
    blocks.Conv,
    blocks.Bottleneck,
    blocks.SPP,
    blocks.SPPF,
    variants.Focus,
    variants.DWConv,
    variants.DWConvTranspose2d,
    variants.CrossConv,
    variants.MixConv2d,
    variants.GhostConv,
    variants.GhostBottleneck,
    variants.C3SPP,
    nn.ConvTranspose2d,
)
# These read a list of layers.
_JOINING = (blocks.Concat, Detect)

MODULES: dict[str, type[nn.Module]] = {
    ("nn." if kind.__module__.startswith("torch.") else "") + kind.__name__: kind
    for kind in (*_RESIZING, *_JOINING, nn.Upsample, nn.MaxPool2d, nn.ZeroPad2d, nn.BatchNorm2d, nn.Identity)
}

PROBE_SIDE = 256


@dataclass
class _Row:
    """A checked row, with its repeats scaled to the model's depth."""

    index: int
    source: int | list[int]
    repeats: int
    kind: type[nn.Module]
    arguments: list[Any]


def select(source: int | list[int], outputs: Sequence[Any]) -> Any:
    """What a row's `from` picks out of the outputs of the rows before it."""
    return outputs[source] if isinstance(source, int) else [outputs[index] for index in source]


def build_layers(config: Config) -> tuple[nn.Sequential, list[int]]:
    """Return the layers of a clean configuration, and the indices of those whose outputs must be kept."""
    *body, last = rows = _read_rows(config)
    with _naming(last.index, config):
        anchors = _read_anchors(last, config)
    head_width = len(anchors[0]) // 2 * (5 + config["nc"])

    # A rehearsal without storage refuses an oversized model before any of it is allocated.
    with torch.device("meta"):
        parameters = sum(weight.numel() for weight in _build_body(body, head_width, config).parameters())
    check_total(parameters, "parameters", MAX_PARAMETERS)
    layers = _build_body(body, head_width, config)

    features = select(last.source, _probe(layers, body, config))
    widths = [level.shape[1] for level in features]
    strides = [PROBE_SIDE / level.shape[2] for level in features]
    check_total(parameters + sum(widths) * head_width, "parameters", MAX_PARAMETERS)
    anchors = _in_order_of(strides, anchors)
    layers.append(Detect(config["nc"], anchors, widths, strides, config.get("classic", False)))

    return layers, connect(layers, [row.source for row in rows])


def connect(layers: nn.Sequential, sources: Sequence[Any]) -> list[int]:
    """Give each layer its index and its sources, and return the indices of the outputs that must be kept."""
    kept = set()
    for index, (layer, source) in enumerate(zip(layers, sources, strict=True)):
        source = _checked_source(source, index)
        vars(layer).update(i=index, f=source)
        kept |= {item % index for item in _listed(source) if item != -1}
    return sorted(kept)


def _checked_source(source: Any, index: int) -> int | list[int]:
    items = [whole_number(item, "from", -max(index, 1), index - 1) for item in _listed(source)]
    return items if isinstance(source, list) else items[0]


@contextlib.contextmanager
def _naming(index: int, config: Config) -> Iterator[None]:
    """Report a failure, whether ours or PyTorch's, as a ValueError that names the row."""
    try:
        yield
    except (ArithmeticError, AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
        row = (config["backbone"] + config["head"])[index]
        raise ValueError(f"row {index}, {reprlib.repr(row)}: {error}") from None


def _listed(source: Any) -> list[Any]:
    return source if isinstance(source, list) else [source]


def _read_rows(config: Config) -> list[_Row]:
    entries = config["backbone"] + config["head"]
    if len(entries) < 2:
        raise ValueError("a model needs at least one layer and a Detect")
    rows, total = [], 0
    for index, entry in enumerate(entries):
        with _naming(index, config):
            row = _read_row(index, entry, config["depth_multiple"])
            if (row.kind is Detect) != (index == len(entries) - 1):
                raise ValueError("the last row, and no other, must be a Detect")
            total += row.repeats
            check_total(total, "blocks", MAX_BLOCKS)
        rows.append(row)
    return rows


def _read_row(index: int, entry: Any, depth_multiple: float) -> _Row:
    if not (isinstance(entry, list) and len(entry) == 4 and isinstance(entry[3], list)):
        raise ValueError("a row must be [from, number, module, [args]]")
    source, number, name, arguments = entry

    kind = MODULES.get(str(name).removeprefix("torch."))
    if kind is None:
        choices = difflib.get_close_matches(str(name), MODULES)
        hint = f"the closest are {', '.join(choices)}" if choices else f"use one of {', '.join(MODULES)}"
        raise ValueError(f"unknown module {name!r}; {hint}")

    if not _listed(source) or isinstance(source, list) != (kind in _JOINING):
        raise ValueError(f"{name} reads from {'a list of layers' if kind in _JOINING else 'one layer'}")

    repeats = whole_number(number, "number", 1, MAX_BLOCKS)
    if repeats > 1:
        repeats = max(round(repeats * depth_multiple), 1)
    return _Row(index, _checked_source(source, index), repeats, kind, arguments)


def _read_anchors(row: _Row, config: Config) -> list[list[float]]:
    levels = len(_listed(row.source))
    if len(row.arguments) != 2 or row.arguments[0] not in ("nc", config["nc"]):
        raise ValueError("the arguments of Detect must be [nc, anchors]")
    anchors = config["anchors"] if row.arguments[1] == "anchors" else row.arguments[1]
    if not isinstance(anchors, list):
        # A bare count asks for placeholders, for AutoAnchor or a checkpoint to replace.
        return [list(range(2 * whole_number(anchors, "anchors", 1, MAX_ANCHORS)))] * levels
    if len(anchors) != levels:
        raise ValueError(f"Detect reads {levels} levels, but there are anchors for {len(anchors)}")
    for sides in anchors:
        if not (isinstance(sides, list) and all(is_finite_number(side) and side > 0 for side in sides)):
            raise ValueError(f"the anchors of a level must be a list of positive numbers, not {sides!r}")
        if len(sides) != len(anchors[0]):
            raise ValueError("every level must have the same number of anchors")
    whole_number(len(anchors[0]) / 2, "the number of (width, height) anchors on a level", 1, MAX_ANCHORS)
    return anchors


def _in_order_of(strides: list[float], anchors: list[list[float]]) -> list[list[float]]:
    """Reverse the levels of `anchors` if they shrink as the strides grow."""

    def area(sides: list[float]) -> float:
        return sum(width * height for width, height in zip(sides[::2], sides[1::2], strict=True))

    growth = area(anchors[-1]) - area(anchors[0])
    return anchors[::-1] if growth * (strides[-1] - strides[0]) < 0 else anchors


def _build_body(rows: list[_Row], head_width: int, config: Config) -> nn.Sequential:
    layers = nn.Sequential()
    widths: list[int] = []
    for row in rows:
        with _naming(row.index, config):
            in_channels = sum(_listed(select(row.source, widths or [config["ch"]])))
            out_channels = _scaled_width(row, head_width, config) if row.kind in _RESIZING else in_channels
            layers.append(_build_layer(row, in_channels, out_channels, config.get("activation")))
        widths.append(out_channels)
    return layers


def _scaled_width(row: _Row, head_width: int, config: Config) -> int:
    width = whole_number(next(iter(row.arguments), None), "the width", 1, MAX_CHANNELS)
    if width == head_width:  # The format takes such a layer for a predictor, and leaves it unscaled.
        return width
    step = config.get("channel_multiple") or 8
    scaled = math.ceil(width * config["width_multiple"] / step) * step
    return whole_number(scaled, "the scaled width", 1, MAX_CHANNELS)


def _build_layer(row: _Row, in_channels: int, out_channels: int, activation: str | None) -> nn.Module:
    arguments = row.arguments
    if row.kind is not nn.Upsample:  # Its mode is the one argument that is a word.
        arguments = [_resolved(argument) for argument in arguments]

    layer: nn.Module
    if row.kind in _STAGES:
        layer = row.kind(in_channels, out_channels, row.repeats, *arguments[1:])
    else:
        if row.kind in _RESIZING:
            arguments = [in_channels, out_channels, *arguments[1:]]
        copies = [
            blocks.batch_norm(in_channels) if row.kind is nn.BatchNorm2d else row.kind(*arguments)
            for _ in range(row.repeats)
        ]
        layer = nn.Sequential(*copies) if row.repeats > 1 else copies[0]

    if activation is not None:
        for block in list(layer.modules()):
            if (
                isinstance(block, blocks.Conv)
                and isinstance(block.act, nn.SiLU)
                and block.act not in arguments
            ):
                block.act = parse_activation(activation)
    return layer


def _resolved(argument: Any) -> Any:
    if isinstance(argument, str):
        if not argument.endswith(")"):
            raise ValueError(f"the argument {argument!r} is not a number, a list, True, False or None")
        return parse_activation(argument)
    if isinstance(argument, Sized):
        check_total(len(argument), "items in an argument", MAX_LIST)
    return tuple(argument) if isinstance(argument, list) else argument


@torch.no_grad()
def _probe(layers: nn.Sequential, rows: list[_Row], config: Config) -> list[Tensor]:
    """Return each layer's output for a batch of no images, which checks every shape and computes nothing."""
    # On the meta device an image costs nothing, and upsampling rejects an empty batch.
    batch = 1 if torch.empty(0).is_meta else 0
    images = torch.empty(batch, config["ch"], PROBE_SIDE, PROBE_SIDE)
    outputs: list[Tensor] = []
    layers.eval()
    for row, layer in zip(rows, layers, strict=True):
        with _naming(row.index, config):
            output = layer(select(row.source, outputs or [images]))
            if not isinstance(output, Tensor) or 0 in output.shape[1:]:
                raise ValueError("the layer does not produce a feature map")
        outputs.append(output)
    layers.train()
    return outputs
