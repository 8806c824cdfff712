"""One level's 1 x 1 convolution, and the contiguous logits that Detect makes of it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.allocation import contiguous, empty
from ...ops.batch_norm_act import OP
from ...ops.conv_bn_act import conv_bn_act
from ...plan.bind import autocast_dtype, runs_on_cpu_kernels
from ...reference.head_loss import by_anchor
from ...runtime.dispatch import needs_gradient
from ...runtime.higher_order import needs_reference, reference_gradients
from ...runtime.layout import empty_map
from ...runtime.saving import save, saved

_LEAST_CELLS = 512  # in a smaller batch of maps, the sparse backward pass saves less than its host time


def _suits_cpu_kernels(x: Tensor) -> bool:
    is_large = x.numel() >= _LEAST_CELLS * x.shape[1]
    return (
        x.is_cpu
        and is_large
        and x.is_contiguous(memory_format=torch.channels_last)
        and runs_on_cpu_kernels(x)
    )


def convolve(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if _suits_cpu_kernels(x) and not needs_gradient(x, weight, bias):
        return conv_bn_act(x, weight, bias=bias, act="none")
    return F.conv2d(x, weight, bias)


def contiguous_logits(x: Tensor, weight: Tensor, bias: Tensor, anchors: int) -> Tensor:
    """(batch, anchors, height, width, 5 + classes)."""
    if _suits_cpu_kernels(x) and needs_gradient(x, weight, bias):
        if dtype := autocast_dtype(x):
            x, weight, bias = x.to(dtype), weight.to(dtype), bias.to(dtype)
        return SparseBackward.apply(x, weight, bias, anchors)
    return _permuted(convolve(x, weight, bias), anchors)


def _permuted(out: Tensor, anchors: int) -> Tensor:
    if out.is_contiguous():
        view = by_anchor(out, anchors)
    else:
        # The same view. Splitting the channels while they are last makes autograd rebuild the gradient
        # channels-last too, so both copies move whole rows and neither transposes.
        view = out.permute(0, 2, 3, 1).unflatten(3, (anchors, -1)).permute(0, 3, 1, 2, 4)
    return view.clone(memory_format=torch.contiguous_format)


class SparseBackward(torch.autograd.Function):
    """Its backward kernel skips the logits that have no gradient, as most have under a detection loss."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, anchors: int) -> Tensor:
        save(ctx, x, weight, bias)
        ctx.kernels = OP.select(x).cpu_conv
        return _permuted(convolve(x, weight, bias), anchors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = saved(ctx)
        if ctx.kernels is None or needs_reference(grad):
            return reference_gradients(
                lambda *inputs: _permuted(F.conv2d(*inputs), grad.shape[1]),
                (x, weight, bias),
                [grad],
                ctx.needs_input_grad,
            )
        needs_x, needs_weight, *_ = ctx.needs_input_grad
        x = x.contiguous(memory_format=torch.channels_last)  # a saved-tensor hook may have changed it
        grad_x = empty_map(x, x.shape[1], channels_last=True) if needs_x else None
        grad_weight = empty(weight, weight.shape, torch.float32) if needs_weight else None
        grad_bias = empty(bias, bias.shape, torch.float32)
        given = x, contiguous(weight.float()), contiguous(grad.to(x.dtype))
        ctx.kernels.sparse_head_gradients(*given, grad_x, grad_weight, grad_bias)
        return grad_x, grad_weight, grad_bias, None
