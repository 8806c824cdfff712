"""Runs upstream's ModelEMA.update as one multi-tensor operator, in place of three per tensor."""

import copy
import functools
import types
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from ....capture.wrapping import Function
from ....patching.recognition import is_plain
from ....runtime.dispatch import sample_values
from .verdicts import is_swapped

_NAMES = frozenset("updates decay de_parallel state_dict ema items dtype is_floating_point detach".split())


def _update(average: Any, model: Any) -> bool:
    """Whether it applied. Tensors are looked up afresh: validation's `.half().float()` replaces them."""
    source = model.module if type(model) in (DataParallel, DistributedDataParallel) else model
    values = source.state_dict(keep_vars=True)
    pairs = [
        (mean, values[name])
        for name, mean in average.ema.state_dict(keep_vars=True).items()
        if mean.is_floating_point()
    ]
    is_tied = len({id(mean) for mean, _ in pairs}) < len(pairs)
    if not pairs or is_tied or any(mean.dtype != value.dtype for mean, value in pairs):
        return False
    average.updates += 1
    means, targets = zip(*pairs, strict=True)
    with (
        torch.inference_mode()
    ):  # validation leaves inference tensors behind, which only this mode may change
        torch._foreach_lerp_(means, targets, 1 - average.decay(average.updates))
    return True


def _trial(stock: Function) -> tuple[Any, ...]:
    model: Any = nn.BatchNorm1d(3, device="cpu")
    averages = [
        types.SimpleNamespace(ema=copy.deepcopy(model), updates=2, decay=lambda n: 1 - 1 / n)
        for _ in range(2)
    ]
    for tensor, row in zip(
        model.state_dict().values(), sample_values(torch.device("cpu"), 5, 3), strict=True
    ):
        tensor.copy_(row if tensor.dim() else torch.tensor(7))
    for update, average in zip((_update, stock), averages, strict=True):
        update(average, model)
    return tuple((average.updates, average.ema.state_dict()) for average in averages)


def install(module: ModuleType) -> None:
    kind = module.ModelEMA
    stock = kind.update

    @functools.cache
    def is_upstreams() -> bool:
        return is_swapped(
            "EMA", is_plain(stock, _NAMES, frozenset({1}), comparisons=0), lambda: _trial(stock)
        )

    @functools.wraps(stock)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and is_upstreams() and _update(self, *args):
            return None
        return stock(self, *args, **kwargs)

    kind.update = wrapper
