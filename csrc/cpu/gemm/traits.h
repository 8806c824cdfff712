// What the micro-kernel, the GEMM and the packing of a panel know about a data type. Another type is another
// struct with the same members.
#pragma once

#include "cpu/vector.h"

namespace yk::YK_ISA {

struct Float32Traits {
  // An element of the left matrix in memory, a register of the packed right matrix, and a register of sums.
  using Input = float;
  using Weights = Vector;
  using Accumulator = Vector;

  // How many consecutive inputs one multiply-add takes. A bfloat16 dot product would take 2, and int8 4.
  static constexpr int kDepth = 1;

  // The tile of sums, in rows and in registers per row. It fills three quarters of the register file.
  static constexpr int kRows = 6;
#if defined(__AVX512F__) || defined(__aarch64__)
  static constexpr int kColumns = 4;
#else
  static constexpr int kColumns = 2;
#endif

  // Packing: `kDepth` rows of the right matrix, with a column in each lane, become one register.
  static YK_INLINE Weights pack(const Vector* rows) { return rows[0]; }

  // Each lane of the sums gains the dot product of `kDepth` inputs and that lane's weights.
  static YK_INLINE Accumulator multiply_add(Accumulator sums, const Input* inputs, Weights weights) {
    return sums + splat<Vector>(*inputs) * weights;
  }

  // The start of every epilogue, which works in float32.
  static YK_INLINE Vector to_float(Accumulator sums) { return sums; }
};

// Convolutions keep their maps, their Winograd transforms and their packed weights in float32.
using ConvTraits = Float32Traits;
constexpr int kPanelRows = ConvTraits::kRows, kPanelColumns = ConvTraits::kColumns;

}  // namespace yk::YK_ISA
