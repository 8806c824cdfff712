// Runs unchanged __global__ functions on the host, with one host thread per CUDA thread, so that the
// sanitizers can watch them. Blocks run one after another, so races between blocks stay hidden.
#pragma once

#include <cstdint>
#include <cstring>
#include <mutex>
#include <stdexcept>

#include "host_threads.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static
#define YK_UNROLL

struct dim3 {
  unsigned x, y, z;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline thread_local dim3 threadIdx, blockIdx;
inline dim3 gridDim;

extern "C" {
__attribute__((visibility("default"), used)) inline int emulated_launches = 0;
}

namespace emulation {

struct Warp {
  Barrier barrier{32};
  uint64_t lanes[2][32];  // exchanges alternate between the two, so each needs only one barrier
};

inline Barrier* block;
inline Warp* warps;
inline thread_local int exchanges;
inline std::mutex device;  // shared memory is static, so launches take turns

// Threads that share a core share its thread-local variables too.
inline void wait(Barrier& barrier) {
  const dim3 own_thread = threadIdx, own_block = blockIdx;
  const int own_exchanges = exchanges;
  barrier.wait();
  threadIdx = own_thread, blockIdx = own_block, exchanges = own_exchanges;
}

// Every lane's value, once all have arrived.
template <class T>
const uint64_t* exchange(T value) {
  Warp& warp = warps[threadIdx.x / 32];
  uint64_t* lanes = warp.lanes[exchanges++ % 2];
  memcpy(lanes + threadIdx.x % 32, &value, sizeof value);
  wait(warp.barrier);
  return lanes;
}

}  // namespace emulation

inline void __syncthreads() { emulation::wait(*emulation::block); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int atomicAdd(int* address, int value) { return __atomic_fetch_add(address, value, __ATOMIC_RELAXED); }
inline int atomicExch(int* address, int value) {
  return __atomic_exchange_n(address, value, __ATOMIC_RELAXED);
}

template <class Integer>
void atomicMax(Integer* address, Integer value) {
  Integer seen = __atomic_load_n(address, __ATOMIC_RELAXED);
  while (seen < value &&
         !__atomic_compare_exchange_n(address, &seen, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  memcpy(&value, emulation::exchange(value) + ((threadIdx.x % 32) ^ distance), sizeof value);
  return value;
}

inline unsigned __ballot_sync(unsigned, bool flag) {
  const uint64_t* lanes = emulation::exchange(uint64_t{flag});
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= lanes[lane] << lane;
  return bits;
}

// Blocks and threads start in reverse, so that nothing can come to rely on their order.
template <class Kernel, class... Arguments>
void launch_kernel(Kernel kernel, dim3 grid, int threads, uintptr_t, const Arguments&... arguments) {
  static_assert((sizeof(Arguments) + ...) <= 4096, "CUDA's limit on a kernel's parameters");
  if (grid.x == 0 || grid.y == 0 || grid.y > 65535 || threads > 1024) throw std::runtime_error("bad launch");
  const std::lock_guard<std::mutex> lock(emulation::device);
  ++emulated_launches;
  gridDim = grid;
  emulation::Barrier block(threads);
  std::vector<emulation::Warp> warps(threads / 32);
  emulation::block = &block, emulation::warps = warps.data();
  emulation::run_threads(threads, [&](unsigned thread) {
    threadIdx = {thread, 0, 0}, emulation::exchanges = 0;
    for (unsigned index = grid.x * grid.y; index-- > 0;) {
      blockIdx = {index % grid.x, index / grid.x, 0};
      kernel(arguments...);
      __syncthreads();
    }
  });
}
