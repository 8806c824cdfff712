"""The loss of the anchor-free heads: task-aligned assignment, CIoU, class BCE, and DFL or L1."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import loading
from ..kernels.allocation import contiguous, empty, empty_like, empty_strided
from ..kernels.devices import launch
from ..kernels.interfaces import DetectionKernels
from ..reference import task_aligned_loss as reference
from ..reference.task_aligned_loss import AlignedLossOptions, Logits
from ..runtime.anchor_free import checked_logits, kernels_can_read, with_even_cells
from ..runtime.checks import ArgumentError, check_floating
from ..runtime.dispatch import Op, needs_gradient, sample_values, with_gradients
from ..runtime.higher_order import needs_reference, reference_gradients
from ..runtime.saving import save, saved
from ..runtime.target_checks import check_rows, check_target_shape, launch_checked, readable
from ..runtime.torch_compat import foreach_copy_
from .build_targets import sample_targets

MOST_CLAIMS = 256  # as in csrc/math/aligned_loss.h. Beyond it the reference runs


class AlignedCall(NamedTuple):
    """The checked arguments that follow the logits, in the order that the reference takes them."""

    targets: Tensor
    grids: list[tuple[int, ...]]
    strides: list[float]
    options: AlignedLossOptions


def task_aligned_loss(
    boxes: Logits,
    scores: Logits,
    targets: Tensor,
    grids: Sequence[Sequence[int]],
    strides: Sequence[float],
    options: AlignedLossOptions = AlignedLossOptions(),  # noqa: B008
) -> tuple[Tensor, Tensor]:
    """The box, class and distance losses times the batch size, shape (3,), and the same without it, detached.

    Args:
        boxes: (batch, 4 * bins, anchors) logits, or a list of each level's (batch, 4 * bins, height, width).
        scores: (batch, classes, anchors) logits, or such a list.
        targets: (rows, 6): image, class and a normalised xywh box. Rows of zero size match nothing.
        grids: Each level's (height, width).
        strides: Each level's pixels per cell. The image's size is the first grid's times the first stride.
        options: The gains and other settings.

    Raises:
        ValueError: A row of `targets` is bad. On a GPU it is skipped, and a later call raises.
    """
    call = AlignedCall(targets, [tuple(grid) for grid in grids], [float(step) for step in strides], options)
    box_maps, score_maps = checked_logits(boxes, scores, call.grids)
    if len(strides) != len(grids) or not all(0 < stride < math.inf for stride in call.strides):
        raise ArgumentError(
            f"strides must be {len(grids)} positive numbers, one per level, not {call.strides}"
        )
    first, (images, classes) = box_maps[0], score_maps[0].shape[:2]
    if not images:
        raise ArgumentError(f"boxes must be not empty, but they are {tuple(first.shape)}")
    check_target_shape(targets, first.device)
    _check_options(options, classes, first.device)

    maps = [*box_maps, *score_maps]
    kernels = OP.kernels(first) if _suits_kernels(maps, call) else None
    if kernels is None:
        check_rows(targets, images, classes)
        return reference.task_aligned_loss(box_maps, score_maps, *call)
    return TaskAlignedLoss.apply(kernels, call, len(box_maps), *maps)


def _check_options(options: AlignedLossOptions, classes: int, device: torch.device) -> None:
    for name, count in (("topk", options.topk), ("topk2", 1 if options.topk2 is None else options.topk2)):
        if not isinstance(count, int) or count < 1:
            raise ArgumentError(f"{name} must be a positive integer, not {count!r}")
    if not (0 <= options.alpha < math.inf and 0 < options.beta < math.inf):
        raise ArgumentError(
            f"alpha must be 0 or more and beta above 0, not {options.alpha} and {options.beta}"
        )
    for name, side in (("grown_side", options.grown_side), ("tiny_side", options.tiny_side)):
        if side is not None and not 0 <= side < math.inf:
            raise ArgumentError(f"{name} must be None or a number of pixels, not {side}")
    for name, gain in (("box", options.box), ("cls", options.cls), ("dfl", options.dfl)):
        if isinstance(gain, Tensor) and gain.numel() != 1:
            raise ArgumentError(f"{name} must be one number, not {tuple(gain.shape)}")
    if (weights := options.class_weights) is not None:
        check_floating("class_weights", weights, device)
        if weights.numel() != classes:
            raise ArgumentError(f"class_weights must be {classes} weights, not {tuple(weights.shape)}")


def _suits_kernels(maps: Sequence[Tensor], call: AlignedCall) -> bool:
    """The kernels give gradients to the logits alone, and take each gain as a number on the host."""
    options = call.options
    return (
        kernels_can_read(maps)
        and max(options.topk, options.topk2 or 0) <= MOST_CLAIMS
        and not any(isinstance(gain, Tensor) for gain in (options.box, options.cls, options.dfl))
        and (options.class_weights is None or not needs_gradient(options.class_weights))
    )


def _problem(maps: Sequence[Tensor], box_count: int, call: AlignedCall) -> tuple[Any, ...]:
    """The arguments that every kernel starts with."""
    maps = with_even_cells(maps)
    return maps[:box_count], maps[box_count:], *call[:-1], call.options.resolved(call.strides)


def _readable_call(call: AlignedCall, must_copy: bool) -> AlignedCall:
    """The call with tensors that the kernels can read. Copies let the caller overwrite its own."""
    weights = call.options.class_weights
    tensors = [readable(call.targets), *([] if weights is None else [contiguous(weights.float()).view(-1)])]
    if must_copy:
        given, tensors = tensors, [empty_like(tensor) for tensor in tensors]
        foreach_copy_(tensors, given)  # one launch
    options = call.options if weights is None else call.options._replace(class_weights=tensors[1])
    return call._replace(targets=tensors[0], options=options)


def _empty_gradient(logits: Tensor) -> Tensor:
    """The channels are innermost whatever the logits' strides, as in the reference's gradients."""
    if logits.dim() == 4:
        return empty(logits, logits.shape, channels_last=True)
    _, channels, anchors = logits.shape
    return empty_strided(logits, logits.shape, (anchors * channels, 1, channels))


class TaskAlignedLoss(torch.autograd.Function):
    """Keeps the logits and the workspace. The first `box_count` of `maps` are boxes, and the rest scores."""

    @staticmethod
    def forward(
        ctx: Any, kernels: DetectionKernels, call: AlignedCall, box_count: int, *maps: Tensor
    ) -> tuple[Tensor, Tensor]:
        call, like = _readable_call(call, any(ctx.needs_input_grad)), maps[0]
        problem = _problem(maps, box_count, call)
        workspace = empty(like, (kernels.aligned_loss_workspace_bytes(*problem),), torch.uint8)
        loss, parts = empty(like, (3,), torch.float32), empty(like, (3,), torch.float32)
        launch_checked(kernels.aligned_loss_forward, call.targets, *problem, workspace, loss, parts)
        save(ctx, workspace, *maps)
        ctx.kernels, ctx.call, ctx.box_count = kernels, call, box_count
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(parts)
        return loss, parts

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        workspace, *maps = saved(ctx)
        count, needs = ctx.box_count, ctx.needs_input_grad[3:]
        if grad_loss is None:
            return (None,) * len(ctx.needs_input_grad)
        if needs_reference(grad_loss):

            def loss_of(*maps: Tensor) -> Tensor:
                return reference.task_aligned_loss(maps[:count], maps[count:], *ctx.call)[0]

            return None, None, None, *reference_gradients(loss_of, maps, [grad_loss], needs)
        gradients = [_empty_gradient(level) for level in maps]
        arguments = (
            *_problem(maps, count, ctx.call),
            workspace,
            grad_loss,
            gradients[:count],
            gradients[count:],
        )
        launch(ctx.kernels.aligned_loss_backward, workspace.device, *arguments)
        return None, None, None, *gradients


def _sample(device: torch.device) -> list[Tensor]:
    """DFL on logits in one piece, then L1 and a second top-k on channels-last maps."""
    grids, strides, targets = [(6, 7), (3, 4)], [8, 16], sample_targets(device)[0]
    boxes, scores = ((4 * sample_values(device, 2, size, 54) - 2).requires_grad_() for size in (16, 3))
    loss, parts = task_aligned_loss(boxes, scores, targets, grids, strides, AlignedLossOptions(topk=4))
    results = [*with_gradients(loss, boxes, scores), parts]

    maps = [(2 * sample_values(device, 2, *grid, 7)).permute(0, 3, 1, 2).requires_grad_() for grid in grids]
    options = AlignedLossOptions(topk=4, topk2=1, class_weights=sample_values(device, 3))
    loss, parts = task_aligned_loss(
        [level[:, :4] for level in maps], [level[:, 4:] for level in maps], targets, grids, strides, options
    )
    return [*results, *with_gradients(loss, *maps), parts]


OP: Op[DetectionKernels] = Op("task_aligned_loss", loading.cuda, _sample)
