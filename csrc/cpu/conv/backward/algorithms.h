// The algorithms of the backward pass, a file each. The arguments are `convolution_gradients`'s.
// All the maps of a call have one dtype. `grad_weight` is float32, whatever the weight is.
#pragma once

#include "convolution.h"

namespace yk::YK_ISA {

void dense_gradients(const std::vector<Operand>&, const Tensor& weight, const Geometry&,
                     const std::vector<OutputGrad>&, const std::vector<InputGrad>&,
                     const Tensor& grad_weight);

void depthwise_gradients(const std::vector<Operand>&, const Tensor& weight, const Geometry&,
                         const OutputGrad&, const std::vector<InputGrad>&, const Tensor& grad_weight);

// For one output group. `grad_weight` is that group's part of the weight's gradient.
void stem_wgrad(const std::vector<Operand>&, const Geometry&, const OutputGrad&, const Tensor& grad_weight);

}  // namespace yk::YK_ISA
