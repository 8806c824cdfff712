// A small float32 matrix product for one thread, whose sums go in an order that the sizes alone fix.
//
// A panel of the right matrix is packed to fit the first-level cache, and tiles of the result stay in
// registers while they run along it. The left matrix is read in place, an element at a time.
#pragma once

#include "cpu/memory.h"
#include "cpu/vector.h"

namespace yk::YK_ISA {

// One of the steps is 1.
struct Matrix {
  const float* data;
  int64_t row_step, column_step;

  Matrix transposed() const { return {data, column_step, row_step}; }
  Matrix from(int64_t row, int64_t column) const {
    return {data + row * row_step + column * column_step, row_step, column_step};
  }
};

constexpr int kTileRows = kLanes == 16 ? 8 : 4, kTileVectors = 3, kPanelDepth = 128;

using Panel = Vector[kPanelDepth][kTileVectors];

// Zeros fill up the last register of each row.
YK_INLINE void pack(Panel& panel, Matrix right, int depth, int columns) {
  if (right.column_step == 1) {
    for (int k = 0; k < depth; ++k) {
      for_each_vector(0, columns, [&](int64_t column, int count) YK_LAMBDA {
        panel[k][column / kLanes] = load(right.from(k, column).data, count);
      });
    }
    return;
  }
  for_each_vector(0, columns, [&](int64_t column, int width) YK_LAMBDA {
    for_each_vector(0, depth, [&](int64_t k, int count) YK_LAMBDA {
      Vector square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        square[i] = i < width ? load(right.from(k, column + i).data, count) : Vector{};
      transpose<kLanes>(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) panel[k + i][column / kLanes] = square[i];
    });
  });
}

template <int Vectors>
__attribute__((noinline)) void multiply_tile(float* out, int64_t out_step, bool adds, Matrix left,
                                             const Panel& panel, int rows, int depth, int columns) {
  Vector sums[kTileRows][Vectors] = {};
  const float* lines[kTileRows];
#pragma GCC unroll 8
  for (int row = 0; row < kTileRows; ++row) {
    lines[row] = left.from(std::min(row, rows - 1), 0).data;
    for (int i = 0; i < Vectors; ++i) prefetch(out + row * out_step + i * kLanes);
  }
  for (int64_t k = 0, offset = 0; k < depth; ++k, offset += left.column_step) {
#pragma GCC unroll 8
    for (int row = 0; row < kTileRows; ++row) {
#pragma GCC unroll 4
      for (int i = 0; i < Vectors; ++i) sums[row][i] += lines[row][offset] * panel[k][i];
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < kTileRows; ++row) {
#pragma GCC unroll 4
    for (int i = 0; i < Vectors; ++i) {
      if (row >= rows) break;
      float* const to = out + row * out_step + i * kLanes;
      const int count = i < Vectors - 1 ? kLanes : columns - i * kLanes;
      store(to, adds ? sums[row][i] + load(to, count) : sums[row][i], count);
    }
  }
}

// Sets `out`, whose rows are contiguous and `out_step` apart, to left * right, or adds that to it.
inline void multiply(float* out, int64_t out_step, bool adds, Matrix left, Matrix right, int rows, int depth,
                     int columns) {
  constexpr int kWidth = kTileVectors * kLanes;
  Panel panel;
  for (int k = 0; k < depth; k += kPanelDepth) {
    for (int column = 0; column < columns; column += kWidth) {
      const int deep = std::min(kPanelDepth, depth - k), wide = std::min(kWidth, columns - column);
      const auto tile = wide > 2 * kLanes ? multiply_tile<3>
                        : wide > kLanes   ? multiply_tile<2>
                                          : multiply_tile<1>;
      pack(panel, right.from(k, column), deep, wide);
      for (int row = 0; row < rows; row += kTileRows) {
        tile(out + row * out_step + column, out_step, adds || k > 0, left.from(row, k), panel,
             std::min(kTileRows, rows - row), deep, wide);
      }
    }
  }
}

}  // namespace yk::YK_ISA
