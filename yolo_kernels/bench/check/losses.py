"""The losses that `check` may train a model on, from the most realistic to the most general."""

import functools
import importlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import ComputeLoss
from ...families.ultralytics.recognition import is_model as is_ultralytics_model
from ...models.hyperparameters import DEFAULT_HYPERPARAMETERS
from ..case import Setup
from ..workload import random_targets

Forward = Callable[[tuple[Any, ...]], tuple[Tensor, Any]]
"""From a model's inputs to the loss and the outputs."""


class Loss(NamedTuple):
    name: str
    bind: Callable[[Any], Forward]
    """Takes a copy of the model, which it may complete with the settings that the loss reads."""


def named_tensors(value: Any, name: str = "output") -> dict[str, Tensor]:
    """The tensors in what a model returns, under names such as `output[1]['scores']`."""
    if isinstance(value, Tensor):
        return {name: value}
    value = vars(value) if is_dataclass(value) else value
    parts = dict(enumerate(value)) if isinstance(value, (list, tuple)) else value
    if not isinstance(parts, Mapping):
        return {}
    return {k: x for key, part in parts.items() for k, x in named_tensors(part, f"{name}[{key!r}]").items()}


def _of_outputs(loss: Callable[[Any], Tensor], model: nn.Module) -> Forward:
    def forward(inputs: tuple[Any, ...]) -> tuple[Tensor, Any]:
        outputs = model(*inputs)
        return loss(outputs), outputs

    return forward


def _anchor_based(targets: Tensor, model: Any) -> Forward:
    holder = next((module for module in model.modules() if hasattr(module, "hyp")), model)
    holder.hyp = {**DEFAULT_HYPERPARAMETERS, **getattr(holder, "hyp", {})}
    criterion = ComputeLoss(model)
    return _of_outputs(lambda outputs: criterion(outputs, targets)[0], model)


def _ultralytics(targets: Tensor, model: Any) -> Forward:
    """`model(batch)`, as the package's trainer calls it. Until then, `args` is a dictionary or is missing."""
    if isinstance(settings := getattr(model, "args", {}), dict):
        model.args, model.criterion = importlib.import_module("ultralytics.cfg").get_cfg(), None
        vars(model.args).update(settings)
    labels = {"batch_idx": targets[:, 0], "cls": targets[:, 1:2], "bboxes": targets[:, 2:]}
    return lambda inputs: (model(labels | {"img": inputs[0]})[0], None)


def _squared_error(values_like: Callable[..., Tensor], outputs: Any) -> Tensor:
    learned = [x for x in named_tensors(outputs).values() if x.requires_grad and x.numel()]
    if not learned:
        raise ValueError("none of the model's outputs needs a gradient")
    return torch.stack([F.mse_loss(x.float(), values_like(x.shape, x.device)) for x in learned]).sum()


def _made_up_values(shape: torch.Size, device: torch.device) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(device)


def candidates(model: Any, inputs: tuple[Any, ...], given: Callable[[Any], Tensor] | None) -> Iterator[Loss]:
    if given is not None:
        yield Loss("your loss", functools.partial(_of_outputs, given))
        return
    heads = [module for module in model.modules() if hasattr(module, "nc") and hasattr(module, "nl")]
    if len(heads) == 1 and len(inputs) == 1 and isinstance(images := inputs[0], Tensor):
        targets = random_targets(Setup(images.device, batch=len(images)), heads[0].nc)
        if is_ultralytics_model(model):
            yield Loss("its own loss", functools.partial(_ultralytics, targets))
        else:
            yield Loss("YOLOv5's loss", functools.partial(_anchor_based, targets))
    loss = functools.partial(_squared_error, functools.cache(_made_up_values))
    yield Loss("a squared error", functools.partial(_of_outputs, loss))
