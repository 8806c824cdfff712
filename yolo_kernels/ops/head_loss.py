"""Detect's convolutions and the loss as one op, in which the logits never exist."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import loading
from ..kernels.allocation import contiguous, empty, empty_like
from ..kernels.devices import launch
from ..kernels.interfaces import DetectionKernels
from ..reference import head_loss as reference
from ..reference.detection_loss import LossOptions
from ..runtime.checks import (
    ArgumentError,
    ArgumentTypeError,
    check_anchors,
    check_feature_map,
    check_floating,
)
from ..runtime.dispatch import Op, is_recorded, sample_values, with_gradients
from ..runtime.higher_order import needs_reference
from ..runtime.layout import conform, empty_map, prefers_channels_last
from ..runtime.saving import saved
from ..runtime.target_checks import INDEX_LIMIT
from .build_targets import sample_targets
from .detection_loss import (
    Balance,
    LossCall,
    allocate_outputs,
    apply_loss,
    checked_call,
    detection_loss,
    fill_outputs,
    keep,
    kernel_settings,
    reference_backward,
    suits_kernels,
)


class _Head(NamedTuple):
    """Each level's input, weight and bias, or their gradients."""

    features: Sequence[Any]
    weights: Sequence[Tensor]
    biases: Sequence[Tensor]

    @classmethod
    def of(cls, tensors: Sequence[Tensor]) -> "_Head":
        """From the Function's flat arguments, in layouts that the kernels read."""
        levels = len(tensors) // 3
        parameters = [contiguous(parameter) for parameter in tensors[levels:]]
        features = [conform(x, prefers_channels_last(x)) for x in tensors[:levels]]
        return cls(features, parameters[:levels], parameters[levels:])


def head_loss(
    features: Sequence[Tensor],
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    targets: Tensor,
    anchors: Tensor,
    options: LossOptions = LossOptions(),  # noqa: B008
    balance: Balance = None,
) -> tuple[Tensor, Tensor]:
    """`detection_loss` of the logits that one 1 x 1 convolution per level would make of `features`.

    Args:
        features: Each level's (batch, channels, height, width) input of the head.
        weights: Each level's (anchors * (5 + classes), channels, 1, 1), in any floating-point dtype.
        biases: Each level's (anchors * (5 + classes),).
        targets: As for `detection_loss`, like the other arguments, the results and the errors.
    """
    _check(_Head(features, weights, biases), anchors)
    call, first = checked_call(targets, anchors, balance, options), features[0]
    has_kernel = all(x.dtype == first.dtype for x in features) and not is_recorded(weights[0])
    kernels = OP.kernels(first) if has_kernel and suits_kernels(call) else None
    if kernels is None:
        logits = reference.head_logits(features, weights, biases, anchors.shape[1])
        return detection_loss(logits, targets, anchors, options, call.balance)
    parameters = [parameter.float() for parameter in (*weights, *biases)]
    return apply_loss(HeadLoss, kernels, call, [*features, *parameters])


def _check(head: _Head, anchors: Tensor) -> None:
    features, weights, biases = head
    for name, tensors in zip(("features", "weights", "biases"), head, strict=True):
        if not isinstance(tensors, (list, tuple)):
            raise ArgumentTypeError(
                f"{name} must be a list of each level's tensor, not {type(tensors).__name__}"
            )
        if len(tensors) != len(features):
            raise ArgumentError(f"there are {len(features)} levels of features, but {len(tensors)} {name}")
    check_anchors(anchors, len(features), None)
    device, per_cell = anchors.device, anchors.shape[1]
    for level, (x, weight, bias) in enumerate(zip(features, weights, biases, strict=True)):
        check_feature_map(f"features[{level}]", x)
        for name, tensor in (("features", x), ("weights", weight), ("biases", bias)):
            check_floating(f"{name}[{level}]", tensor, device)
        batch, channels, height, width = shape = x.shape
        if 0 in shape or batch != features[0].shape[0]:
            raise ArgumentError(f"features[{level}] is empty or differs in batch size: {tuple(shape)}")
        outputs = biases[0].numel()
        if outputs % per_cell or outputs < 6 * per_cell:
            raise ArgumentError(f"biases[0] must have {per_cell} * (5 + classes) values, not {outputs}")
        if weight.shape != (outputs, channels, 1, 1) or bias.shape != (outputs,):
            raise ArgumentError(
                f"weights[{level}] and biases[{level}] must be {(outputs, channels, 1, 1)} and {(outputs,)}, "
                f"not {tuple(weight.shape)} and {tuple(bias.shape)}"
            )
        if max(batch * per_cell * height * width, outputs * (channels + 1)) > INDEX_LIMIT:
            raise ArgumentError(f"level {level} has more than {INDEX_LIMIT} cells or weights")


def _reference(tensors: Sequence[Tensor], *call: Any) -> tuple[Tensor, Tensor]:
    """With float32 logits, as in the kernels."""
    wide, levels = [tensor.float() for tensor in tensors], len(tensors) // 3
    return reference.head_loss(wide[:levels], wide[levels:-levels], wide[-levels:], *call)


class HeadLoss(torch.autograd.Function):
    """Keeps its inputs and the loss's workspace."""

    @staticmethod
    def forward(
        ctx: Any, kernels: DetectionKernels, call: LossCall, *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        head = _Head.of(tensors)
        cells = call.anchors.shape[1] * sum(x.numel() // x.shape[1] for x in head.features)
        outputs = allocate_outputs(call, kernels.loss_workspace_terms(), cells)
        keep(ctx, call, outputs, tensors)
        fill_outputs(kernels.head_loss_forward, head, call, outputs)
        ctx.kernels = kernels
        ctx.mark_non_differentiable(outputs.parts)
        return outputs.loss, outputs.parts

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        workspace, *tensors = saved(ctx)
        if grad_loss is None:
            return (None,) * (2 + len(tensors))
        if needs_reference(grad_loss):
            return None, None, *reference_backward(_reference, tensors, ctx.call, grad_loss)
        kernels, call, head = ctx.kernels, ctx.call, _Head.of(tensors)
        gradients = _Head(
            [
                empty_map(x, x.shape[1], prefers_channels_last(x)) if is_needed else None
                for x, is_needed in zip(head.features, ctx.needs_input_grad[2:], strict=False)
            ],
            [empty_like(weight) for weight in head.weights],
            [empty_like(bias) for bias in head.biases],
        )
        problem = head, call.targets, call.anchors, kernel_settings(call.options), workspace
        scratch = empty(workspace, (kernels.head_loss_scratch_bytes(*problem),))
        launch(kernels.head_loss_backward, workspace.device, *problem, grad_loss, gradients, scratch)
        return None, None, *gradients.features, *gradients.weights, *gradients.biases


def _sample(device: torch.device) -> list[Tensor]:
    """Each layout has kernels of its own. The reference gets float64, as cuDNN may round float32 to TF32."""
    dtype = torch.float64 if OP.chosen_kernels(device) is None else torch.float16
    weights = [(sample_values(device, 24, channels, 1, 1) - 0.5).requires_grad_() for channels in (16, 40)]
    biases = [(sample_values(device, 24) - level).requires_grad_() for level in range(2)]
    results = []
    for layout in (torch.contiguous_format, torch.channels_last):
        maps = [
            sample_values(device, 2, *shape).half().requires_grad_() for shape in ((16, 6, 7), (40, 3, 4))
        ]
        features = [x.to(dtype).contiguous(memory_format=layout) for x in maps]
        loss, parts = head_loss(features, weights, biases, *sample_targets(device))
        results += [*with_gradients(20 * loss.float(), *maps, *weights, *biases), parts.float()]
    return results


OP: Op[DetectionKernels] = Op("head_loss", loading.cuda, _sample)
