"""IoU, GIoU, DIoU and CIoU of paired boxes."""

from typing import Any

import torch
from torch import Tensor

from ..kernels import loading
from ..kernels.allocation import contiguous, empty
from ..kernels.devices import launch
from ..kernels.interfaces import DetectionKernels
from ..reference import box_iou as reference
from ..runtime.checks import ArgumentError, check_floating, index_of
from ..runtime.dispatch import Op, is_recorded, sample_values, with_gradients
from ..runtime.higher_order import needs_reference, reference_gradients
from ..runtime.saving import save, saved


def box_iou(a: Tensor, b: Tensor, kind: str = "ciou", fmt: str = "xywh") -> Tensor:
    """The overlap of each box in `a` with its partner in `b`: (..., 4) and (..., 4) broadcast to (...).

    `kind` is "iou", "giou", "diou" or "ciou", and `fmt` is "xywh" (centre and size) or "xyxy" (corners).
    The result is differentiable in both arguments, and stays finite when a box collapses.
    """
    settings = index_of("kind", kind, reference.KINDS), index_of("fmt", fmt, reference.FORMATS)
    check_floating("a", a)
    check_floating("b", b, a.device)
    if a.shape[-1:] != (4,) or b.shape[-1:] != (4,):
        raise ArgumentError(f"boxes must be (..., 4), not {tuple(a.shape)} and {tuple(b.shape)}")
    if a.shape != b.shape:
        a, b = torch.broadcast_tensors(a, b)
    if a.dtype != b.dtype:
        dtype = torch.promote_types(a.dtype, b.dtype)
        a, b = a.to(dtype), b.to(dtype)
    kernels = OP.kernels(a)
    if kernels is None or is_recorded(b):
        return reference.box_iou(a, b, kind, fmt)
    return BoxIou.apply(contiguous(a), contiguous(b), kernels, settings)


class BoxIou(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, kernels: DetectionKernels, settings: tuple[int, int]
    ) -> Tensor:
        iou = empty(a, a.shape[:-1])
        launch(kernels.box_iou_forward, a.device, a.view(-1, 4), b.view(-1, 4), iou.view(-1), *settings)
        save(ctx, a, b)
        ctx.settings = kernels, settings
        return iou

    @staticmethod
    def backward(ctx: Any, grad_iou: Tensor) -> tuple[Tensor | None, ...]:
        kernels, settings = ctx.settings
        a, b = saved(ctx)
        if needs_reference(grad_iou):
            kind, fmt = settings
            inputs = a, b, reference.KINDS[kind], reference.FORMATS[fmt]
            return reference_gradients(reference.box_iou, inputs, [grad_iou], ctx.needs_input_grad)
        grad_iou = contiguous(grad_iou).view(-1)

        def gradient(first: Tensor, second: Tensor) -> Tensor:
            """With respect to `first`. Every kind of IoU is symmetric, so one kernel serves both boxes."""
            result = empty(first, first.shape)
            pairs = contiguous(first).view(-1, 4), contiguous(second).view(-1, 4)
            launch(kernels.box_iou_backward, first.device, *pairs, grad_iou, result.view(-1, 4), *settings)
            return result

        needs_a, needs_b, _, _ = ctx.needs_input_grad
        return gradient(a, b) if needs_a else None, gradient(b, a) if needs_b else None, None, None


def _sample(device: torch.device) -> list[Tensor]:
    a, b = boxes = (sample_values(device, 2, 300, 4) + 0.1).requires_grad_()
    return with_gradients(box_iou(a, b), boxes)


OP: Op[DetectionKernels] = Op("box_iou", loading.cuda, _sample)
