// The arguments of the CPU's convolutions. kernels/convolver.py has the same records, and says what their
// fields mean. Each map is float32 or bfloat16, and channels-last unless a comment says otherwise.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "normalization.h"

namespace yk {

// Each pair is a height and a width. There is no dilation, and `groups` is 1 or the number of channels.
struct Geometry {
  std::array<int, 2> kernel, stride, padding;
  int groups = 1;

  bool is_square(int size, int step) const {
    return kernel == std::array{size, size} && stride == std::array{step, step};
  }
  bool is_pointwise() const { return is_square(1, 1) && padding == std::array{0, 0}; }
  bool is_depthwise() const { return groups > 1; }
};

// "Tiles" are Winograd's algorithms. Each serves one kernel and stride, and is named after its output tile.
enum class Algorithm {
  direct,
  tiles_of_2,          // 3 x 3
  tiles_of_4,          // 3 x 3
  strided_tiles_of_4,  // 3 x 3, stride 2
  folded_tiles_of_4,   // 6 x 6, stride 2: a 3 x 3 over squares of four pixels
  depthwise,
};

// What the micro-kernel multiplies, whatever the maps' dtypes are. cpu/gemm/traits.h has a struct for each.
enum class Factors { float32, bfloat16, int16 };

// How one convolution is computed, and so how its weight is packed.
struct Strategy {
  Algorithm algorithm;
  Factors factors;

  Strategy(Algorithm algorithm = Algorithm::direct, Factors factors = Factors::float32)
      : algorithm(algorithm), factors(factors) {}
};

// Some of the input channels. `x` may have any strides if there is no `norm`.
struct Operand {
  Tensor x;
  std::optional<Normalization> norm;
  int scale;
};

// Convolutions of one input can be merged into one. The output channels of each are then an *output group*.
using GroupWidths = std::vector<int64_t>;

// An output group in inference. `out` and the optional `residual` overlap no operand.
struct Result {
  Tensor out;
  Normalization norm;
  Tensor residual;
};

// An output group in training. Its batch statistics are taken if it has `running`.
struct OutputGroup {
  int64_t channels;
  Normalization norm;
  std::optional<RunningStatistics> running;
};

// An output group in the backward pass. The fields are those of `batch_norm_backward`, after its reduction.
struct OutputGrad {
  Tensor x, grad_out;
  Normalization norm;
  Tensor grad_weight, grad_bias;
  int64_t count;
};

// An InputGradRequest with the tensors to fill. `gradient` gets an operand's dgrad plus `addend`, and the
// other two get the gradients of the operand's `norm`. All are optional, but the others need `gradient`.
struct InputGrad {
  Tensor gradient, addend, grad_weight, grad_bias;
};

}  // namespace yk
