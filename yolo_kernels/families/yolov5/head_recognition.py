"""Tells whether a head's `forward` is Detect's, however it is spelled and whatever its class is called.

It is if it names nothing else, which rules out hidden state and other helpers; if it has no unusual constant
and no comparison but that of its cached grid's size, which rules out special cases; and if it gives Detect's
results, in float64, on stand-ins of several sizes and settings.
"""

import functools
import itertools
from typing import Any

import torch
from torch import nn

from ...models.head import decode
from ...patching.layout import HEAD_NAMES
from ...patching.recognition import HARMLESS_NAMES, Function, is_plain, names_in
from ...runtime.dispatch import sample_values

_GRID_NAMES = HARMLESS_NAMES | set("anchors stride na device dtype arange meshgrid stack expand view".split())
_NUMBERS = frozenset({-1, 0, 0.5, 1, 2, 3, 4, 5})
_CPU = torch.device("cpu")


def reads_classic(forward: Any) -> bool:
    return "classic" in names_in(forward.__code__)


def _agrees(kind: type[nn.Module], levels: int, per_cell: int, classes: int, **flags: bool) -> bool:
    head: Any = object.__new__(kind)
    nn.Module.__init__(head)
    vars(head).update(
        flags,
        nl=levels,
        na=per_cell,
        nc=classes,
        no=5 + classes,
        m=[functools.partial(torch.mul, other=level + 2) for level in range(levels)],
        anchors=1 + sample_values(_CPU, levels, per_cell, 2).double(),
        stride=3 + 9 * sample_values(_CPU, levels).double(),
        grid=[torch.empty(0, device=_CPU)] * levels,
        anchor_grid=[torch.empty(0, device=_CPU)] * levels,
    )
    classic = flags["classic"] and reads_classic(kind.forward)
    for batch, height, width in ((1, 2, 2), (2, 2, 3), (2, 3, 2)):
        shapes = [(batch, per_cell, head.no, height + level, width + level) for level in range(levels)]
        maps = [6 * sample_values(_CPU, *shape).double() - 3 for shape in shapes]
        logits = [conv(x).permute(0, 1, 3, 4, 2) for conv, x in zip(head.m, maps, strict=True)]
        expected = decode(logits, head.anchors, head.stride, classic), logits
        result = head.forward([x.flatten(1, 2) for x in maps])
        if not _is_same(
            result, logits if flags["training"] else expected[:1] if flags["export"] else expected
        ):
            return False
    return True


def _is_same(result: Any, expected: Any) -> bool:
    if type(result) is not type(expected):
        return False
    if isinstance(expected, list | tuple):
        return len(result) == len(expected) and all(map(_is_same, result, expected))
    return result.shape == expected.shape and torch.allclose(result, expected, rtol=1e-12, atol=1e-12)


@functools.lru_cache(256)
def _is_detect(kind: type[nn.Module], forward: Function, make_grid: Function | None, helper: Any) -> bool:
    if not is_plain(forward, HEAD_NAMES, _NUMBERS, comparisons=1):
        return False
    names = names_in(forward.__code__)
    if "decode" in names and helper is not decode:
        return False
    if "_make_grid" in names and not is_plain(make_grid, _GRID_NAMES, _NUMBERS, comparisons=0):
        return False
    try:
        return all(
            _agrees(kind, *sizes, training=training, export=export, dynamic=other, classic=other)
            for sizes in ((1, 1, 1), (4, 3, 2))
            for training, export, other in itertools.product((False, True), repeat=3)
        )
    except (TypeError, AttributeError, ValueError, LookupError, RuntimeError):
        return False


def is_detect(module: nn.Module) -> bool:
    if "anchors" not in module._buffers or not {"forward", "_make_grid"}.isdisjoint(vars(module)):
        return False
    kind: Any = type(module)
    helper = getattr(kind.forward, "__globals__", {}).get("decode")
    return _is_detect(kind, kind.forward, getattr(kind, "_make_grid", None), helper)
