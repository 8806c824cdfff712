"""The ops as `torch.ops.yolo_kernels.*`, which is how `torch.compile` sees them.

Eager calls bypass these, since the dispatcher would double their host time. Each takes checked arguments and
changes none of them. Its fake allocates the outputs, and the op itself calls the fake and then the kernels.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from ..kernels.arguments import MatchRule, Normalization, RunningStatistics
from ..kernels.devices import launch
from ..reference.build_targets import Matches, allocate_matches
from ..runtime.dispatch import KERNEL_DTYPES, Op
from ..runtime.layout import conform, empty_map, prefers_channels_last
from .build_targets import fill_matches
from .detection_loss import cells_of, empty_workspace, fill_loss
from .pool import empty_positions


def _kernels(op: str, tensor: Tensor) -> Any:
    """Also for a fake tensor, whose outputs' sizes may be the kernels' to say."""
    kernels = Op.registry[op].chosen_kernels(tensor.device) if tensor.dtype in KERNEL_DTYPES else None
    if kernels is None:
        raise RuntimeError(
            f"{op} has no kernel for {tensor.dtype} on {tensor.device} here: call it through `ops`"
        )
    return kernels


def _register(name: str, allocate: Callable[..., Any], fill: Callable[..., None]) -> Any:
    """An op with `allocate`'s signature, which returns what that allocates after `fill(outputs, ...)`."""

    def run(*arguments: Any) -> Any:
        outputs = allocate(*arguments)
        fill(outputs, *arguments)
        return outputs

    op = custom_op(
        f"yolo_kernels::{name}",
        run,
        mutates_args=(),
        schema=torch.library.infer_schema(allocate, mutates_args=()),
    )
    op.register_fake(allocate)
    return op


def _pool_outputs(x: Tensor, sizes: list[int], chained: bool) -> tuple[Tensor, Tensor]:
    out = empty_map(x, x.shape[1] * (1 + len(sizes)), prefers_channels_last(x))
    return out, empty_positions(x, len(sizes)).zero_()


def _pool(outputs: Any, x: Tensor, sizes: list[int], chained: bool) -> None:
    layout = prefers_channels_last(x)
    _kernels("pool", x).pool_forward(conform(x, layout), *outputs, layout, tuple(sizes), chained)


def _pool_gradient(
    grad_out: Tensor, positions: Tensor, layout: bool, sizes: list[int], chained: bool
) -> Tensor:
    return empty_map(grad_out, grad_out.shape[1] // (1 + len(sizes)), layout)


def _pool_backward(
    grad_x: Tensor, grad_out: Tensor, positions: Tensor, layout: bool, sizes: Any, chained: bool
) -> None:
    _kernels("pool", grad_x).pool_backward(
        conform(grad_out, layout), grad_x, positions, layout, tuple(sizes), chained
    )


def _keep_for_pool(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(output[1])
    ctx.settings = bool(prefers_channels_last(inputs[0])), *inputs[1:]


pool = _register("pool", _pool_outputs, _pool)
pool_backward = _register("pool_backward", _pool_gradient, _pool_backward)
pool.register_autograd(
    lambda ctx, grad_out, _: (pool_backward(grad_out, *ctx.saved_tensors, *ctx.settings), None, None),
    setup_context=_keep_for_pool,
)


def _map_and_two_sums(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    first = x.new_empty(x.shape[1], dtype=torch.float32)
    return empty_map(x, x.shape[1], prefers_channels_last(x)), first, torch.empty_like(first)


def _block_outputs(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    eps: float,
    activation: int,
    negative_slope: float,
    training: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output and, in training, the batch's mean and biased variance."""
    return _map_and_two_sums(x)


def _block(outputs: Any, x: Tensor, residual: Tensor | None, *arguments: Any) -> None:
    out, mean, variance = outputs
    norm, layout, running = Normalization(*arguments[:-1]), prefers_channels_last(x), None
    if arguments[-1]:
        norm, running = norm._replace(mean=mean, variance=variance), RunningStatistics(None, None, None, 0.0)
    else:
        torch._foreach_zero_([mean, variance])
    residual = None if residual is None else conform(residual, layout)
    _kernels("batch_norm_act", x).batch_norm_forward(conform(x, layout), residual, out, layout, norm, running)


def _block_gradients(
    x: Tensor,
    grad_out: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    eps: float,
    activation: int,
    negative_slope: float,
    training: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    return _map_and_two_sums(x)


def _block_backward(outputs: Any, x: Tensor, grad_out: Tensor, *arguments: Any) -> None:
    grad_x, *sums = outputs
    norm, layout = Normalization(*arguments[:-1]), prefers_channels_last(x)
    maps, count = (conform(x, layout), conform(grad_out, layout), grad_x), x.numel() // x.shape[1]
    _kernels("batch_norm_act", x).batch_norm_backward(*maps, layout, norm, True, *sums, count * arguments[-1])


def _keep_for_block(ctx: Any, inputs: Any, output: Any) -> None:
    x, _, weight, bias, *statistics = inputs[:6]
    ctx.save_for_backward(x, weight, bias, *(output[1:] if inputs[-1] else statistics))
    ctx.settings = inputs[6:]
    ctx.mark_non_differentiable(*output[1:])


def _differentiate_block(ctx: Any, grad_out: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    x, *per_channel = ctx.saved_tensors
    grad_x, *sums = batch_norm_act_backward(x, grad_out, *per_channel, *ctx.settings)
    gradients = grad_x, grad_out, *sums, *(None,) * 6
    return tuple(
        gradient if needed else None for gradient, needed in zip(gradients, ctx.needs_input_grad, strict=True)
    )


batch_norm_act = _register("batch_norm_act", _block_outputs, _block)
batch_norm_act_backward = _register("batch_norm_act_backward", _block_gradients, _block_backward)
batch_norm_act.register_autograd(_differentiate_block, setup_context=_keep_for_block)


def _matches(
    targets: Tensor,
    anchors: Tensor,
    heights: list[int],
    widths: list[int],
    images: int,
    classes: int,
    anchor_t: float,
    classic: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    indices, boxes, counts = allocate_matches(targets, anchors)
    return indices, boxes, counts


def _build_targets(
    outputs: Any, targets: Tensor, anchors: Tensor, heights: Any, widths: Any, *rule: Any
) -> None:
    grid_sizes = list(zip(heights, widths, strict=True))
    fill_matches(
        _kernels("build_targets", targets), Matches(*outputs), targets, anchors, grid_sizes, MatchRule(*rule)
    )


build_targets = _register("build_targets", _matches, _build_targets)


def _loss_outputs(
    predictions: list[Tensor],
    targets: Tensor,
    anchors: Tensor,
    balance: Tensor,
    numbers: list[float],
    choices: list[int],
    terms: list[int],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The loss, its parts, the new balance, and the workspace."""
    workspace = empty_workspace(terms, cells_of(predictions), targets, anchors).zero_()
    return balance.new_empty(1), balance.new_empty(3), balance.clone(), workspace


def _loss(outputs: Any, predictions: Any, targets: Tensor, anchors: Tensor, *rest: Any) -> None:
    _, numbers, choices, _ = rest
    loss, parts, balance, workspace = outputs
    problem = predictions, targets, anchors, (*numbers, *choices), workspace
    fill_loss(_kernels("detection_loss", predictions[0]).loss_forward, problem, balance, loss, parts)


def _loss_gradients(
    grad_loss: Tensor,
    workspace: Tensor,
    targets: Tensor,
    anchors: Tensor,
    predictions: list[Tensor],
    numbers: list[float],
    choices: list[int],
) -> list[Tensor]:
    return [torch.empty_like(logits) for logits in predictions]


def _loss_backward(
    gradients: Any, grad_loss: Tensor, workspace: Tensor, targets: Tensor, anchors: Tensor, *rest: Any
) -> None:
    predictions, numbers, choices = rest
    problem = predictions, targets, anchors, (*numbers, *choices), workspace
    launch(
        _kernels("detection_loss", predictions[0]).loss_backward,
        grad_loss.device,
        *problem,
        grad_loss,
        gradients,
    )


def _keep_for_loss(ctx: Any, inputs: Any, output: Any) -> None:
    predictions, targets, anchors, _, *ctx.settings, _ = inputs
    ctx.save_for_backward(output[3], targets, anchors, *predictions)
    ctx.mark_non_differentiable(*output[1:])


def _differentiate_loss(ctx: Any, grad_loss: Tensor, *_: Tensor) -> tuple[Any, ...]:
    workspace, targets, anchors, *predictions = ctx.saved_tensors
    gradients = detection_loss_backward(grad_loss, workspace, targets, anchors, predictions, *ctx.settings)
    return gradients, *(None,) * 6


detection_loss = _register("detection_loss", _loss_outputs, _loss)
detection_loss_backward = _register("detection_loss_backward", _loss_gradients, _loss_backward)
detection_loss.register_autograd(_differentiate_loss, setup_context=_keep_for_loss)
