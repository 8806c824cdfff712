// Which activation follows a BatchNorm.
#pragma once

namespace yk {

// In the order of ACTIVATIONS in reference/batch_norm_act.py.
enum class ActivationKind { none, silu, relu, leaky_relu, hardswish, mish, relu6, gelu, gelu_tanh };

struct Activation {
  ActivationKind kind;
  float negative_slope;
};

}  // namespace yk
