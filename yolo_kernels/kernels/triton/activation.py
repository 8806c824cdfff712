"""The activations that follow BatchNorm, with PyTorch's choices at the kinks.

Each passes NaN on, and maps zero to zero, which the convolutions' padding relies on.
"""

import triton
import triton.language as tl


@triton.jit
def _exp(z):
    return tl.exp2(z * 1.4426950408889634)


@triton.jit
def _reciprocal(positive):
    """Two instructions. A division also guards against denormal and huge divisors, which cannot occur."""
    root = tl.rsqrt(positive)
    return root * root


@triton.jit
def _sigmoid(z):
    """Five instructions, where `tl.sigmoid` takes eleven."""
    return _reciprocal(1 + tl.exp2(z * -1.4426950408889634))


@triton.jit
def _mish_gate(z):
    """tanh(softplus(z)) and z times its derivative, from one exponential. Above 20 they are 1 and 0."""
    z = tl.where(z > 20, 20.0, z)
    power = _exp(z)
    numerator = power * (power + 2)
    inverse = _reciprocal(numerator + 2)
    return numerator * inverse, 4 * z * (power * inverse) * ((power + 1) * inverse)


@triton.jit
def _gelu_gate(z):
    return 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)


@triton.jit
def _gelu_tanh_gate(z):
    """(1 + tanh(u)) / 2 is sigmoid(2 u), where u = sqrt(2 / pi) (z + 0.044715 z^3)."""
    return _sigmoid(z * (1.5957691216057308 + 0.07135481627260025 * z * z))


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
    elif ACT == "mish":
        gate, _ = _mish_gate(z)
        z = z * gate
    elif ACT == "relu6":
        z = tl.where(z < 0, 0.0, tl.where(z > 6, 6.0, z))
    elif ACT == "gelu":
        z = z * _gelu_gate(z)
    elif ACT == "gelu_tanh":
        z = z * _gelu_tanh_gate(z)
    else:
        tl.static_assert(ACT == "none", "unknown activation")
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
    elif ACT == "mish":
        gate, slope = _mish_gate(z)
        gradient = gradient * (gate + slope)
    elif ACT == "relu6":
        gradient = tl.where((z <= 0) | (z >= 6), 0.0, gradient)
    elif ACT == "gelu":
        gradient = gradient * (_gelu_gate(z) + z * 0.3989422804014327 * _exp(-0.5 * z * z))
    elif ACT == "gelu_tanh":
        gate = _gelu_tanh_gate(z)
        gradient *= gate + gate * (1 - gate) * z * (1.5957691216057308 + 0.21406444881780073 * z * z)
    else:
        tl.static_assert(ACT == "none", "unknown activation")
    return gradient
