"""CIoU, target building and the whole loss."""

import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ... import ComputeLoss, ops
from ...reference import box_iou, build_targets
from .. import upstream
from ..case import Case, Contest, Run, Setup, tolerance_for
from ..workload import TARGETS_PER_IMAGE, random_targets, skeleton, stock_loss


def _iou_contest(setup: Setup, pairs: int) -> Contest:
    a, b = (torch.rand(2, pairs, 4, device=setup.device) + 0.5).to(setup.dtype)
    a.requires_grad_()
    peers: dict[str, Callable[..., Tensor]] = {"reference": lambda: box_iou.box_iou(a, b, "ciou", "xywh")}
    if upstream.is_installed() and setup.dtype == torch.float32:  # its half precision is not comparable
        bbox_iou = upstream.load("utils.metrics").bbox_iou
        peers["upstream"] = lambda: bbox_iou(a, b, CIoU=True).view(-1)
    incoming = torch.ones_like(a[:, 0])

    def run(iou: Callable[..., Tensor]) -> Run:
        return lambda: (out := iou(), torch.autograd.grad(out, a, incoming))

    return Contest(
        ours={"": run(lambda: ops.box_iou(a, b))},
        peers={name: run(peer) for name, peer in setup.compiled(peers).items()},
        bytes=22 * incoming.nbytes,
        tolerance=max(2e-3, tolerance_for(setup.dtype)),  # rounding decides near-ties, where gradients jump
    )


def iou(setup: Setup) -> Iterator[Case]:
    for pairs in (4 * TARGETS_PER_IMAGE * setup.batch, setup.size**2):
        yield Case("iou", f"{pairs} pairs", functools.partial(_iou_contest, setup, pairs))


def _problem(setup: Setup) -> tuple[Any, list[Tensor], Tensor]:
    """A model, logits for it, and targets."""
    model = copy.deepcopy(skeleton(setup.model)).to(setup.device)
    sides = [setup.size // int(stride) for stride in model.stride]
    shapes = [(setup.batch, model.head.na, side, side, model.head.no) for side in sides]
    levels = [(torch.randn(shape, device=setup.device) - 2).to(setup.dtype) for shape in shapes]
    return model, levels, random_targets(setup, model.nc)


def _matched_boxes(result: Any) -> Any:
    if isinstance(result, ops.Matches):
        return [boxes[:count] for boxes, count in zip(result.boxes, result.counts.tolist(), strict=True)]
    return result[1]


def _targets_contest(setup: Setup) -> Contest:
    model, levels, rows = _problem(setup)
    anchors, classic, grids = model.head.anchors, model.head.classic, [level.shape[2:4] for level in levels]
    name, criterion = stock_loss(model)
    peer = (
        (lambda: criterion.build_targets(levels, rows))
        if name == "upstream"
        else lambda: build_targets.build_targets(rows, anchors, grids, 4.0, classic)
    )
    return Contest(
        ours={"": lambda: ops.build_targets(rows, anchors, grids, setup.batch, model.nc, classic=classic)},
        peers=setup.compiled({name: peer}),
        bytes=sum(tensor.nbytes for tensor in build_targets.allocate_matches(rows, anchors)),
        comparable=_matched_boxes,
    )


def _loss_contest(setup: Setup) -> Contest:
    model, levels, rows = _problem(setup)
    name, stock = stock_loss(model)
    for level in levels:
        level.requires_grad_()

    def run(criterion: Any) -> Run:
        def step() -> Any:
            with torch.autocast(setup.device.type, setup.dtype, enabled=setup.dtype != torch.float32):
                total, parts = criterion(levels, rows)
            return parts, torch.autograd.grad(total * 1024, levels)  # scaled, or float16 would underflow

        return step

    return Contest(
        ours={"": run(ComputeLoss(model))},
        peers={name: run(peer) for name, peer in setup.compiled({name: stock}).items()},
        bytes=sum(level.nbytes for level in levels),
        tolerance=0.05,  # upstream leaves the winner of a shared cell to its threads
    )


def _by_batch(setup: Setup, op: str, contest: Callable[[Setup], Contest]) -> Iterator[Case]:
    for batch in dict.fromkeys([setup.batch, 1]):
        label = f"batch {batch}, {batch * TARGETS_PER_IMAGE} targets"
        yield Case(op, label, functools.partial(contest, replace(setup, batch=batch)))


def targets(setup: Setup) -> Iterator[Case]:
    return _by_batch(setup, "targets", _targets_contest)


def loss(setup: Setup) -> Iterator[Case]:
    return _by_batch(setup, "loss", _loss_contest)
