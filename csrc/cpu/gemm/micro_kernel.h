// The micro-kernel under every matrix product on the CPU. It keeps a tile of sums in registers.
//
// The left matrix is read where it lies, through one pointer per row. In a convolution its rows are pixels or
// Winograd tiles. The right matrix, the weights, is packed: a *column* is one register of output channels,
// and a *panel* is the few columns of one tile, stored as (depth, column). All offsets are in bytes.
#pragma once

#include "cpu/gemm/prefetcher.h"
#include "cpu/gemm/traits.h"

namespace yk::YK_ISA {

YK_INLINE const void* offset_by(const void* address, int64_t bytes) {
  return static_cast<const char*>(address) + bytes;
}

// The size of the inputs of one multiply-add.
template <class Traits>
constexpr int64_t kStepBytes = Traits::kDepth * sizeof(typename Traits::Input);

// The multiply-adds along the depth per advance of the prefetcher, so that one comes about every 12 cycles.
constexpr int step_depth(int columns) { return columns > 2 ? 1 : 4 / columns; }

// sums[row][column] += left[row][k] . panel[k][column] for each k < depth, in order. A k stands for
// Traits::kDepth inputs, and those of consecutive k are `left_step` apart. Odd steps go to `odd_sums`, where
// the loop is unrolled. That may be `sums` itself.
template <class Traits, int Rows, int Columns>
YK_INLINE void accumulate(typename Traits::Accumulator (&sums)[Rows][Columns],
                          typename Traits::Accumulator (&odd_sums)[Rows][Columns], const void* const* left,
                          const void* panel, int64_t depth, Prefetcher& prefetcher,
                          int64_t left_step = kStepBytes<Traits>) {
  using Weights = typename Traits::Weights;
  auto step = [&](auto& sums, int64_t k) YK_LAMBDA {
    Weights weights[Columns];
#pragma GCC unroll 4
    for (int column = 0; column < Columns; ++column)
      weights[column] =
          load_lanes<Weights>(offset_by(panel, (k * Columns + column) * sizeof(Weights)), kLanes);
#pragma GCC unroll 12
    for (int row = 0; row < Rows; ++row) {
      const auto* const inputs =
          static_cast<const typename Traits::Input*>(offset_by(left[row], k * left_step));
#pragma GCC unroll 4
      for (int column = 0; column < Columns; ++column)
        sums[row][column] = Traits::multiply_add(sums[row][column], inputs, weights[column]);
#ifdef __aarch64__
      asm volatile("");  // GCC would load all the rows first, and spill sums to make room
#endif
    }
  };
  constexpr int kUnrolled = step_depth(Columns);
  int64_t k = 0;
  for (; k + kUnrolled <= depth; k += kUnrolled) {
    prefetcher.advance();
    unrolled<kUnrolled>([&](auto i) YK_LAMBDA { step(i % 2 ? odd_sums : sums, k + i); });
  }
  for (; kUnrolled > 1 && k < depth; ++k) step(sums, k);
}

}  // namespace yk::YK_ISA
