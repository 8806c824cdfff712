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


def step_contest(setup: Setup, model: Any = None) -> Contest:
    model = (model or copy.deepcopy(skeleton(setup.model))).to(setup.device).train()
    _, stock = stock_loss(model)
    images, peers = stock_peers(setup, model, torch.float32)
    patch(model)
    targets = random_targets(setup, model.nc)
    autocast = functools.partial(torch.autocast, setup.device.type, setup.dtype, setup.dtype != torch.float32)

    def run(network: Any, batch: Tensor, criterion: Any) -> Run:
        def step() -> Tensor:
            with autocast():
                loss, parts = criterion(network(batch), targets)
            loss.backward()
            network.zero_grad()
            return parts

        return step

    unpatched = peers["NCHW eager"][0]
    with autocast(cache_enabled=False):
        kept = [saved_bytes(functools.partial(network, images), network) for network in (model, unpatched)]
    return Contest(
        ours={"": run(model, images, ComputeLoss(model))},
        peers={name: run(*peer, stock) for name, peer in peers.items()},
        flops=3 * _forward_flops(unpatched, images),
        tolerance=max(1e-3, tolerance_for(setup.dtype)),
        notes={"activations kept, of stock's": kept[0] / kept[1]},
    )


def step(setup: Setup) -> Iterator[Case]:
    """Forward, loss and backward. A CPU takes half the batch, to keep the run short."""
    if setup.device.type == "cpu":
        setup = replace(setup, batch=max(1, setup.batch // 2))
    yield Case("step", f"{setup.model}, batch {setup.batch}", functools.partial(step_contest, setup))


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
