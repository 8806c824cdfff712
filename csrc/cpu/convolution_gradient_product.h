// The product under both of a convolution's gradients, whose left matrix they read in either direction.
#pragma once

#include "cpu/convolution_product.h"

namespace yk::YK_ISA {

// out[row][lane] = the sum over terms and k < depth of left[term][row * row_step + k * depth_step] *
// right[term][k][lane]. The rows of `right` and `out` are `columns` registers long, with no gaps.
struct GradientProduct {
  static constexpr int kMostTerms = 16;

  int terms, columns;
  int64_t rows, row_step, depth, depth_step;
  bool adds;  // to what `out` holds
  const float *left[kMostTerms], *right[kMostTerms];

  // How often it advances the lookahead.
  int64_t steps() const { return ceil_div(rows, kPanelRows) * terms * (depth / step_depth(columns)); }

  void run(float* out, Lookahead&) const;
};

}  // namespace yk::YK_ISA
