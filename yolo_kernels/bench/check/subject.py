"""The copy of the user's model that `check` works on, and its made-up inputs."""

import contextlib
import math
import random
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from ... import unpatch
from ...capture.copying import copy_of, without_wrappers
from ...capture.wrapping import modules_of
from ...families.registry import network_in
from ...ops import reference_only
from ...patching.explanation import made_up_input, stop_synchronizing
from ...runtime.torch_compat import BatchNorm, tree_leaves, tree_map_only
from ..timing import seconds_per_call

# Batch sizes and sides, each about twice the work of the one before. The sides suit any stride up to 64.
_WORKLOADS = (2, 128), (2, 192), (2, 256), (2, 320), (2, 448), (2, 640), (4, 640)
_GPU_WORKLOADS = *_WORKLOADS, (16, 640)


def placement(model: nn.Module, inputs: tuple[Any, ...]) -> tuple[torch.device, torch.dtype]:
    """Those of the model's first convolution, or failing that of its first parameter or input."""
    convolutions = [module for _, module in modules_of(model) if isinstance(module, nn.Conv2d)]
    candidates = [*(own for module in convolutions[:1] for own in module.parameters()), *model.parameters()]
    tensors = (x for x in (*candidates, *tree_leaves(inputs)) if isinstance(x, Tensor))
    first = next((x for x in tensors if x.is_floating_point()), torch.empty(0))
    return first.device, first.dtype


def seed(value: int, device: torch.device) -> None:
    """Seeds what dropout and its like draw from. `torch.manual_seed` would reach every other GPU too."""
    random.seed(value)
    numpy.random.seed(value)
    torch.default_generator.manual_seed(value)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(value)


@contextlib.contextmanager
def keeping_generators(device: torch.device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng([device] * (device.type == "cuda")):
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)


@contextlib.contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """A context without the caller's autocast and grad mode, which leaves the generators as it found them."""
    with (
        keeping_generators(device),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        seed(0, device)
        yield


def in_layout(model: nn.Module, layout: torch.memory_format) -> nn.Module:
    """Converts the weights in place. `model.to(memory_format=...)` would fail on upstream's 5-D grids."""
    for parameter in model.parameters():
        if parameter.dim() == 4:
            parameter.data = parameter.data.contiguous(memory_format=layout)
    return model


def cast(inputs: tuple[Any, ...], dtype: torch.dtype) -> tuple[Any, ...]:
    """Copies, since a model may write to its inputs."""
    return tree_map_only(
        Tensor, lambda x: x.detach().to(dtype if x.is_floating_point() else x.dtype, copy=True), inputs
    )


def stock_copy(model: nn.Module) -> nn.Module:
    """Unpatched, in float32, and planar, since PyTorch's channels-last BatchNorm drifts on large maps."""
    twin = unpatch(copy_of(without_wrappers(network_in(model))))
    stop_synchronizing(twin)
    twin.float()
    if not any(parameter.requires_grad for parameter in twin.parameters()):  # as in a released checkpoint
        for parameter in twin.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
    return in_layout(twin, torch.contiguous_format)


def evaluating(model: nn.Module) -> nn.Module:
    twin = copy_of(model)
    twin.eval()  # an overridden `train` often returns nothing
    return twin


@torch.no_grad()
@reference_only()
def largest_batch(
    model: nn.Module, batch: int | None, size: int | None, dtype: torch.dtype, limit: float
) -> tuple[Tensor]:
    """The largest of the usual batches whose forward pass in stock PyTorch takes at most `limit` seconds."""
    if not any(isinstance(module, nn.Conv2d) for module in model.modules()):
        raise ValueError("the model has no convolution to tell its input by. Pass one: check(model, images)")
    example, network = made_up_input(model), evaluating(model)
    device, chosen, failure, seconds_per_value = example.device, None, None, 0.0
    workloads = _GPU_WORKLOADS if device.type == "cuda" else _WORKLOADS
    for images, side in dict.fromkeys((batch or images, size or side) for images, side in workloads):
        shape = images, example.shape[1], side, side
        if seconds_per_value * math.prod(shape) > limit:
            break
        x = torch.rand(shape, device=device)
        try:
            with torch.autocast(device.type, dtype, dtype != torch.float32):
                calls = 2 if chosen is None or device.type == "cuda" else 1  # the first one sets things up
                seconds = min(seconds_per_call(partial(network, x), device) for _ in range(calls))
        except Exception as error:  # it may take only some sizes
            failure = error
            continue
        chosen, seconds_per_value = x, seconds / x.numel()
    if chosen is None:
        advice = "Give another size, or pass its inputs: check(model, images)"
        raise ValueError(f"the model failed on made-up pictures ({failure}). {advice}") from failure
    return (chosen,)


def _is_untrained(norm: Any) -> bool:
    """Its channels have one variance. That need not be 1: upstream's constructor runs a batch of zeros."""
    variance = norm.running_var
    return variance is not None and bool(variance.max() < 1.01 * variance.min())


@torch.no_grad()
@reference_only()
def enliven(model: nn.Module, inputs: tuple[Any, ...]) -> None:
    """Gives each BatchNorm that has never been trained the statistics of `inputs`, and a scale near a half.

    As built, a model's maps fade to zero in evaluation, so any kernel would give the right outputs. And at a
    scale of 1, a random network magnifies each rounding error until it would hide a fault.
    """
    norms: list[Any] = [own for own in model.modules() if isinstance(own, BatchNorm) and _is_untrained(own)]
    if not norms:
        return
    modes, momenta = {module: module.training for module in model.modules()}, [own.momentum for own in norms]
    model.eval()
    for norm in norms:
        norm.training, norm.momentum = True, 1.0
        if norm.affine and (norm.weight == 1).all():
            norm.weight.uniform_(0.3, 0.6)
    with contextlib.suppress(Exception):  # the stock run that follows says what is wrong
        model(*cast(inputs, torch.float32))
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum = momentum
    for module, is_training in modes.items():
        module.training = is_training
