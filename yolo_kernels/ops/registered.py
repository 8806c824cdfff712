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

from ..kernels.arguments import MatchRule
from ..kernels.interfaces import DetectionKernels, LayerKernels
from ..reference.batch_norm_act import ACTIVATIONS
from ..reference.detection_loss import LossOptions
from ..runtime.dispatch import KERNEL_DTYPES, Op
from ..runtime.normalization import NormActArgs, empty_sums
from ..runtime.pooling import empty_positions
from . import pool as pool_op
from .batch_norm_act import gradients as norm_act_gradients
from .batch_norm_act import keep as keep_for_norm_act
from .batch_norm_act import run_backward as run_norm_act_backward
from .batch_norm_act import run_forward as run_norm_act_forward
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


def _norm_act_args(residual: Tensor | None, *arguments: Any) -> NormActArgs:
    weight, bias, mean, variance, eps, activation, slope, training = arguments
    return NormActArgs(
        mean, variance, weight, bias, training, 0.0, eps, ACTIVATIONS[activation], slope, residual
    )


def _norm_act(kernels: LayerKernels | None, x: Tensor, *arguments: Any) -> Any:
    """The output and, in training, the batch's mean and biased variance."""
    args = _norm_act_args(*arguments)
    out, *statistics, _ = run_norm_act_forward(kernels, x, args)
    return out, *(statistics if args.training else (vector.zero_() for vector in empty_sums(x)))


def _keep_for_norm_act(ctx: Any, inputs: Any, output: Any) -> None:
    (x, *arguments), (_, *statistics) = inputs, output
    args = _norm_act_args(*arguments)
    keep_for_norm_act(ctx, x, args, *(statistics if args.training else (args.running_mean, args.running_var)))
    ctx.mark_non_differentiable(*statistics)


def _differentiate_norm_act(ctx: Any, grad_out: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    def backward(x: Tensor, grad_out: Tensor, args: NormActArgs) -> Any:
        norm = args.for_kernels(args.weight, args.bias, args.running_mean, args.running_var)
        return batch_norm_act_backward(x, grad_out, *norm, args.training)

    return *norm_act_gradients(ctx, _unless_create_graph(backward), grad_out), *(None,) * 6


_NORM = (
    "Tensor? weight, Tensor? bias, Tensor? mean, Tensor? variance, float eps, int activation, "
    "float negative_slope, bool training) -> (Tensor, Tensor, Tensor)"
)
batch_norm_act = _register("batch_norm_act", f"(Tensor x, Tensor? residual, {_NORM}", _norm_act)
batch_norm_act_backward = _register(
    "batch_norm_act_backward",
    f"(Tensor x, Tensor grad_out, {_NORM}",
    lambda kernels, x, grad_out, *norm: run_norm_act_backward(
        kernels, x, grad_out, _norm_act_args(None, *norm)
    ),
)
batch_norm_act.register_autograd(_differentiate_norm_act, setup_context=_keep_for_norm_act)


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
