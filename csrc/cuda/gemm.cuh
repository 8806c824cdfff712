// Float32 matrix products by one block, of matrices that are given as functions, so that rows can be
// gathered.
//
// The result is a tile of 32 rows. A warp owns four of them, and a lane every 32nd column. The operands go
// through shared memory, 32 steps of the sum at a time. Every thread of the block must take part.
#pragma once

#include <cmath>

#include "cuda/launch.cuh"

namespace yk::cuda {

constexpr int kOwnRows = 4, kTileRows = kWarps * kOwnRows, kMostOwnColumns = 4;

__device__ inline int own_row(int i) { return threadIdx.x / kWarp * kOwnRows + i; }
__device__ inline int own_column(int j) { return threadIdx.x % kWarp + j * kWarp; }

struct alignas(16) Operands {
  float left[kTileRows][kWarp];
  float right[kWarp][kMostOwnColumns * kWarp + 1];  // odd, so that a column spans all the banks
};

// Which way an operand is contiguous in memory, and so which way a warp should read it.
enum class Along { depth, columns };

// sums[i][j] += left(own_row(i), k) * right(own_column(j), k) for each k below `depth`, in order.
template <Along kRight, int OwnColumns, class Left, class Right>
__device__ __forceinline__ void multiply_add(float (&sums)[kOwnRows][OwnColumns], int depth, Left left,
                                             Right right, Operands& shared) {
  const int lane = threadIdx.x % kWarp;
  auto step = [&](int i) { return kRight == Along::depth ? lane : own_row(i); };
  auto column = [&](int i, int j) { return kRight == Along::depth ? own_row(i) + j * kWarp : own_column(j); };
  for (int first = 0; first < depth; first += kWarp) {
    // The loads have no branch and no store between them, so that all are in flight at once. Steps past the
    // last repeat it, and are multiplied by zero.
    float lefts[kOwnRows], rights[kOwnRows][OwnColumns];
    YK_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      lefts[i] = left(own_row(i), minimum(first + lane, depth - 1));
      YK_UNROLL
      for (int j = 0; j < OwnColumns; ++j)
        rights[i][j] = right(column(i, j), minimum(first + step(i), depth - 1));
    }
    YK_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      shared.left[own_row(i)][lane] = first + lane < depth ? lefts[i] : 0;
      YK_UNROLL
      for (int j = 0; j < OwnColumns; ++j) shared.right[step(i)][column(i, j)] = rights[i][j];
    }
    __syncthreads();
    YK_UNROLL
    for (int k = 0; k < kWarp; ++k) {
      YK_UNROLL
      for (int i = 0; i < kOwnRows; ++i) {
        YK_UNROLL
        for (int j = 0; j < OwnColumns; ++j)
          sums[i][j] = fmaf(shared.left[own_row(i)][k], shared.right[k][own_column(j)], sums[i][j]);
      }
    }
    __syncthreads();
  }
}

}  // namespace yk::cuda
