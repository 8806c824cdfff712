"""The loss of the anchor-free heads, forward and backward."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...families.ultralytics.swaps.loss import is_known
from .. import upstream
from ..case import Case, Contest, Run, Setup
from ..workload import TARGETS_PER_IMAGE, random_targets

CLASSES = 80
STRIDES = 8, 16, 32
CROWDED = 600  # targets in an image, as in aerial pictures


def _criterion(
    bins: int, classes: int, strides: Sequence[float], options: ops.AlignedLossOptions, like: Tensor
) -> Any:
    """The package's loss object, for a stand-in that has only what it reads of a model."""
    head = SimpleNamespace(stride=torch.tensor(strides).float(), nc=classes, reg_max=bins)
    model = SimpleNamespace(
        model=[head], args=options, class_weights=options.class_weights, parameters=lambda: iter([like])
    )
    return upstream.load("utils.loss", "ultralytics").v8DetectionLoss(model, options.topk, options.topk2)


def has_package_loss() -> bool:
    """Whether the `ultralytics` package is installed, with a known version of its loss."""
    if not upstream.is_installed("ultralytics"):
        return False
    try:
        return is_known(_criterion(16, CLASSES, STRIDES, ops.AlignedLossOptions(), torch.empty(0)))
    except (AttributeError, TypeError):  # this release builds its loss in another way
        return False


def package_loss(
    boxes: Tensor,
    scores: Tensor,
    targets: Tensor,
    grids: Sequence[Sequence[int]],
    strides: Sequence[float],
    options: ops.AlignedLossOptions,
) -> Callable[[Tensor, Tensor], Tensor]:
    """The `ultralytics` package's loss for these arguments of the op, as a function of boxes and scores."""
    criterion = _criterion(boxes.shape[1] // 4, scores.shape[1], strides, options, boxes)
    batch = {"batch_idx": targets[:, 0], "cls": targets[:, 1], "bboxes": targets[:, 2:]}
    features = [boxes.new_empty(0, 0, *grid) for grid in grids]
    return lambda boxes, scores: criterion({"boxes": boxes, "scores": scores, "feats": features}, batch)[0]


def _targets(setup: Setup, per_image: int) -> Tensor:
    rows = setup.batch * per_image
    targets = random_targets(replace(setup, batch=-(-rows // TARGETS_PER_IMAGE)), CLASSES)[:rows]
    targets[:, 0] = torch.arange(rows) // per_image
    return targets


def _contest(setup: Setup, per_image: int, bins: int, options: ops.AlignedLossOptions) -> Contest:
    grids = [(setup.size // stride,) * 2 for stride in STRIDES]
    anchors = sum(height * width for height, width in grids)
    boxes, scores = (torch.randn(setup.batch, size, anchors) for size in (4 * bins, CLASSES))
    boxes = 1 + 2 * boxes.abs() if bins == 1 else boxes - 0.4 * (torch.arange(4 * bins) % bins)[:, None]
    logits = [tensor.to(setup.device, setup.dtype).requires_grad_() for tensor in (boxes, scores - 5)]
    targets = _targets(setup, per_image)

    def fused(boxes: Tensor, scores: Tensor) -> Tensor:
        return ops.task_aligned_loss(boxes, scores, targets, grids, STRIDES, options)[0]

    def run(loss_of: Callable[..., Tensor]) -> Run:
        def step() -> Any:
            loss = loss_of(*logits)
            return loss, torch.autograd.grad(loss.sum() * 1024, logits)  # scaled, or float16 would underflow

        return step

    if has_package_loss() and setup.dtype == torch.float32:  # in half precision it picks other anchors
        peers = {"ultralytics": run(package_loss(logits[0], logits[1], targets, grids, STRIDES, options))}
    else:
        peers = {"reference": run(ops.reference_only()(fused))}
    return Contest(
        ours={"": run(fused)},
        peers=peers,
        bytes=2 * logits[0].nbytes + 3 * logits[1].nbytes,
        tolerance=0.02,  # rounding decides which of two anchors a few targets in thousands claim
    )


def aligned_loss(setup: Setup) -> Iterator[Case]:
    for name, per_image, bins, options in (
        ("DFL", TARGETS_PER_IMAGE, 16, ops.AlignedLossOptions()),
        ("DFL", CROWDED, 16, ops.AlignedLossOptions()),
        ("L1, one to one", TARGETS_PER_IMAGE, 1, ops.AlignedLossOptions(topk=7, topk2=1)),
    ):
        label = f"{name}, {per_image} targets an image"
        yield Case("aligned_loss", label, functools.partial(_contest, setup, per_image, bins, options))
