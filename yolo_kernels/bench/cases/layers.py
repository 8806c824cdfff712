"""Pooling and BatchNorm + SiLU, forward and backward, in both layouts."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import ops
from ...reference.pool import pool
from ..case import Case, Contest, Run, Setup, shape_label, tolerance_for
from ..workload import normalized_shapes

LAYOUTS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}

Layer = Callable[[Tensor], Tensor]


def _contest(
    setup: Setup, shape: tuple[int, ...], fused: Layer, stock: Layer, parameters: list[Tensor], passes: int
) -> Contest:
    """`passes` is how many times the input's size must be read or written."""
    x = torch.randn(shape, device=setup.device).to(setup.dtype)
    incoming = torch.randn_like(fused(x))
    tensors = {
        name: (x.clone(memory_format=layout).requires_grad_(), incoming.contiguous(memory_format=layout))
        for name, layout in LAYOUTS.items()
    }

    def run(layer: Layer, layout: str) -> Run:
        x, incoming = tensors[layout]
        return lambda: (out := layer(x), torch.autograd.grad(out, [x, *parameters], incoming))

    peers = setup.compiled({"eager": stock})
    return Contest(
        ours={layout: run(fused, layout) for layout in LAYOUTS},
        peers={f"{layout} {name}": run(peer, layout) for name, peer in peers.items() for layout in LAYOUTS},
        bytes=passes * x.nbytes,
        tolerance=tolerance_for(setup.dtype),
    )


def _pools(setup: Setup, op: str, fused: Layer, sizes: tuple[int, ...], chained: bool) -> Iterator[Case]:
    """On half the channels of the deepest map, as the blocks do."""
    _, channels, *grid = min(normalized_shapes(setup), key=lambda shape: (shape[2], -shape[1]))
    for batch in dict.fromkeys([setup.batch, 1]):
        shape = (batch, channels // 2, *grid)
        stock = functools.partial(pool, kernel_sizes=sizes, chained=chained)
        yield Case(
            op,
            shape_label(shape),
            functools.partial(_contest, setup, shape, fused, stock, [], 10),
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
        [bn.weight, bn.bias],
        passes=8,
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
