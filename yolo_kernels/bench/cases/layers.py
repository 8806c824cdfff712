"""Pooling, BatchNorm + SiLU and the whole Conv block, forward and backward, in both layouts."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import models, ops, patch
from ...reference.pool import pool
from ..case import Case, Contest, Run, Setup, shape_label, tolerance_for
from ..workload import normalized_shapes

LAYOUTS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}

Layer = Callable[[Tensor], Tensor]


def _contest(
    setup: Setup,
    shape: tuple[int, ...],
    fused: Layer,
    stock: Layer,
    passes: int,
    parameters: Sequence[Tensor] = (),
) -> Contest:
    """`passes` is how many times the input's size must be read or written. Stock gets each layout."""
    x = torch.randn(shape, device=setup.device).to(setup.dtype)
    incoming = torch.randn_like(fused(x))

    def run(layer: Layer, layout: torch.memory_format) -> Run:
        leaf, gradient = (
            x.clone(memory_format=layout).requires_grad_(),
            incoming.contiguous(memory_format=layout),
        )
        inputs = [leaf, *(layer.parameters() if isinstance(layer, nn.Module) else parameters)]
        return lambda: (out := layer(leaf), torch.autograd.grad(out, inputs, gradient))

    peers: dict[str, Run] = {}
    for title, layout in LAYOUTS.items():
        own = copy.deepcopy(stock).to(memory_format=layout) if isinstance(stock, nn.Module) else stock
        peers |= {name: run(peer, layout) for name, peer in setup.compiled({f"{title} eager": own}).items()}
    ours = {title: run(fused, layout) for title, layout in LAYOUTS.items()}
    return Contest(ours, peers, bytes=passes * x.nbytes, tolerance=tolerance_for(setup.dtype))


def _pools(setup: Setup, op: str, fused: Layer, sizes: tuple[int, ...], chained: bool) -> Iterator[Case]:
    """On half the channels of the deepest map, as the blocks do."""
    _, channels, *grid = min(normalized_shapes(setup), key=lambda shape: (shape[2], -shape[1]))
    for batch in dict.fromkeys([setup.batch, 1]):
        shape = (batch, channels // 2, *grid)
        stock = functools.partial(pool, kernel_sizes=sizes, chained=chained)
        yield Case(
            op,
            shape_label(shape),
            functools.partial(_contest, setup, shape, fused, stock, 10),
            (*LAYOUTS,),
        )


def sppf(setup: Setup) -> Iterator[Case]:
    return _pools(setup, "sppf", ops.sppf_pool, (5, 5, 5), chained=True)


def spp(setup: Setup) -> Iterator[Case]:
    return _pools(setup, "spp", ops.spp_pool, (5, 9, 13), chained=False)


def _batch_norm_contest(setup: Setup, shape: tuple[int, ...]) -> Contest:
    bn = nn.BatchNorm2d(shape[1], device=setup.device)
    arguments = bn.running_mean, bn.running_var, bn.weight, bn.bias, True, 0.03, 1e-3
    return _contest(
        setup,
        shape,
        lambda x: ops.batch_norm_act(x, *arguments),
        lambda x: F.silu(F.batch_norm(x, *arguments)),
        passes=8,
        parameters=[bn.weight, bn.bias],
    )


def bn_silu(setup: Setup) -> Iterator[Case]:
    """Unless all are asked for: the largest shape, the smallest, and two between them."""
    shapes = normalized_shapes(setup)
    if not setup.all_shapes:
        shapes = list(dict.fromkeys(shapes[index * (len(shapes) - 1) // 3] for index in range(4)))
    for shape in shapes:
        yield Case(
            "bn_silu", shape_label(shape), functools.partial(_batch_norm_contest, setup, shape), (*LAYOUTS,)
        )


def _block_contest(setup: Setup, shape: tuple[int, ...], kernel: int, stride: int) -> Contest:
    stock = models.Conv(shape[1], stride * shape[1], kernel, stride).to(setup.device)
    stock.conv.to(setup.dtype)
    return _contest(setup, shape, patch(copy.deepcopy(stock)), stock, passes=0)


def cbs(setup: Setup) -> Iterator[Case]:
    """One patched Conv by itself, on a map of middling size."""
    shapes = normalized_shapes(setup)
    shape = shapes[len(shapes) // 2]
    for kernel, stride in ((1, 1), (3, 1), (3, 2)):
        label = f"{shape_label(shape)} {kernel}x{kernel}/{stride}"
        yield Case("cbs", label, functools.partial(_block_contest, setup, shape, kernel, stride), (*LAYOUTS,))


def odd(setup: Setup) -> Iterator[Case]:
    """Channel counts and sides that fill no register and no tile."""
    stock_pool = functools.partial(pool, kernel_sizes=(5, 5, 5), chained=True)
    for channels in (3, 19, 67):
        shape = setup.batch, channels, setup.size // 16 + 1, setup.size // 16 + 5
        contests = {
            "bn_silu": functools.partial(_batch_norm_contest, setup, shape),
            "sppf": functools.partial(_contest, setup, shape, ops.sppf_pool, stock_pool, 10),
            "cbs": functools.partial(_block_contest, setup, shape, 3, 1),
        }
        for name, contest in contests.items():
            yield Case("odd", f"{name} {shape_label(shape)}", contest, (*LAYOUTS,))
