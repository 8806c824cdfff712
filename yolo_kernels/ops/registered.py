"""The ops as `torch.ops.yolo_kernels.*`, which is how `torch.compile` sees them.

Eager calls bypass these, since the dispatcher would double their host time. Both ways share each op's code:

- `run_forward(kernels, ...)` and `run_backward(kernels, ...)` allocate their results, and fill them unless
  `kernels` is None. With None, they are the registered operator's fake.
- `keep` saves what backward needs, and `gradients` hands that to a backward kernel or to the reference.

A registered operator takes checked arguments and changes none of them. It zeroes its scratch outputs, which
kernels fill only in part, so that equal inputs give equal outputs.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..kernels.arguments import MatchRule, Normalization, RunningStatistics
from ..kernels.interfaces import DetectionKernels, LayerKernels
from ..reference.detection_loss import LossOptions
from ..runtime.dispatch import KERNEL_DTYPES, Op
from ..runtime.layout import conform, empty_map, prefers_channels_last
from ..runtime.pooling import empty_positions
from ..runtime.torch_compat import foreach_zero_
from . import pool as pool_op
from .build_targets import run_forward as match_targets
from .detection_loss import OPTION_TYPES, LossCall, LossOutputs, allocate_outputs, cells_of, fill_outputs
from .detection_loss import gradients as loss_gradients
from .detection_loss import keep as keep_for_loss
from .detection_loss import run_backward as run_loss_backward


def _register(name: str, schema: str, run: Callable[..., Any]) -> Any:
    """Register `run(kernels, ...)`, with the kernels that suit the first argument, or its first item."""
    op_name = name.removesuffix("_backward")

    def with_kernels(first: Any, *rest: Any) -> Any:
        x = first if isinstance(first, Tensor) else first[0]
        kernels = Op.registry[op_name].chosen_kernels(x.device) if x.dtype in KERNEL_DTYPES else None
        if kernels is None:
            raise RuntimeError(
                f"{op_name} has no kernel for {x.dtype} on {x.device} here: call it through `ops`"
            )
        return run(kernels, first, *rest)

    op = torch.library.custom_op(f"yolo_kernels::{name}", with_kernels, mutates_args=(), schema=schema)
    op.register_fake(functools.partial(run, None))
    return op


def _unless_create_graph(backward: Any) -> Any:
    """What to give an op's `gradients`: the backward operator, or None for the reference."""
    return None if torch.is_grad_enabled() else backward


def _pool(kernels: LayerKernels | None, x: Tensor, sizes: list[int], chained: bool) -> tuple[Tensor, Tensor]:
    positions = empty_positions(x, len(sizes)).zero_()
    return pool_op.run_forward(kernels, x, sizes, chained, positions), positions


pool = _register("pool", "(Tensor x, int[] sizes, bool chained) -> (Tensor, Tensor)", _pool)
pool_backward = _register(
    "pool_backward",
    "(Tensor grad_out, Tensor positions, bool channels_last, int[] sizes, bool chained) -> Tensor",
    pool_op.run_backward,
)
pool.register_autograd(
    lambda ctx, grad_out, _: (
        pool_op.gradients(ctx, _unless_create_graph(pool_backward), grad_out),
        None,
        None,
    ),
    setup_context=lambda ctx, inputs, output: pool_op.keep(ctx, output[1], *inputs),
)


def _map_and_two_sums(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    first = x.new_empty(x.shape[1], dtype=torch.float32)
    return empty_map(x, x.shape[1], prefers_channels_last(x)), first, torch.empty_like(first)


def _block(kernels: LayerKernels | None, x: Tensor, residual: Tensor | None, *arguments: Any) -> Any:
    """The output and, in training, the batch's mean and biased variance."""
    out, mean, variance = outputs = _map_and_two_sums(x)
    if kernels is None:
        return outputs
    norm, layout, running = Normalization(*arguments[:-1]), prefers_channels_last(x), None
    if arguments[-1]:
        norm, running = norm._replace(mean=mean, variance=variance), RunningStatistics(None, None, None, 0.0)
    else:
        foreach_zero_([mean, variance])
    residual = None if residual is None else conform(residual, layout)
    kernels.batch_norm_forward(conform(x, layout), residual, out, layout, norm, running)
    return outputs


def _block_backward(kernels: LayerKernels | None, x: Tensor, grad_out: Tensor, *arguments: Any) -> Any:
    grad_x, grad_weight, grad_bias = outputs = _map_and_two_sums(x)
    if kernels is None:
        return outputs
    norm, layout = Normalization(*arguments[:-1]), prefers_channels_last(x)
    maps, count = (conform(x, layout), conform(grad_out, layout), grad_x), x.numel() // x.shape[1]
    kernels.batch_norm_backward(*maps, layout, norm, True, grad_weight, grad_bias, count * arguments[-1])
    return outputs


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


_NORM = (
    "Tensor? weight, Tensor? bias, Tensor? mean, Tensor? variance, float eps, int activation, "
    "float negative_slope, bool training) -> (Tensor, Tensor, Tensor)"
)
batch_norm_act = _register("batch_norm_act", f"(Tensor x, Tensor? residual, {_NORM}", _block)
batch_norm_act_backward = _register(
    "batch_norm_act_backward", f"(Tensor x, Tensor grad_out, {_NORM}", _block_backward
)
batch_norm_act.register_autograd(_differentiate_block, setup_context=_keep_for_block)


def _build_targets(
    kernels: DetectionKernels | None, targets: Tensor, anchors: Tensor, heights: Any, widths: Any, *rule: Any
) -> tuple[Tensor, ...]:
    grid_sizes = list(zip(heights, widths, strict=True))
    return tuple(match_targets(kernels, targets, anchors, grid_sizes, MatchRule(*rule)))


build_targets = _register(
    "build_targets",
    "(Tensor targets, Tensor anchors, SymInt[] heights, SymInt[] widths, SymInt images, SymInt classes, "
    "float anchor_t, bool classic) -> (Tensor, Tensor, Tensor)",
    _build_targets,
)


def _loss(
    kernels: DetectionKernels | None,
    predictions: list[Tensor],
    targets: Tensor,
    anchors: Tensor,
    balance: Tensor,
    terms: list[int],
    *options: Any,
) -> tuple[Tensor, ...]:
    """The loss, its parts, the workspace, and the balance after autobalancing."""
    call = LossCall(targets, anchors, balance.clone(), LossOptions(*options))
    outputs = allocate_outputs(call, terms, cells_of(predictions))
    if kernels is not None:
        outputs.workspace.zero_()
        fill_outputs(kernels.loss_forward, predictions, call, outputs)
    return *outputs, call.balance


def _keep_for_loss(ctx: Any, inputs: Any, output: Any) -> None:
    predictions, targets, anchors, balance, _, *options = inputs
    loss, parts, workspace, updated = output
    call = LossCall(targets, anchors, balance, LossOptions(*options))
    keep_for_loss(ctx, call, LossOutputs(loss, parts, workspace), predictions)
    ctx.mark_non_differentiable(parts, workspace, updated)


def _differentiate_loss(ctx: Any, grad_loss: Tensor, *_: Tensor) -> tuple[Any, ...]:
    gradients = loss_gradients(ctx, _unless_create_graph(detection_loss_backward), grad_loss)
    return gradients, *(None for _ in ctx.needs_input_grad[1:])


_OPTIONS = ", ".join(
    f"{kind.__name__} {name}" for kind, name in zip(OPTION_TYPES, LossOptions._fields, strict=True)
)
detection_loss = _register(
    "detection_loss",
    f"(Tensor[] predictions, Tensor targets, Tensor anchors, Tensor balance, int[] terms, {_OPTIONS}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _loss,
)
detection_loss_backward = _register(
    "detection_loss_backward",
    f"(Tensor grad_loss, Tensor workspace, Tensor[] predictions, Tensor targets, Tensor anchors, {_OPTIONS}) "
    "-> Tensor[]",
    run_loss_backward,
)
detection_loss.register_autograd(_differentiate_loss, setup_context=_keep_for_loss)
