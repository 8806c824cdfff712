"""Runs upstream's `ModelEMA.update` as one multi-tensor operator, in place of three per tensor."""

import inspect
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ....runtime.dispatch import is_traced
from ....runtime.torch_compat import foreach_lerp_
from ...swapping import require, swap
from ...verdicts import telling
from .. import versions


def update(traits: versions.EmaTraits, stock: Any, average: Any, model: Any) -> None:
    """Tensors are looked up on every call, since validation's `.half().float()` replaces them."""
    scope = inspect.unwrap(stock).__globals__
    if traits.has_de_parallel:
        model = scope["de_parallel"](model)
    elif scope["is_parallel"](model):
        model = model.module
    current, averaged = model.state_dict(keep_vars=True), average.ema.state_dict(keep_vars=True)
    names = [name for name, mean in averaged.items() if mean.dtype.is_floating_point]
    means, values = [averaged[name] for name in names], [current[name] for name in names]
    tensors = means + values
    require(
        means and set(map(type, tensors)) <= {Tensor, nn.Parameter} and not is_traced(means[0]),
        "its weights are not plain tensors, or its operators are being traced",
    )
    require(
        all(tensor.dtype == torch.float32 and tensor.layout == torch.strided for tensor in tensors),
        "its weights are not all dense float32",
    )
    # Upstream updates a tensor once for each name that it has.
    require(len(set(map(Tensor.data_ptr, tensors))) == len(tensors), "some of its weights are tied")
    average.updates += 1
    with torch.inference_mode():  # validation leaves inference tensors, which only this mode may change
        foreach_lerp_(means, values, 1 - float(average.decay(average.updates)))


def install(module: ModuleType) -> None:
    kind = module.ModelEMA
    if getattr(kind, "__module__", "").startswith("ultralytics."):  # YOLOv3 imports it from there
        kind.update = telling(kind.update, "EMA", "left as written, since it is the ultralytics package's")
    else:
        swap(kind, "update", "EMA", versions.EMA, update)
