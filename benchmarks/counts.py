"""Counts what a GPU would be asked to do in one training step: `python -m benchmarks.counts`.

These are counts, not timings. The real code runs on CPU tensors under autocast, and every launch is charged
the elements of its arguments. Triton's kernels are planned but not run.
"""

import argparse
import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import yolo_kernels as yk
from tests.support import emulation
from yolo_kernels.bench.case import Setup
from yolo_kernels.bench.memory import saved_bytes
from yolo_kernels.bench.workload import random_targets, stock_loss
from yolo_kernels.kernels import loading
from yolo_kernels.kernels.triton.launch import Launch
from yolo_kernels.runtime import dispatch

aten = torch.ops.aten

_FREE = {
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
    aten._unsafe_view,
}
_WAITS = {aten._local_scalar_dense, aten.nonzero, aten.lift_fresh}  # the last is a copy from the host
_INDEXED = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_SHAPE_ONLY = {aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones}
# Operators of two launches, and the arguments that both read.
_READ_TWICE = {aten.native_batch_norm: 1, aten.native_batch_norm_backward: 2, aten.convolution_backward: 1}


def _elements(arguments: Any) -> int:
    """An expanded tensor is read once. Bytes of workspace count as the floats that they hold."""
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
    sizes = [
        torch.Size(size for size, step in zip(x.shape, x.stride(), strict=True) if step) for x in tensors
    ]
    return sum(
        size.numel() // (4 if x.dtype == torch.uint8 else 1) for size, x in zip(sizes, tensors, strict=True)
    )


@dataclass
class Counts(TorchDispatchMode):
    elements: int = 0
    launches: int = 0
    waits: int = 0

    def __post_init__(self) -> None:
        super().__init__()

    def charge(self, arguments: Any, launches: int = 1) -> None:
        self.elements += _elements(arguments)
        self.launches += launches

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, operator = function(*args, **(kwargs or {})), function.overloadpacket
        is_masked = operator in _INDEXED and any(x is not None and x.dtype == torch.bool for x in args[1])
        self.waits += operator in _WAITS or is_masked
        if function.is_view or operator in _FREE or not _elements(result):
            return result
        if operator is aten.index:
            self.charge((args[1], result, result))
        elif operator in _INDEXED and operator is not aten.index_put:
            self.charge((args[1:3], args[2]))
        else:
            is_overwritten = operator in _SHAPE_ONLY or operator in (aten.copy_, aten.fill_, aten.zero_)
            self.charge((args[is_overwritten:], result))
        if operator in _READ_TWICE and not (operator is aten.convolution_backward and result[0] is None):
            self.charge(args[: _READ_TWICE[operator]])
        return result


class _Kernels:
    """Triton's, and a stand-in for the loss in CUDA C++."""

    def __init__(self, native: Any, counts: Counts) -> None:
        self.triton, self.native, self.counts = loading.triton().kernels, native, counts

    def __getattr__(self, name: str) -> Any:
        if hasattr(self.triton, name):
            return getattr(self.triton, name)
        function = getattr(self.native if "loss" in name else None, name)
        if not name.endswith(("forward", "backward")):
            return function

        def charged(*arguments: Any) -> None:
            self.counts.charge(arguments, launches=0)
            function(*arguments)

        return charged


@contextlib.contextmanager
def _as_on_a_gpu(native: Any, counts: Counts) -> Iterator[None]:
    with (
        mock.patch.object(Launch, "__call__", lambda _, *arguments: counts.charge(arguments)),
        dispatch.use(loading.Backend("counted", _Kernels(native, counts))),  # type: ignore[arg-type]
        mock.patch("yolo_kernels.patching.layout.is_worthwhile"),
    ):
        yield


def _count(
    model: Any, setup: Setup, loss_of: Callable[[Tensor, Tensor], Any], native: Any
) -> tuple[Counts, int]:
    """Also the bytes that are kept for the backward pass."""
    images, counts = torch.zeros(setup.batch, 3, setup.size, setup.size), Counts()
    targets, losses = random_targets(setup, model.nc), []
    model.zero_grad()
    with _as_on_a_gpu(native, counts), counts:
        with torch.autocast("cpu", torch.bfloat16):
            kept = saved_bytes(lambda: losses.append(loss_of(images, targets)[0]), model)
        losses[0].backward()
    return counts, kept


def count_stock(setup: Setup) -> tuple[str, Counts, int]:
    model = yk.models.build(setup.model)
    name, criterion = stock_loss(model)
    return name, *_count(model, setup, lambda images, targets: criterion(model(images), targets), None)


def count_fused(setup: Setup, choice: str, recompute: bool = False) -> tuple[Counts, int]:
    """The launches inside the CUDA entry points are counted on host threads, with one small image."""
    model = yk.patch(yk.models.build(setup.model), recompute=recompute)

    criterion = yk.ComputeLoss(model)
    criterion.balance = torch.tensor(criterion.balance)  # for a GPU, this copy is made once and kept
    loss_of = functools.partial(criterion.from_images, model)

    with yk.ops.use_convolutions(choice):
        counts, kept = _count(model, setup, loss_of, loading.cpu().kernels)
        before = emulation.launches()
        _count(
            model,
            Setup(setup.device, batch=1, size=2 * int(model.stride.max())),
            loss_of,
            emulation.kernels(),
        )
    counts.launches += emulation.launches() - before
    return counts, kept


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=Setup.model)
    parser.add_argument("--batch", type=int, default=Setup.batch)
    parser.add_argument("--size", type=int, default=Setup.size)
    setup = Setup(torch.device("cpu"), **vars(parser.parse_args()))
    torch.manual_seed(0)
    name, stock, stock_kept = count_stock(setup)
    rows = {
        f"stock, with the {name} loss": (stock, stock_kept),
        "cuDNN convolutions": count_fused(setup, "cudnn"),
        "cuDNN convolutions, recompute": count_fused(setup, "cudnn", recompute=True),
        "Triton convolutions": count_fused(setup, "triton"),
        "Triton convolutions, recompute": count_fused(setup, "triton", recompute=True),
    }
    table = Table(
        "step",
        "M elements per image",
        "launches",
        "host waits",
        "activations kept",
        title=f"{setup.model}, {setup.batch} images of {setup.size} px",
    )
    for label, (counts, kept) in rows.items():
        moved = counts.elements / setup.batch / 1e6
        table.add_row(
            label, f"{moved:.0f}", str(counts.launches), str(counts.waits), f"{kept / stock_kept:.2f}"
        )
    Console(width=110).print(table)


if __name__ == "__main__":
    main()
