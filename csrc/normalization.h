// What follows a convolution. Per-channel tensors are contiguous, of any floating-point dtype, and optional.
#pragma once

#include "math/activation.h"
#include "tensor.h"

namespace yk {

struct Normalization {
  Tensor weight, bias, mean, variance;
  float epsilon;
  Activation activation;
};

struct RunningStatistics {
  Tensor mean, variance, batches;
  float momentum;
};

}  // namespace yk
