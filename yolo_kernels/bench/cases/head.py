"""The head's convolutions and the loss together, forward and backward."""

import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ... import ComputeLoss, models, ops, patch
from .. import upstream
from ..case import Case, Contest, Run, Setup, tolerance_for
from ..workload import TARGETS_PER_IMAGE, random_targets, stock_loss

_LAYOUTS = {"eager": torch.contiguous_format, "channels-last": torch.channels_last}
_MANY_CLASSES = 1203  # LVIS's


def _stock_head(head: models.Detect) -> nn.Module:
    """Upstream's if it is installed, otherwise ours, which is plain PyTorch too."""
    if not upstream.is_installed():
        return head
    channels = [conv.get_parameter("weight").shape[1] for conv in head.m]
    theirs = upstream.load("models.yolo").Detect(head.nc, head.anchors.flatten(1).tolist(), channels)
    theirs.m = head.m
    return theirs


def _norms(result: Any) -> Any:
    """Logits rounded to half precision cross ties between box edges, where single gradients jump."""
    return result[0], [gradient.float().norm() for gradient in result[1]]


def _contest(setup: Setup, classes: int, crowding: int) -> Contest:
    model = models.build(setup.model, nc=classes).to(setup.device)
    head, criterion = model.head, ComputeLoss(model)
    weights, biases = ([conv.get_parameter(name) for conv in head.m] for name in ("weight", "bias"))
    grids = [(setup.size // int(stride),) * 2 for stride in head.stride]
    maps = [
        torch.randn(setup.batch, weight.shape[1], *grid, device=setup.device).to(setup.dtype)
        for weight, grid in zip(weights, grids, strict=True)
    ]
    features = {
        name: [x.clone(memory_format=layout).requires_grad_() for x in maps]
        for name, layout in _LAYOUTS.items()
    }
    targets = torch.cat([random_targets(setup, classes) for _ in range(crowding)])

    def run(loss: Callable[[list[Tensor]], Any], layout: str) -> Run:
        def step() -> Any:
            with torch.autocast(setup.device.type, setup.dtype, enabled=setup.dtype != torch.float32):
                total, parts = loss(list(features[layout]))  # upstream's head overwrites its list
            leaves = [*features[layout], *weights, *biases]
            return parts, torch.autograd.grad(total * 1024, leaves)  # scaled, or float16 would underflow

        return step

    (name, stock), stock_head = stock_loss(model), _stock_head(head)
    if name == "upstream":  # it leaves the winner of a shared cell to its threads: make all winners equal
        stock.gr = criterion.gr = 0.0
    patched = patch(copy.copy(head))  # with the same convolutions
    peers = setup.compiled({"": lambda x: stock(stock_head(x), targets)})
    matches = ops.build_targets(targets, head.anchors, grids, setup.batch, classes, classic=head.classic)
    matched_channels = sum(count * x.shape[1] for count, x in zip(matches.counts.tolist(), maps, strict=True))
    return Contest(
        ours={
            "one op": run(
                lambda x: ops.head_loss(x, weights, biases, targets, *criterion.settings()), "channels-last"
            ),
            "two steps": run(lambda x: criterion(patched(x), targets), "channels-last"),
        },
        peers={
            f"{name}, {layout}{mode}": run(peer, layout)
            for mode, peer in peers.items()
            for layout in _LAYOUTS
        },
        bytes=3 * sum(x.nbytes for x in maps),
        flops=3 * 2 * matched_channels * head.no,
        tolerance=max(1e-3, tolerance_for(setup.dtype)),
        comparable=(lambda result: result) if setup.dtype == torch.float32 else _norms,
    )


def head_loss(setup: Setup) -> Iterator[Case]:
    """With many classes it takes one image, since the peers take 0.4 GB for each 640 px image."""
    sizes = (
        (setup.batch, 80, 1),
        (1, 80, 1),
        (setup.batch, 80, 10),
        (1, _MANY_CLASSES, 1),
    )
    for batch, classes, crowding in dict.fromkeys(sizes):
        label = f"batch {batch}, {classes} classes, {batch * TARGETS_PER_IMAGE * crowding} targets,"
        contest = functools.partial(_contest, replace(setup, batch=batch), classes, crowding)
        yield Case("head_loss", label, contest, ("one op", "two steps"))
