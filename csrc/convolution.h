// The arguments of the CPU's float32 convolutions. See kernels/convolver.py for what they mean.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "normalization.h"

namespace yk {

// Heights, then widths. There are no groups and no dilation.
struct Geometry {
  std::array<int, 2> kernel, stride, padding;

  bool is_square(int size, int step) const {
    return kernel == std::array{size, size} && stride == std::array{step, step};
  }
  bool is_pointwise() const { return is_square(1, 1) && padding == std::array{0, 0}; }
};

// All but the first are Winograd's, for one kernel and stride each, and name the side of an output tile.
enum class Algorithm {
  direct,
  tiles_of_2,          // 3 x 3
  tiles_of_4,          // 3 x 3
  strided_tiles_of_4,  // 3 x 3, stride 2
  folded_tiles_of_4,   // 6 x 6, stride 2: a 3 x 3 over squares of four pixels
};

// `x` may have any strides, and is read in place if it is channels-last. With a `norm`, it must be.
struct Operand {
  Tensor x;
  std::optional<Normalization> norm;
  int scale;
};

// `out` and the optional `residual` are channels-last, and overlap no operand.
struct Result {
  Tensor out;
  Normalization norm;
  Tensor residual;
};

// How many output channels each result has.
using Shares = std::vector<int64_t>;

}  // namespace yk
