"""The activations that follow BatchNorm, with PyTorch's choices at the kinks. NaN passes through each."""

import triton
import triton.language as tl


@triton.jit
def _sigmoid(z):
    """Five instructions, where `tl.sigmoid` guards its exponential and its division with six more."""
    root = tl.rsqrt(1 + tl.exp2(z * -1.4426950408889634))
    return root * root


@triton.jit
def activate(z, negative_slope, ACT: tl.constexpr):
    if ACT == "silu":
        z = z * _sigmoid(z)
    elif ACT == "relu":
        z = tl.where(z < 0, 0.0, z)
    elif ACT == "leaky_relu":
        z = tl.where(z > 0, z, z * negative_slope)
    elif ACT == "hardswish":
        z = z * tl.minimum(tl.maximum(z + 3, 0.0), 6.0) * (1 / 6)
    return z


@triton.jit
def activate_backward(z, gradient, negative_slope, ACT: tl.constexpr):
    """The gradient at the input `z`, from the gradient at the output."""
    if ACT == "silu":
        sigmoid = _sigmoid(z)
        gradient = gradient * sigmoid * (1 + z * (1 - sigmoid))
    elif ACT == "relu":
        gradient = tl.where(z <= 0, 0.0, gradient)
    elif ACT == "leaky_relu":
        gradient = tl.where(z > 0, gradient, gradient * negative_slope)
    elif ACT == "hardswish":
        gradient = tl.where(z <= -3, 0.0, tl.where(z >= 3, gradient, gradient * (z * (1 / 3) + 0.5)))
    return gradient
