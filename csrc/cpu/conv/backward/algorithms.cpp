// Chooses the algorithm of a backward pass.
#include "cpu/conv/backward/algorithms.h"

#include "cpu/layout.h"
#include "cpu/memory.h"
#include "kernels.h"

namespace yk::YK_ISA {

void convolution_gradients(const std::vector<Operand>& operands, const Tensor& weight,
                           const Geometry& geometry, const std::vector<OutputGrad>& output_grads,
                           const std::vector<InputGrad>& requests, const Tensor& grad_weight) {
  bool has_dgrad = false;
  for (const InputGrad& request : requests)
    has_dgrad |= bool(request.gradient), prefer_huge_pages(request.gradient);
  prefer_huge_pages(grad_weight);
  if (geometry.is_depthwise())
    return depthwise_gradients(operands, weight, geometry, output_grads[0], requests, grad_weight);

  // Winograd's method folds a 6 x 6 stem into four times the channels, which fills the lanes well enough.
  constexpr int kMostStemInputs = 4;
  if (has_dgrad || weight.shape[1] > kMostStemInputs || geometry.is_pointwise() || geometry.is_square(6, 2))
    return dense_gradients(operands, weight, geometry, output_grads, requests, grad_weight);
  int64_t first = 0;
  for (const OutputGrad& group : output_grads) {
    if (grad_weight) stem_wgrad(operands, geometry, group, narrowed(grad_weight, 0, first, group.x.shape[1]));
    first += group.x.shape[1];
  }
}

}  // namespace yk::YK_ISA
