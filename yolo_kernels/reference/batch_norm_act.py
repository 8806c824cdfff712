"""Batch normalisation, an activation and a residual."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .synchronization import all_reduce_moments, update_running

ACTIVATIONS = ("none", "silu", "relu", "leaky_relu", "hardswish", "mish", "relu6", "gelu", "gelu_tanh")


def activate(z: Tensor, act: str, negative_slope: float) -> Tensor:
    if act == "leaky_relu":
        return F.leaky_relu(z, negative_slope)
    if act == "gelu_tanh":
        return F.gelu(z, approximate="tanh")
    return z if act == "none" else getattr(F, act)(z)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight[:, None, None]
    return x if bias is None else x + bias[:, None, None]


def batch_norm_act(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    act: str,
    negative_slope: float = 0.1,
    residual: Tensor | None = None,
    num_batches_tracked: Tensor | None = None,
    process_group: Any = None,
) -> Tensor:
    """Without `training` or running statistics nothing is normalised, and only `weight` and `bias` apply."""
    if training and process_group is not None:
        wide, count = x.double(), x.shape[0] * x.shape[2] * x.shape[3]
        own_mean = wide.sum((0, 2, 3)) / max(1, count)
        own_variance = (wide - own_mean[:, None, None]).square().sum((0, 2, 3)) / max(1, count)
        _, mean, variance = moments = all_reduce_moments(count, own_mean, own_variance, process_group)
        update_running(running_mean, running_var, moments, momentum)
        z = _affine((wide - mean[:, None, None]) * (variance[:, None, None] + eps).rsqrt(), weight, bias).to(
            x.dtype
        )
    elif training or running_mean is not None:
        z = F.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)
    else:
        z = _affine(x, weight, bias).to(x.dtype)
    if training and num_batches_tracked is not None:
        num_batches_tracked.add_(1)
    y = activate(z, act, negative_slope)
    return y if residual is None else y + residual
