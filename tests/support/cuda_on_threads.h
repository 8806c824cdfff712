// Runs unchanged __global__ functions on the host, with one OS thread per CUDA thread, so that the
// sanitizers can watch them. Blocks run one after another, so races between blocks stay hidden.
#pragma once

#include <pthread.h>

#include <cstdint>
#include <cstring>
#include <deque>
#include <stdexcept>
#include <thread>
#include <vector>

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

class Barrier {
 public:
  explicit Barrier(int threads) { pthread_barrier_init(&barrier_, nullptr, threads); }
  ~Barrier() { pthread_barrier_destroy(&barrier_); }
  void wait() { pthread_barrier_wait(&barrier_); }

 private:
  pthread_barrier_t barrier_;
};

struct Warp {
  Barrier barrier{32};
  uint64_t lanes[2][32];  // exchanges alternate between the two, so each needs only one barrier
};

inline thread_local Barrier* block;
inline thread_local Warp* warp;
inline thread_local int exchanges;

// Every lane's value, once all have arrived.
template <class T>
const uint64_t* exchange(T value) {
  uint64_t* lanes = warp->lanes[exchanges++ % 2];
  memcpy(lanes + threadIdx.x % 32, &value, sizeof value);
  warp->barrier.wait();
  return lanes;
}

}  // namespace emulation

inline void __syncthreads() { emulation::block->wait(); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int atomicAdd(int* address, int value) { return __atomic_fetch_add(address, value, __ATOMIC_RELAXED); }
inline int atomicExch(int* address, int value) {
  return __atomic_exchange_n(address, value, __ATOMIC_RELAXED);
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
  ++emulated_launches;
  gridDim = grid;
  emulation::Barrier block(threads);
  std::deque<emulation::Warp> warps(threads / 32);
  std::vector<std::thread> pool;
  for (unsigned thread = threads; thread-- > 0;) {
    pool.emplace_back([&, thread] {
      threadIdx = {thread, 0, 0};
      emulation::block = &block;
      emulation::warp = &warps[thread / 32];
      for (unsigned index = grid.x * grid.y; index-- > 0;) {
        blockIdx = {index % grid.x, index / grid.x, 0};
        kernel(arguments...);
        block.wait();
      }
    });
  }
  for (std::thread& thread : pool) thread.join();
}
