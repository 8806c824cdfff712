"""Detect's convolutions and the loss as one op, in which the logits never exist."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels import loading
from ..kernels.devices import launch
from ..reference.detection_loss import LossOptions
from ..reference.head_loss import head_logits
from ..runtime.checks import check_feature_map, check_first_order, check_floating
from ..runtime.dispatch import Op, is_traced, sample_values, with_gradients
from ..runtime.layout import conform, empty_map, prefers_channels_last
from ..runtime.saving import saved
from ..runtime.target_checks import INDEX_LIMIT, check_shapes, readable
from .build_targets import sample_targets
from .detection_loss import balance_tensor, detection_loss, kernel_settings, run_forward


def head_loss(
    features: Sequence[Tensor],
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    targets: Tensor,
    anchors: Tensor,
    options: LossOptions = LossOptions(),  # noqa: B008
    balance: Sequence[float] | Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`detection_loss` of the logits that one 1 x 1 convolution per level would make of `features`.

    Args:
        features: Each level's (batch, channels, height, width) input of the head.
        weights: Each level's (anchors * (5 + classes), channels, 1, 1), in any floating-point dtype.
        biases: Each level's (anchors * (5 + classes),).
        targets: As for `detection_loss`, like the other arguments, the results and the errors.
    """
    _check(features, weights, biases, targets, anchors)
    first = features[0]
    has_kernel = all(x.dtype == first.dtype for x in features) and not is_traced(weights[0])
    kernels = OP.kernels(first) if has_kernel else None
    if kernels is None:
        logits = head_logits(features, weights, biases, anchors.shape[1])
        return detection_loss(logits, targets, anchors, options, balance)
    balance = balance_tensor(balance, len(features), options, first.device)
    call = kernels, readable(targets), readable(anchors), kernel_settings(options), balance
    return HeadLoss.apply(call, *features, *(parameter.float() for parameter in (*weights, *biases)))


def _check(
    features: Sequence[Tensor],
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    targets: Tensor,
    anchors: Tensor,
) -> None:
    for name, tensors in (("features", features), ("weights", weights), ("biases", biases)):
        if not isinstance(tensors, list | tuple):
            raise TypeError(f"{name} must be a list of each level's tensor, not {type(tensors).__name__}")
        if len(tensors) != len(features):
            raise ValueError(f"there are {len(features)} levels of features, but {len(tensors)} {name}")
    check_shapes(targets, anchors, len(features), None)
    device, per_cell = targets.device, anchors.shape[1]
    for level, (x, weight, bias) in enumerate(zip(features, weights, biases, strict=True)):
        check_feature_map(f"features[{level}]", x)
        for name, tensor in (("features", x), ("weights", weight), ("biases", bias)):
            check_floating(f"{name}[{level}]", tensor, device)
        batch, channels, height, width = shape = x.shape
        if 0 in shape or batch != features[0].shape[0]:
            raise ValueError(f"features[{level}] is empty or differs in batch size: {tuple(shape)}")
        outputs = biases[0].numel()
        if outputs % per_cell or outputs < 6 * per_cell:
            raise ValueError(f"biases[0] must have {per_cell} * (5 + classes) values, not {outputs}")
        if weight.shape != (outputs, channels, 1, 1) or bias.shape != (outputs,):
            raise ValueError(
                f"weights[{level}] and biases[{level}] must be {(outputs, channels, 1, 1)} and {(outputs,)}, "
                f"not {tuple(weight.shape)} and {tuple(bias.shape)}"
            )
        if max(batch * per_cell * height * width, outputs * (channels + 1)) > INDEX_LIMIT:
            raise ValueError(f"level {level} has more than {INDEX_LIMIT} cells or weights")


def _head(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """The features, weights and biases, as the kernels read them."""
    levels = len(tensors) // 3
    parameters = [parameter.contiguous() for parameter in tensors[levels:]]
    features = [conform(x, prefers_channels_last(x)) for x in tensors[:levels]]
    return features, parameters[:levels], parameters[levels:]


class HeadLoss(torch.autograd.Function):
    """Keeps its inputs and the loss's workspace."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor, Tensor]:
        kernels, _, anchors, *_ = call
        head = _head(tensors)
        cells = anchors.shape[1] * sum(x.numel() // x.shape[1] for x in head[0])
        return run_forward(ctx, kernels.head_loss_forward, head, cells, call, *head[0], *head[1], *head[2])

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        check_first_order("head_loss")
        workspace, *tensors = saved(ctx)
        if grad_loss is None:
            return (None,) * (1 + len(tensors))
        kernels, *settings = ctx.settings
        features, weights, biases = head = _head(tensors)
        gradients = (
            [
                empty_map(x, x.shape[1], prefers_channels_last(x)) if is_needed else None
                for x, is_needed in zip(features, ctx.needs_input_grad[1:], strict=False)
            ],
            [torch.empty_like(weight) for weight in weights],
            [torch.empty_like(bias) for bias in biases],
        )
        problem = head, *settings, workspace
        scratch = workspace.new_empty(kernels.head_loss_scratch_bytes(*problem))
        launch(kernels.head_loss_backward, workspace.device, *problem, grad_loss, gradients, scratch)
        return None, *gradients[0], *gradients[1], *gradients[2]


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


OP = Op("head_loss", loading.cuda, _sample)
