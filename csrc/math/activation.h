// Which activation follows a BatchNorm.
#pragma once

namespace yk {

enum class ActivationKind { none, silu, relu, leaky_relu, hardswish };

struct Activation {
  ActivationKind kind;
  float negative_slope;
};

}  // namespace yk
