// Launches and block-wide collectives. The tests compile the .cu files for the host too, where a shim
// stands in for the CUDA keywords and for `launch_kernel`.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>

#include "kernels.h"

#ifdef __CUDACC__
#include <cuda_runtime.h>

#define YK_UNROLL _Pragma("unroll")

template <class... Parameters, class... Arguments>
void launch_kernel(void (*kernel)(Parameters...), dim3 grid, int threads, yk::Stream stream,
                   const Arguments&... arguments) {
  kernel<<<grid, threads, 0, reinterpret_cast<cudaStream_t>(stream)>>>(arguments...);
  if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA launch failed: ") + cudaGetErrorString(error));
  }
}
#endif

namespace yk::cuda {

constexpr int kWarp = 32, kWarps = 8, kThreads = kWarp * kWarps;
constexpr unsigned kAllLanes = 0xffffffff;

// Enough blocks for `items` at `per_block` each, within [1, limit]. Kernels stride over the rest.
inline unsigned blocks_for(int64_t items, int per_block, int limit = 4096) {
  return std::clamp<int64_t>(ceil_div(items, per_block), 1, limit);
}

template <class Kernel, class... Arguments>
void launch(Kernel kernel, unsigned blocks, unsigned rows_of_blocks, Stream stream,
            const Arguments&... arguments) {
  launch_kernel(kernel, dim3{blocks, rows_of_blocks, 1}, kThreads, stream, arguments...);
}

// A thread's place among all the threads of its row of blocks.
__device__ inline int64_t thread_index() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }
__device__ inline int64_t thread_count() { return int64_t{gridDim.x} * kThreads; }

// Reductions combine the values in a fixed order, and give every thread the result.
template <class T, class Combine>
__device__ T warp_reduce(T value, Combine combine) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

template <class T, class Combine>
__device__ T block_reduce(T value, Combine combine) {
  __shared__ T per_warp[kWarps];
  value = warp_reduce(value, combine);
  if (threadIdx.x % kWarp == 0) per_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = per_warp[0];
  for (int warp = 1; warp < kWarps; ++warp) value = combine(value, per_warp[warp]);
  __syncthreads();
  return value;
}

template <class T>
__device__ T warp_sum(T value) {
  return warp_reduce(value, [](T a, T b) { return a + b; });
}

template <class T>
__device__ T block_sum(T value) {
  return block_reduce(value, [](T a, T b) { return a + b; });
}

struct Rank {
  int before, total;
};

// How many threads of the block raise the flag: those before this one, and all.
__device__ inline Rank block_rank(bool flag) {
  __shared__ int per_warp[kWarps];
  const int lane = threadIdx.x % kWarp, own_warp = threadIdx.x / kWarp;
  const unsigned flags = __ballot_sync(kAllLanes, flag);
  if (lane == 0) per_warp[own_warp] = __popc(flags);
  __syncthreads();
  Rank rank = {__popc(flags & ((1u << lane) - 1)), 0};
  for (int warp = 0; warp < kWarps; ++warp) {
    rank.before += warp < own_warp ? per_warp[warp] : 0;
    rank.total += per_warp[warp];
  }
  __syncthreads();
  return rank;
}

}  // namespace yk::cuda
