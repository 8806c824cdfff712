// The arguments of the CPU's convolutions in training. See kernels/convolver.py for what they mean.
// All maps are float32 and channels-last.
#pragma once

#include "convolution.h"

namespace yk {

struct Statistics {
  int64_t channels;
  Normalization norm;
  std::optional<RunningStatistics> running;
};

struct Incoming {
  Tensor x, grad_out;
  Normalization norm;
  Tensor grad_weight, grad_bias;
  int64_t count;
};

// What to fill for an operand: nothing without a `gradient`, and its norm's gradients only if they are given.
struct Outgoing {
  Tensor gradient, addend, grad_weight, grad_bias;
};

}  // namespace yk
