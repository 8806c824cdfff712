// The BatchNorm and activation that follow a convolution. Each tensor has a value per channel, is contiguous,
// may have any floating-point dtype, and may be absent.
#pragma once

#include "math/activation.h"
#include "tensor.h"

namespace yk {

struct Normalization {
  Tensor weight, bias, mean, variance;
  float epsilon;
  ActivationKind activation;
  float negative_slope;

  Activation nonlinearity() const { return {activation, negative_slope}; }
};

struct RunningStatistics {
  Tensor mean, variance, batches;
  float momentum;
};

}  // namespace yk
