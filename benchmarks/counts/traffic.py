"""The memory traffic of a training step. Each operator or kernel is charged the elements of its arguments."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import yolo_kernels as yk
from tests import stub_gpu
from tests.support.backends import without_plan_replays
from yolo_kernels.bench.case import Setup
from yolo_kernels.bench.memory import saved_bytes
from yolo_kernels.bench.workload import random_targets, stock_loss
from yolo_kernels.conv.autotune.backend import settle
from yolo_kernels.kernels import loading
from yolo_kernels.kernels.triton.launch import Launch
from yolo_kernels.runtime.dispatch import TransparentMode

aten = torch.ops.aten

_FREE = {
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
    aten._unsafe_view,
}
_INDEXED = {aten.index_put_, aten._index_put_impl_}
_OVERWRITING = {
    aten.zeros_like,
    aten.ones_like,
    aten.full_like,
    aten.new_zeros,
    aten.new_ones,
    aten.copy_,
    aten.fill_,
    aten.zero_,
}
# Operators of two passes, and how many of their arguments both read.
_READ_TWICE = {
    aten.cudnn_batch_norm: 1,
    aten.native_batch_norm: 1,
    aten.cudnn_batch_norm_backward: 2,
    aten.native_batch_norm_backward: 2,
    aten.convolution_backward: 1,
}


def _elements(arguments: Any) -> int:
    """An expanded tensor is read once. Bytes of workspace count as the floats that they hold."""
    total = 0
    for x in tree_leaves(arguments):
        if isinstance(x, Tensor):
            sizes = torch.Size(size for size, step in zip(x.shape, x.stride(), strict=True) if step)
            total += sizes.numel() // (4 if x.dtype == torch.uint8 else 1)
    return total


class Meter(TorchDispatchMode, TransparentMode):
    elements = 0

    def charge(self, arguments: Any) -> None:
        self.elements += _elements(arguments)

    def charging(self, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            self.charge(arguments)
            return kernel(*arguments)

        return call

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, operator = function(*args, **(kwargs or {})), function.overloadpacket
        if function.is_view or operator in _FREE or not _elements(result):
            return result
        if operator is aten.index:
            self.charge((args[1], result, result))
        elif operator in _INDEXED:
            self.charge((args[1:3], args[2]))
        else:
            self.charge((args[operator in _OVERWRITING :], result))
        if operator in _READ_TWICE and not (operator is aten.convolution_backward and result[0] is None):
            self.charge(args[: _READ_TWICE[operator]])
        return result


@contextlib.contextmanager
def _metering() -> Iterator[Meter]:
    meter, native = Meter(), loading.cuda().kernels
    entries = {
        name: meter.charging(kernel)
        for name, kernel in vars(native).items()
        if name.endswith(("forward", "backward"))
    }
    with (
        mock.patch.object(Launch, "__call__", meter.charging(Launch.__call__)),
        mock.patch.dict(vars(native), entries),
        meter,
    ):
        yield meter


class Traffic(NamedTuple):
    elements_per_image: float
    kept_bytes: int
    """Of activations, for the backward pass."""
    counts: stub_gpu.Counts


def _measure(model: Any, setup: Setup, loss_of: Callable[[Tensor, Tensor], Any]) -> Traffic:
    images = torch.empty(setup.batch, 3, setup.size, setup.size, device=setup.device)
    targets = random_targets(setup, model.nc)

    def step() -> int:
        losses: list[Tensor] = []
        with torch.autocast("cuda"):
            kept = saved_bytes(lambda: losses.append(loss_of(images, targets)[0]), model)
        losses[0].backward()
        model.zero_grad()
        return kept

    with without_plan_replays():  # they launch kernels on bare addresses
        settle(step)
        with stub_gpu.counting() as counts, _metering() as meter:
            kept = step()
    return Traffic(meter.elements / setup.batch, kept, counts)


def of_stock(setup: Setup) -> Traffic:
    model = yk.models.build(setup.model).to(setup.device)
    _, criterion = stock_loss(model)
    return _measure(model, setup, lambda images, targets: criterion(model(images), targets))


def of_fused(setup: Setup, convolutions: str, recompute: bool = False) -> Traffic:
    model = yk.patch(yk.models.build(setup.model).to(setup.device), recompute=recompute)
    with yk.ops.use_convolutions(convolutions):
        return _measure(model, setup, functools.partial(yk.ComputeLoss(model).from_images, model))
