// A GEMM of one thread, on one packed panel. It serves Winograd's products, dgrad, wgrad and the head's loss.
#pragma once

#include "cpu/gemm/micro_kernel.h"

namespace yk::YK_ISA {

// The sum of several products of one shape: out = the sum over the terms of left[term] x right[term].
// Swapping `row_step` and `depth_step` transposes the left matrices.
template <class Traits>
struct Gemm {
  static constexpr int kMostTerms = 16;

  int terms, columns;
  int64_t rows, row_step, depth, depth_step;  // the steps are the left matrices', in bytes
  bool adds;                                  // to what `out` holds
  const void *left[kMostTerms], *right[kMostTerms];

  // How often `run` advances the prefetcher.
  int64_t steps() const { return ceil_div(rows, Traits::kRows) * terms * (depth / step_depth(columns)); }

  // Each row of `out` is `columns` whole registers, and the next starts `out_step` floats later.
  void run(float* out, int64_t out_step, Prefetcher&) const;

 private:
  template <int Rows, int Columns>
  __attribute__((noinline)) void multiply_tiles(int64_t first_row, int64_t tiles, float* out,
                                                int64_t out_step, Prefetcher& shared) const {
    const int64_t depth = this->depth, row_step = this->row_step, depth_step = this->depth_step;
    Prefetcher prefetcher = shared;  // copies stay in registers across the stores
    for (; tiles > 0; --tiles, first_row += Rows) {
      typename Traits::Accumulator sums[Rows][Columns] = {};
      for (int term = 0; term < terms; ++term) {
        const void* rows[Rows];
        unrolled<Rows>([&](int row)
                           YK_LAMBDA { rows[row] = offset_by(left[term], (first_row + row) * row_step); });
        // A narrow tile has few multiply-adds to hide address arithmetic behind, so it gains from a constant
        // step.
        if (Columns == 1 && depth_step == kStepBytes<Traits>) {
          accumulate<Traits>(sums, sums, rows, right[term], depth, prefetcher);
        } else {
          accumulate<Traits>(sums, sums, rows, right[term], depth, prefetcher, depth_step);
        }
      }
      auto write = [&](bool adds) YK_LAMBDA {
        float* to = out + first_row * out_step;
        unrolled<Rows * Columns>([&](int i) YK_LAMBDA {
          const Vector sum = Traits::to_float(sums[i / Columns][i % Columns]);
          store(to + i % Columns * kLanes, adds ? sum + load(to + i % Columns * kLanes) : sum);
          if (i % Columns == Columns - 1) to += out_step;
        });
      };
      adds ? write(true) : write(false);
    }
    shared = prefetcher;
  }
};

// The tiles have nearly the same height, since a short one leaves the multipliers idle: 13 rows are 5 + 4
// + 4.
template <class Traits>
void Gemm<Traits>::run(float* out, int64_t out_step, Prefetcher& prefetcher) const {
  const int tiles = ceil_div(rows, Traits::kRows), height = int(rows) / tiles, taller = int(rows) % tiles;
  auto multiply = [&](int size, int64_t first_row, int64_t count) {
    with_constant<Traits::kColumns>(columns, [&](auto kColumns) {
      with_constant<Traits::kRows>(size, [&](auto kRows) {
        this->template multiply_tiles<kRows, kColumns>(first_row, count, out, out_step, prefetcher);
      });
    });
  };
  if (taller) multiply(height + 1, 0, taller);
  multiply(height, taller * (height + 1), tiles - taller);
}

// These are compiled once, in gemm.cpp.
extern template struct Gemm<Float32Traits>;
#ifdef __AVX512F__
extern template struct Gemm<BFloat16Traits>;
extern template struct Gemm<Int16Traits>;
#endif

}  // namespace yk::YK_ISA
