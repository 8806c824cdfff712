"""The whole detection loss: target building, decode, IoU, and objectness and class BCE."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels import loading
from ..kernels.devices import constant, launch
from ..reference import detection_loss as reference
from ..reference.box_iou import KINDS
from ..reference.detection_loss import LossOptions
from ..runtime.checks import check_first_order, check_floating, index_of
from ..runtime.dispatch import (
    KERNEL_DTYPES,
    Op,
    constant_when_compiled,
    sample_values,
    takes_registered_op,
    with_gradients,
)
from ..runtime.saving import save, saved
from ..runtime.target_checks import INDEX_LIMIT, check_rows, check_shapes, readable, status_for
from .build_targets import sample_targets


def default_balance(levels: int) -> list[float]:
    """Upstream's weights for each level's objectness loss."""
    return [4.0, 1.0, 0.4] if levels == 3 else [4.0, 1.0, 0.25, 0.06, 0.02][:levels]


def detection_loss(
    predictions: Sequence[Tensor],
    targets: Tensor,
    anchors: Tensor,
    options: LossOptions = LossOptions(),  # noqa: B008
    balance: Sequence[float] | Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The loss times the batch size, shape (1,), and its detached box, objectness and class parts, (3,).

    Args:
        predictions: Each level's (batch, anchors, height, width, 5 + classes) logits, with any strides.
        targets: (rows, 6): image, class and a normalised xywh box. Rows of zeros match nothing.
        anchors: (levels, anchors, 2), in each level's grid units.
        options: The gains and other settings.
        balance: Each level's objectness weight. Autobalancing updates it, and so needs a float32 tensor.

    Raises:
        ValueError: A row of `targets` is bad. On a GPU it is skipped, and a later call raises.
    """
    _check(predictions, targets, anchors)
    settings = kernel_settings(options)
    first = predictions[0]
    balance = balance_tensor(balance, len(predictions), options, first.device)
    has_kernel = all(logits.dtype in KERNEL_DTYPES for logits in predictions)
    if has_kernel and takes_registered_op("detection_loss", first):
        numbers, choices = [float(value) for value in settings[:9]], [int(value) for value in settings[9:]]
        problem = list(predictions), readable(targets), readable(anchors), balance, numbers, choices
        loss, parts, updated, _ = torch.ops.yolo_kernels.detection_loss(
            *problem, _workspace_terms(first.device)
        )
        if options.autobalance_level >= 0:
            balance.copy_(updated)
        return loss, parts
    kernels = OP.kernels(first) if has_kernel else None
    if kernels is None:
        check_rows(targets, first.shape[0], first.shape[4] - 5)
        return reference.detection_loss(predictions, targets, anchors, balance, options)
    return DetectionLoss.apply(
        (kernels, readable(targets), readable(anchors), settings, balance), *predictions
    )


def _check(predictions: Sequence[Tensor], targets: Tensor, anchors: Tensor) -> None:
    if not isinstance(predictions, list | tuple) or not all(isinstance(p, Tensor) for p in predictions):
        raise TypeError(
            "predictions must be a list of each level's logits. A model in evaluation mode returns "
            "(decoded, logits): pass the second"
        )
    device = predictions[0].device if predictions else None
    check_shapes(targets, anchors, len(predictions), device)
    first = predictions[0].shape
    for level, logits in enumerate(predictions):
        check_floating(f"predictions[{level}]", logits, device)
        shape = logits.shape
        if len(shape) != 5 or shape[1] != anchors.shape[1] or shape[4] < 6 or 0 in shape:
            wanted = f"(batch, {anchors.shape[1]}, height, width, 5 + classes)"
            raise ValueError(f"predictions[{level}] must be {wanted} and not empty, but is {tuple(shape)}")
        if (shape[0], shape[4]) != (first[0], first[4]):
            raise ValueError(
                f"predictions differ in batch size or classes: {tuple(first)} and {tuple(shape)}"
            )
        if logits.numel() // shape[4] > INDEX_LIMIT:
            raise ValueError(f"predictions[{level}] has more than {INDEX_LIMIT} cells")


def kernel_settings(options: LossOptions) -> tuple[Any, ...]:
    return *options[:9], index_of("iou", options.iou, KINDS), *options[10:]


def balance_tensor(
    balance: Sequence[float] | Tensor | None, levels: int, options: LossOptions, device: torch.device
) -> Tensor:
    if options.autobalance_level >= levels:
        raise ValueError(f"autobalance_level is {options.autobalance_level}, but there are {levels} levels")
    if not isinstance(balance, Tensor):
        if options.autobalance_level >= 0:
            raise TypeError("autobalancing updates the balance in place, so it must be a tensor")
        values = tuple(default_balance(levels) if balance is None else balance)[:levels]
        balance = constant(values, device)
    check_floating("balance", balance, device)
    if balance.shape != (levels,) or balance.dtype != torch.float32 or not balance.is_contiguous():
        raise ValueError(f"balance must be {levels} contiguous float32 weights, one per level, not {balance}")
    return balance


@constant_when_compiled
def _workspace_terms(device: torch.device) -> list[int]:
    """An argument of the registered op, so that a graph cached for another build's sizes is not reused."""
    return list(OP.chosen_kernels(device).loss_workspace_terms())


def empty_workspace(terms: Sequence[int], cells: int, targets: Tensor, anchors: Tensor) -> Tensor:
    """What the forward pass leaves for backward: eight bytes per cell and sixty per possible match."""
    per_cell, per_pair, per_level = terms
    levels, pairs = anchors.shape[0], anchors.shape[1] * targets.shape[0]
    return targets.new_empty(per_cell * cells + levels * (per_pair * pairs + per_level), dtype=torch.uint8)


def cells_of(predictions: Sequence[Tensor]) -> int:
    return sum(logits.numel() // logits.shape[4] for logits in predictions)


def fill_loss(
    forward: Callable[..., None], problem: tuple[Any, ...], balance: Tensor, loss: Tensor, parts: Tensor
) -> None:
    """`problem` is the predictions or the head, then the targets, anchors, settings and workspace."""
    device = loss.device
    status = status_for(device)
    status.before_launch()
    launch(forward, device, *problem, balance, loss, parts, status.tensor)
    status.after_launch(problem[1])


def run_forward(
    ctx: Any, forward: Callable[..., None], source: Any, cells: int, call: tuple[Any, ...], *kept: Tensor
) -> tuple[Tensor, Tensor]:
    """The forward pass of this Function and of `head_loss`'s. It saves the workspace and then `kept`."""
    kernels, targets, anchors, settings, balance = call
    workspace = empty_workspace(kernels.loss_workspace_terms(), cells, targets, anchors)
    loss, parts = balance.new_empty(1), balance.new_empty(3)
    fill_loss(forward, (source, targets, anchors, settings, workspace), balance, loss, parts)
    if settings[-1] >= 0:
        torch.autograd.graph.increment_version(balance)
    save(ctx, workspace, *kept)
    # Backward reads only the shapes of targets and anchors, so the caller may overwrite them before it.
    ctx.settings = kernels, targets.detach(), anchors.detach(), settings
    ctx.mark_non_differentiable(parts)
    ctx.set_materialize_grads(False)
    return loss, parts


class DetectionLoss(torch.autograd.Function):
    """Keeps the logits and the workspace."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *predictions: Tensor) -> tuple[Tensor, Tensor]:
        return run_forward(ctx, call[0].loss_forward, predictions, cells_of(predictions), call, *predictions)

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        check_first_order("detection_loss")
        workspace, *predictions = saved(ctx)
        if grad_loss is None:
            return (None,) * (1 + len(predictions))
        kernels, *problem = ctx.settings
        gradients = [torch.empty_like(logits) for logits in predictions]
        launch(
            kernels.loss_backward, workspace.device, predictions, *problem, workspace, grad_loss, gradients
        )
        return None, *gradients


def _sample(device: torch.device) -> list[Tensor]:
    levels = [(4 * sample_values(device, 2, 3, size, size + 1, 8) - 2).requires_grad_() for size in (6, 3)]
    loss, parts = detection_loss(levels, *sample_targets(device))
    return [*with_gradients(loss, *levels), parts]


OP = Op("detection_loss", loading.cuda, _sample)
