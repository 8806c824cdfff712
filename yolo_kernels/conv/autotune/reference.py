"""BatchNorm in plain PyTorch, with the kernels' interface.

`AtenConv` over these is what a Triton convolution is checked against. It shares no code with the kernels, and
needs nothing compiled.
"""

import torch
from torch import Tensor

from ...kernels.arguments import Normalization, RunningStatistics
from ...reference.batch_norm_act import ACTIVATIONS, activate

_PIXELS = (0, 2, 3)


def _column(vector: Tensor | None, default: float = 0) -> Tensor | float:
    return default if vector is None else vector.float()[:, None, None]


def _inverse_deviation(norm: Normalization) -> Tensor | float:
    return 1 if norm.variance is None else (_column(norm.variance) + norm.epsilon) ** -0.5


def _standardize(x: Tensor, norm: Normalization) -> Tensor:
    return (x.float() - _column(norm.mean)) * _inverse_deviation(norm)


def _activate(standardized: Tensor, norm: Normalization) -> tuple[Tensor, Tensor]:
    """The activation's input and output."""
    z = standardized * _column(norm.weight, 1) + _column(norm.bias)
    z.requires_grad_(torch.is_grad_enabled())
    return z, activate(z, ACTIVATIONS[norm.activation], norm.negative_slope)


def batch_norm_forward(
    x: Tensor,
    residual: Tensor | None,
    out: Tensor | None,
    channels_last: bool,
    norm: Normalization,
    running: RunningStatistics | None,
) -> None:
    if running:
        assert norm.mean is not None and norm.variance is not None
        variance, mean = torch.var_mean(x.float(), _PIXELS, correction=0)
        norm.mean.copy_(mean)
        norm.variance.copy_(variance)
        count = x.numel() // len(mean)
        for average, value in (
            (running.mean, mean),
            (running.variance, variance * count / max(1, count - 1)),
        ):
            if average is not None:
                average.copy_(average.float().lerp(value, running.momentum))
        if running.batches is not None:
            running.batches.add_(1)
    if out is not None:
        _, y = _activate(_standardize(x, norm), norm)
        out.copy_(y if residual is None else y + residual)


def batch_norm_backward(
    x: Tensor,
    grad_out: Tensor,
    grad_x: Tensor | None,
    channels_last: bool,
    norm: Normalization,
    reduce: bool,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
    count: int,
) -> None:
    standardized = _standardize(x, norm)
    # These hooks hide the user's, such as activation checkpointing's, from this small graph.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        z, y = _activate(standardized, norm)
        (grad_z,) = torch.autograd.grad(y, z, grad_out.float())
    if reduce:
        assert grad_weight is not None and grad_bias is not None
        grad_weight.copy_((grad_z * standardized).sum(_PIXELS))
        grad_bias.copy_(grad_z.sum(_PIXELS))
    if grad_x is not None:
        if count:
            grad_z = grad_z - (_column(grad_bias) + standardized * _column(grad_weight)) / count
        grad_x.copy_(grad_z * _column(norm.weight, 1) * _inverse_deviation(norm))
