// A whole matrix product for one thread, which packs the right matrix as it goes, in panels that fit the L1
// cache. The sizes alone fix the order of its sums.
#pragma once

#include "cpu/gemm/gemm.h"
#include "cpu/parallel.h"
#include "cpu/shuffles.h"

namespace yk::YK_ISA {

// One of the steps is 1.
template <class Element>
struct Matrix {
  const Element* data;
  int64_t row_step, column_step;

  Matrix transposed() const { return {data, column_step, row_step}; }
  const Element* at(int64_t row, int64_t column) const {
    return data + row * row_step + column * column_step;
  }
};

// Packs `depth` rows of `width` columns, as micro_kernel.h describes. Zeros fill the last column.
template <class Traits>
void pack_panel(typename Traits::Weights* panel, Matrix<float> right, int depth, int width) {
  const int columns = ceil_div(width, kLanes);
  for_each_vector(0, depth, [&](int64_t k, int rows) YK_LAMBDA {
    for_each_vector(0, width, [&](int64_t first, int lanes) YK_LAMBDA {
      Vector square[kLanes];
      const bool is_transposed = right.column_step != 1;
      unrolled<kLanes>([&](int i) YK_LAMBDA {
        square[i] = is_transposed ? (i < lanes ? load(right.at(k, first + i), rows) : Vector{})
                                  : (i < rows ? load(right.at(k + i, first), lanes) : Vector{});
      });
      if (is_transposed) transpose<kLanes>(square);
      unrolled<kLanes / Traits::kDepth>([&](int i) YK_LAMBDA {
        if (i * Traits::kDepth < rows)
          panel[(k / Traits::kDepth + i) * columns + first / kLanes] =
              Traits::pack(square + i * Traits::kDepth);
      });
    });
  });
}

// Sets `out`, whose rows are contiguous and `out_step` apart, to left x right, or adds that to it. Any gap
// between the rows may be overwritten. If Traits::kDepth is above 1, it must divide `depth`, and the rows of
// `left` must be contiguous.
template <class Traits>
void matmul(float* out, int64_t out_step, bool adds, Matrix<typename Traits::Input> left, Matrix<float> right,
            int rows, int depth, int width) {
  constexpr int kPanelDepth = 128, kBufferRows = 16 * Traits::kRows,
                kInputBytes = sizeof(typename Traits::Input);
  typename Traits::Weights panel[kPanelDepth / Traits::kDepth * Traits::kColumns];
  Prefetcher prefetcher = Prefetcher::idle();
  const EvenSplit panels = EvenSplit::at_most(ceil_div(width, kLanes), Traits::kColumns);
  for (int k = 0; k < depth; k += kPanelDepth, adds = true) {
    for (int index = 0; index < panels.parts; ++index) {
      const int first = panels.begin(index) * kLanes, columns = panels.size(index);
      const int deep = std::min(kPanelDepth, depth - k), wide = std::min(columns * kLanes, width - first);
      pack_panel<Traits>(panel, {right.at(k, first), right.row_step, right.column_step}, deep, wide);
      Gemm<Traits> gemm{1,
                        columns,
                        rows,
                        left.row_step * kInputBytes,
                        deep / Traits::kDepth,
                        left.column_step * Traits::kDepth * kInputBytes,
                        adds,
                        {left.at(0, k)},
                        {panel}};
      if (first + columns * kLanes <= out_step) {
        gemm.run(out + first, out_step, prefetcher);
        continue;
      }
      // The GEMM stores whole registers, which here would reach into the next row.
      Vector buffer[kBufferRows][Traits::kColumns];
      for (int top = 0; top < rows; top += kBufferRows) {
        gemm.rows = std::min(kBufferRows, rows - top), gemm.left[0] = left.at(top, k), gemm.adds = false;
        gemm.run(reinterpret_cast<float*>(buffer), Traits::kColumns * kLanes, prefetcher);
        for (int row = 0; row < gemm.rows; ++row) {
          for_each_vector(0, wide, [&](int64_t c, int lanes) YK_LAMBDA {
            float* const to = out + (top + row) * out_step + first + c;
            store(to, adds ? buffer[row][c / kLanes] + load(to, lanes) : buffer[row][c / kLanes], lanes);
          });
        }
      }
    }
  }
}

}  // namespace yk::YK_ISA
