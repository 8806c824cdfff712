"""A whole model, patched against the very same model unpatched."""

import copy
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from ... import ComputeLoss, patch
from ...kernels.precision import has_fast_bfloat16
from ..case import Case, Contest, Run, Setup, tolerance_for
from ..memory import saved_bytes
from ..workload import random_targets, skeleton, stock_loss
from .layers import LAYOUTS


def stock_peers(setup: Setup, model: Any, dtype: torch.dtype) -> tuple[Tensor, dict[str, tuple[Any, Tensor]]]:
    """Our images, and each peer with its own."""
    images = torch.rand(setup.batch, model.yaml.get("ch", 3), setup.size, setup.size).to(setup.device, dtype)
    peers = {}
    for name, layout in LAYOUTS.items():
        stock = copy.deepcopy(model).to(memory_format=layout)
        for variant, peer in setup.compiled({f"{name} eager": stock}).items():
            peers[variant] = peer, images.contiguous(memory_format=layout)
    return images, peers


def _forward_flops(model: Any, images: Tensor) -> int:
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        copy.deepcopy(model)(images[:1])
    return counter.get_total_flops() * len(images)


def step_contest(setup: Setup, model: Any = None, peer_dtype: torch.dtype | None = None) -> Contest:
    """A half-precision dtype is autocast's. The peers have the setup's unless `peer_dtype` gives another."""
    model = (model or copy.deepcopy(skeleton(setup.model))).to(setup.device).train()
    _, stock = stock_loss(model)
    images, peers = stock_peers(setup, model, torch.float32)
    patch(model)
    targets = random_targets(setup, model.nc)
    is_half, peer_dtype = setup.dtype != torch.float32, peer_dtype or setup.dtype

    def autocast(dtype: torch.dtype, **options: bool) -> torch.autocast:
        return torch.autocast(setup.device.type, dtype, dtype != torch.float32, **options)

    def kept(network: Any, dtype: torch.dtype) -> int:
        with autocast(dtype, cache_enabled=False):
            return saved_bytes(functools.partial(network, images), network)

    def run(network: Any, batch: Tensor, criterion: Any, dtype: torch.dtype) -> Run:
        def step() -> Tensor:
            with autocast(dtype):
                loss, parts = criterion(network(batch), targets)
            loss.backward()
            network.zero_grad()
            return parts

        return step

    unpatched = peers["NCHW eager"][0]
    suffix = "" if peer_dtype == torch.float32 else ", autocast"
    tolerance = max(1e-3, tolerance_for(setup.dtype))
    theirs = {name + suffix: run(*peer, stock, peer_dtype) for name, peer in peers.items()}
    return Contest(
        ours={"": run(model, images, ComputeLoss(model), setup.dtype)},
        peers=theirs,
        flops=3 * _forward_flops(unpatched, images),
        tolerance=tolerance,
        exact=torch.no_grad()(lambda: stock(unpatched(images), targets)[1]) if is_half else None,
        approximate=dict.fromkeys(["", *theirs] if is_half else [], tolerance),
        notes={"activations kept, of stock's": kept(model, setup.dtype) / kept(unpatched, peer_dtype)},
    )


def step(setup: Setup) -> Iterator[Case]:
    """Forward, loss and backward."""
    yield Case("step", f"{setup.model}, batch {setup.batch}", functools.partial(step_contest, setup))


def autocast_step(setup: Setup) -> Iterator[Case]:
    """The step on a CPU under autocast in bfloat16, whatever the setup's dtype.

    So are the peers, unless the processor lacks bfloat16. Emulating that is far slower than their float32.
    """
    if setup.device.type == "cpu":
        setup = replace(setup, dtype=torch.bfloat16)
        peer_dtype = setup.dtype if has_fast_bfloat16() else torch.float32
        contest = functools.partial(step_contest, setup, peer_dtype=peer_dtype)
        yield Case("autocast", f"{setup.model}, step of {setup.batch} in bfloat16", contest)


def _inference_contest(setup: Setup) -> Contest:
    folded = copy.deepcopy(skeleton(setup.model)).fuse().to(setup.device, setup.dtype)
    images, peers = stock_peers(setup, folded, setup.dtype)
    model = patch(folded)

    def run(network: Any, batch: Tensor) -> Run:
        return torch.no_grad()(lambda: network(batch)[0])

    return Contest(
        ours={"": run(model, images)},
        peers={name: run(*peer) for name, peer in peers.items()},
        flops=_forward_flops(*peers["NCHW eager"]),
        tolerance=tolerance_for(setup.dtype),
    )


def inference(setup: Setup) -> Iterator[Case]:
    """One image through the folded model."""
    yield Case(
        "inference", f"{setup.model}, batch 1", functools.partial(_inference_contest, replace(setup, batch=1))
    )
