"""The whole detection loss: target building, decode, IoU, and objectness and class BCE."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import loading
from ..kernels.allocation import empty, empty_like
from ..kernels.devices import constant, launch
from ..kernels.interfaces import DetectionKernels
from ..reference import detection_loss as reference
from ..reference.box_iou import KINDS
from ..reference.detection_loss import LossOptions
from ..runtime.checks import ArgumentError, ArgumentTypeError, check_logits, index_of
from ..runtime.dispatch import (
    KERNEL_DTYPES,
    Op,
    needs_gradient,
    sample_values,
    takes_registered_op,
    with_gradients,
)
from ..runtime.higher_order import needs_reference, reference_gradients
from ..runtime.saving import save, saved
from ..runtime.target_checks import INDEX_LIMIT, check_rows, check_targets, launch_checked, readable
from ..runtime.torch_compat import constant_when_compiled, foreach_copy_
from .build_targets import sample_targets

Balance = Sequence[float | Tensor] | Tensor | None
OPTION_TYPES = tuple(type(default) for default in LossOptions())


class LossCall(NamedTuple):
    """The checked arguments that follow the logits, in the order that the reference takes them."""

    targets: Tensor
    anchors: Tensor
    balance: Tensor
    options: LossOptions


class LossOutputs(NamedTuple):
    loss: Tensor
    parts: Tensor
    workspace: Tensor
    """What the forward kernel leaves for backward: eight bytes per cell and sixty per possible match."""


def default_balance(levels: int) -> list[float]:
    """Upstream's weights for each level's objectness loss."""
    return [4.0, 1.0, 0.4] if levels == 3 else [4.0, 1.0, 0.25, 0.06, 0.02][:levels]


def detection_loss(
    predictions: Sequence[Tensor],
    targets: Tensor,
    anchors: Tensor,
    options: LossOptions = LossOptions(),  # noqa: B008
    balance: Balance = None,
) -> tuple[Tensor, Tensor]:
    """The loss times the batch size, shape (1,), and its detached box, objectness and class parts, (3,).

    Args:
        predictions: Each level's (batch, anchors, height, width, 5 + classes) logits, with any strides.
        targets: (rows, 6): image, class and a normalised xywh box. Rows of zero size match nothing.
        anchors: (levels, anchors, 2), in each level's grid units.
        options: The gains and other settings.
        balance: Each level's objectness weight. Autobalancing updates it, and so needs a float32 tensor.

    Raises:
        ValueError: A row of `targets` is bad. On a GPU it is skipped, and a later call raises.
    """
    check_logits("predictions", predictions, anchors)
    for level, logits in enumerate(predictions):
        if not 0 < logits.numel() // logits.shape[4] <= INDEX_LIMIT:
            raise ArgumentError(
                f"predictions[{level}] must be not empty, and have no more than {INDEX_LIMIT} cells, "
                f"but is {tuple(logits.shape)}"
            )
    call, first = checked_call(targets, anchors, balance, options), predictions[0]
    has_kernel = all(logits.dtype in KERNEL_DTYPES for logits in predictions) and suits_kernels(call)
    if has_kernel and takes_registered_op("detection_loss", first):
        tensors = list(predictions), readable(targets), readable(anchors), call.balance
        terms = _workspace_terms(first.device)
        plain = [kind(value) for kind, value in zip(OPTION_TYPES, options, strict=True)]
        loss, parts, _, updated = torch.ops.yolo_kernels.detection_loss(*tensors, terms, *plain)
        if options.autobalance_level >= 0:
            call.balance.copy_(updated)
        return loss, parts
    kernels = OP.kernels(first) if has_kernel else None
    if kernels is None:
        check_rows(targets, first.shape[0], first.shape[4] - 5)
        return reference.detection_loss(predictions, *call)
    return apply_loss(DetectionLoss, kernels, call, predictions)


def checked_call(targets: Tensor, anchors: Tensor, balance: Balance, options: LossOptions) -> LossCall:
    check_targets(targets, anchors)
    index_of("iou", options.iou, KINDS)
    levels, device = anchors.shape[0], anchors.device
    if options.autobalance_level >= levels:
        raise ArgumentError(
            f"autobalance_level is {options.autobalance_level}, but there are {levels} levels"
        )
    weights = _balance_tensor(default_balance(levels) if balance is None else balance, levels, device)
    if weights.shape != (levels,):
        raise ArgumentError(f"balance must be {levels} weights, one per level, not {balance}")
    if options.autobalance_level >= 0 and weights is not balance:
        raise ArgumentTypeError(
            f"autobalancing updates the balance in place, so it must be a tensor of {levels} contiguous "
            f"float32 weights on {device}"
        )
    return LossCall(targets, anchors, weights, options)


def _balance_tensor(balance: Sequence[float | Tensor] | Tensor, levels: int, device: torch.device) -> Tensor:
    """The first `levels` weights. Those that need a gradient keep their history."""
    if isinstance(balance, Tensor):
        weights = balance if balance.shape == (levels,) else balance.flatten()[:levels]
        return weights.to(device, torch.float32).contiguous()
    values: tuple[Any, ...] = tuple(balance)[:levels]
    if not any(isinstance(value, Tensor) for value in values):
        return constant(values, device)
    return torch.cat(
        [torch.as_tensor(value, dtype=torch.float32, device=device).flatten() for value in values]
    )


def suits_kernels(call: LossCall) -> bool:
    """The kernels take each option as one number, and give gradients to the logits or the head alone."""
    return not needs_gradient(call.anchors, call.balance) and not any(
        isinstance(value, Tensor) and (value.requires_grad or value.numel() != 1) for value in call.options
    )


def kernel_settings(options: LossOptions) -> LossOptions:
    """The options as the kernels read them, with the kind of IoU as its index."""
    kind: Any = KINDS.index(options.iou)
    return options._replace(iou=kind)


@constant_when_compiled
def _workspace_terms(device: torch.device) -> list[int]:
    """An argument of the registered op, so that a graph cached for another build's sizes is not reused."""
    kernels = OP.chosen_kernels(device)
    assert kernels is not None
    return list(kernels.loss_workspace_terms())


def apply_loss(
    function: type[torch.autograd.Function],
    kernels: DetectionKernels,
    call: LossCall,
    tensors: Sequence[Tensor],
) -> tuple[Tensor, Tensor]:
    """Run DetectionLoss or HeadLoss. Autobalancing works on a copy, so that a bad target changes nothing."""
    balance = call.balance
    if call.options.autobalance_level >= 0:
        balance = empty_like(balance).copy_(balance)
    given = LossCall(readable(call.targets), readable(call.anchors), balance, call.options)
    results = function.apply(kernels, given, *tensors)
    if balance is not call.balance:
        call.balance.copy_(balance)
    return results


def allocate_outputs(call: LossCall, terms: Sequence[int], cells: int) -> LossOutputs:
    per_cell, per_pair, per_level = terms
    levels, pairs = call.anchors.shape[0], call.anchors.shape[1] * call.targets.shape[0]
    size, like = per_cell * cells + levels * (per_pair * pairs + per_level), call.balance
    return LossOutputs(empty(like, (1,)), empty(like, (3,)), empty(like, (size,), torch.uint8))


def cells_of(predictions: Sequence[Tensor]) -> int:
    return sum(logits.numel() // logits.shape[4] for logits in predictions)


def fill_outputs(kernel: Callable[..., None], source: Any, call: LossCall, outputs: LossOutputs) -> None:
    """`source` is the logits or the head."""
    problem = source, call.targets, call.anchors, kernel_settings(call.options), outputs.workspace
    launch_checked(kernel, call.targets, *problem, call.balance, outputs.loss, outputs.parts)


def run_backward(
    kernels: DetectionKernels | None,
    grad_loss: Tensor,
    workspace: Tensor,
    predictions: Sequence[Tensor],
    targets: Tensor,
    anchors: Tensor,
    *options: Any,
) -> list[Tensor]:
    """The gradients are contiguous whatever the strides of the logits, as PyTorch's are."""
    results = [empty(logits, logits.shape) for logits in predictions]
    if kernels is not None:
        problem = predictions, targets, anchors, kernel_settings(LossOptions(*options)), workspace
        launch(kernels.loss_backward, workspace.device, *problem, grad_loss, results)
    return results


def keep(ctx: Any, call: LossCall, outputs: LossOutputs, tensors: Sequence[Tensor]) -> None:
    """Save what both losses need for backward. Call it before autobalancing updates `call.balance`.

    The caller may overwrite the targets, anchors and balance before backward, as upstream's `val.py` does.
    The backward kernels read only their shapes, but the reference needs their values, so they are copied.
    """
    if any(ctx.needs_input_grad):
        save(ctx, outputs.workspace, *tensors)
        given = [call.targets, call.anchors, call.balance]
        targets, anchors, balance = copies = [empty_like(tensor) for tensor in given]
        foreach_copy_(copies, given)  # one launch
        ctx.call = LossCall(targets, anchors, balance, call.options)
    ctx.set_materialize_grads(False)


def reference_backward(
    loss_of: Callable[..., Any], tensors: Sequence[Tensor], call: LossCall, grad_loss: Tensor
) -> list[Tensor | None]:
    """The gradients of `tensors`, through the reference `loss_of(tensors, *call)`."""
    call = call._replace(options=call.options._replace(autobalance_level=-1))
    needs = [tensor.requires_grad for tensor in tensors]
    return list(reference_gradients(lambda *inputs: loss_of(inputs, *call)[0], tensors, [grad_loss], needs))


def gradients(ctx: Any, backward: Callable[..., Any] | None, grad_loss: Tensor | None) -> list[Tensor | None]:
    """The gradients of the logits, from the `backward` kernel or, without one, from the reference."""
    workspace, *predictions = saved(ctx)
    if grad_loss is None:
        return [None] * len(predictions)
    if backward is None:
        return reference_backward(reference.detection_loss, predictions, ctx.call, grad_loss)
    return backward(grad_loss, workspace, predictions, ctx.call.targets, ctx.call.anchors, *ctx.call.options)


class DetectionLoss(torch.autograd.Function):
    """Keeps the logits and the workspace."""

    @staticmethod
    def forward(
        ctx: Any, kernels: DetectionKernels, call: LossCall, *predictions: Tensor
    ) -> tuple[Tensor, Tensor]:
        outputs = allocate_outputs(call, kernels.loss_workspace_terms(), cells_of(predictions))
        keep(ctx, call, outputs, predictions)
        fill_outputs(kernels.loss_forward, predictions, call, outputs)
        ctx.run_backward = functools.partial(run_backward, kernels)
        ctx.mark_non_differentiable(outputs.parts)
        return outputs.loss, outputs.parts

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        return (
            None,
            None,
            *gradients(ctx, None if needs_reference(grad_loss) else ctx.run_backward, grad_loss),
        )


def _sample(device: torch.device) -> list[Tensor]:
    levels = [(4 * sample_values(device, 2, 3, size, size + 1, 8) - 2).requires_grad_() for size in (6, 3)]
    loss, parts = detection_loss(levels, *sample_targets(device))
    return [*with_gradients(loss, *levels), parts]


OP: Op[DetectionKernels] = Op("detection_loss", loading.cuda, _sample)
