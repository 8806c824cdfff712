// The activations that follow BatchNorm, with PyTorch's choices at the kinks.
#pragma once

#include "math/elementary.h"

namespace yk {

enum class ActivationKind { none, silu, relu, leaky_relu, hardswish };

struct Activation {
  ActivationKind kind;
  float negative_slope;

  template <class T>
  YK_INLINE T apply(T z) const {
    if (kind == ActivationKind::silu) return z / (1.0f + exponential(-z));
    if (kind == ActivationKind::leaky_relu) return z > 0.0f ? z : z * negative_slope;
    if (kind == ActivationKind::relu) return maximum(T{}, z);
    if (kind == ActivationKind::hardswish) return z * clamp(z + 3.0f, 0.0f, 6.0f) * (1 / 6.0f);
    return z;
  }

  // The gradient at the input z, from the gradient at the output.
  template <class T>
  YK_INLINE T backward(T z, T gradient) const {
    if (kind == ActivationKind::silu) {
      const T s = sigmoid(z);
      return gradient * s * (1.0f + z * (1.0f - s));
    }
    if (kind == ActivationKind::leaky_relu) return z > 0.0f ? gradient : gradient * negative_slope;
    if (kind == ActivationKind::relu) return z <= 0.0f ? T{} : gradient;
    if (kind == ActivationKind::hardswish) {
      return z <= -3.0f ? T{} : z >= 3.0f ? gradient : gradient * (z * (1 / 3.0f) + 0.5f);
    }
    return gradient;
  }
};

}  // namespace yk
