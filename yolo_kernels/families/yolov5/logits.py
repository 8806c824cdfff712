"""One level's 1 x 1 convolution, and the contiguous logits that Detect makes of it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels import loading
from ...kernels.precision import cpu_precision
from ...ops.conv_bn_act import conv_bn_act
from ...plan.bind import autocast_dtype, runs_on_cpu_kernels
from ...reference.head_loss import by_anchor
from ...runtime.dispatch import needs_gradient
from ...runtime.higher_order import needs_reference, reference_gradients
from ...runtime.saving import save, saved

_OBJECTNESS = 4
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
    """A detection loss gives a gradient to every cell's objectness, but to the other logits of matches alone.

    So dgrad and wgrad are a thin GEMM over all cells, plus a full one over the few cells that have more. We
    find those by reading the gradient, so any loss gets the right result.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, anchors: int) -> Tensor:
        save(ctx, x, weight, bias)
        return _permuted(convolve(x, weight, bias), anchors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = saved(ctx)
        batch, anchors, height, width, outputs = grad.shape
        if needs_reference(grad):
            return reference_gradients(
                lambda *inputs: _permuted(F.conv2d(*inputs), anchors),
                (x, weight, bias),
                [grad],
                ctx.needs_input_grad,
            )
        dtype = cpu_precision(loading.cpu().cpu_conv, x.dtype)
        by_cell = grad.contiguous().flatten(2, 3).transpose(1, 2)  # (batch, cells, anchors, outputs)
        is_set = by_cell.bool().view(torch.uint8)  # short rows of bytes reduce ten times as fast as floats
        is_set[..., _OBJECTNESS] = 0
        image, cell = is_set.amax(3).amax(2).nonzero().unbind(1)
        chosen, rest = image * (height * width) + cell, by_cell[image, cell].to(dtype)
        rest[..., _OBJECTNESS] = 0
        rest, objectness = rest.flatten(1), by_cell[..., _OBJECTNESS].flatten(0, 1).to(dtype)

        pixels, matrix = x.permute(0, 2, 3, 1).flatten(0, 2).to(dtype), weight.flatten(1).to(dtype)
        thin = slice(_OBJECTNESS, None, outputs)
        grad_x = grad_weight = None
        with torch.autocast("cpu", enabled=False):
            if ctx.needs_input_grad[0]:
                grad_x = (objectness @ matrix[thin]).index_add_(0, chosen, rest @ matrix)
                grad_x = grad_x.view(batch, height, width, -1).permute(0, 3, 1, 2)
            if ctx.needs_input_grad[1]:
                grad_weight = rest.T @ pixels[chosen]
                grad_weight[thin] = objectness.T @ pixels
                grad_weight = grad_weight.view(weight.shape)
        grad_bias = rest.sum(0)
        grad_bias[thin] = objectness.sum(0)
        return grad_x, grad_weight, grad_bias, None
