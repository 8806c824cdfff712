// Threads come from OpenMP, whose pool PyTorch owns, so `torch.set_num_threads` governs them.
// Kernels cut their sums into tasks by size alone: the thread count never changes a result.
#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <mutex>

#include "tensor.h"

// GCC's runtime is the one that PyTorch loads. It is called by name, because Clang's pragmas would need
// Clang's own runtime, which is a second pool and seldom installed.
#ifdef __linux__
#pragma GCC visibility push(default)
extern "C" {
int omp_get_max_threads();
int omp_get_num_threads();
int omp_get_thread_num();
int omp_in_parallel();
void GOMP_parallel(void (*body)(void*), void* context, unsigned threads, unsigned flags);
}
#pragma GCC visibility pop
#endif

namespace yk::YK_ISA {

// [0, total) in `parts` ranges whose sizes differ by one at most.
struct EvenSplit {
  int64_t total, parts;

  static EvenSplit at_most(int64_t total, int64_t size) { return {total, ceil_div(total, size)}; }

  int64_t begin(int64_t part) const { return total * part / parts; }
  int64_t size(int64_t part) const { return begin(part + 1) - begin(part); }
};

// How many threads are worth waking for work that touches so many elements. Teams do not nest.
inline int threads_for(int64_t elements) {
#ifdef __linux__
  constexpr int64_t kElementsPerThread = 8192;
  return omp_in_parallel() ? 1 : std::clamp<int64_t>(elements / kElementsPerThread, 1, omp_get_max_threads());
#else
  return 1;
#endif
}

// Calls work(thread, threads) on each thread of the pool. The team keeps its full size: libgomp ends and
// restarts its threads whenever that changes.
template <class Work>
void on_every_thread(Work work) {
#ifdef __linux__
  const auto start = [](void* context) {
    (*static_cast<Work*>(context))(omp_get_thread_num(), omp_get_num_threads());
  };
  GOMP_parallel(start, &work, 0, 0);
#else
  work(0, 1);
#endif
}

// Cuts the tasks into one consecutive range per thread, and calls body(thread, begin, end) for each.
template <class Body>
void parallel_ranges(int64_t tasks, int threads, Body body) {
  const int ranges = std::min<int64_t>(threads, tasks);
  if (ranges <= 1) return body(0, int64_t{0}, tasks);
  std::exception_ptr failure;  // one that left its thread would end the process
  std::once_flag first;
  on_every_thread([&](int thread, int team) {
    for (int range = thread; range < ranges; range += team) {
      try {
        body(range, tasks * range / ranges, tasks * (range + 1) / ranges);
      } catch (...) {
        std::call_once(first, [&] { failure = std::current_exception(); });
      }
    }
  });
  if (failure) std::rethrow_exception(failure);
}

template <class Body>
void parallel_for(int64_t tasks, int threads, Body body) {
  parallel_ranges(tasks, threads, [&](int, int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) body(task);
  });
}

}  // namespace yk::YK_ISA
