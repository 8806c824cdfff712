"""Batch normalisation, an activation and a residual."""

import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS = ("none", "silu", "relu", "leaky_relu", "hardswish")


def activate(z: Tensor, act: str, negative_slope: float) -> Tensor:
    if act == "leaky_relu":
        return F.leaky_relu(z, negative_slope)
    return z if act == "none" else getattr(F, act)(z)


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
) -> Tensor:
    """With no statistics to normalise by, the block is folded: only `weight` and `bias` apply."""
    if training or running_mean is not None:
        z = F.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)
    else:
        z = x if weight is None else x * weight[:, None, None]
        z = (z if bias is None else z + bias[:, None, None]).to(x.dtype)
    if training and num_batches_tracked is not None:
        num_batches_tracked.add_(1)
    y = activate(z, act, negative_slope)
    return y if residual is None else y + residual
