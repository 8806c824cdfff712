// Threads come from OpenMP, whose pool PyTorch owns, so `torch.set_num_threads` governs them.
// Kernels cut their sums into tasks by size alone: the thread count never changes a result.
#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace yk::YK_ISA {

// How many threads are worth waking for a job that touches so many elements. Teams do not nest.
inline int threads_for(int64_t elements) {
#ifdef _OPENMP
  constexpr int64_t kElementsPerThread = 8192;
  return omp_in_parallel() ? 1 : std::clamp<int64_t>(elements / kElementsPerThread, 1, omp_get_max_threads());
#else
  return 1;
#endif
}

// Calls body(thread, begin, end) for consecutive shares of the tasks.
template <class Body>
void parallel_shares(int64_t tasks, int threads, Body body) {
  const int shares = std::min<int64_t>(threads, tasks);
  if (shares <= 1) return body(0, int64_t{0}, tasks);
  std::exception_ptr failure;  // one that left its thread would end the process
  // The team keeps its full size: libgomp ends and restarts its threads whenever that changes.
#pragma omp parallel for schedule(static, 1)
  for (int share = 0; share < shares; ++share) {
    try {
      body(share, tasks * share / shares, tasks * (share + 1) / shares);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

template <class Body>
void parallel_for(int64_t tasks, int threads, Body body) {
  parallel_shares(tasks, threads, [&](int, int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) body(task);
  });
}

}  // namespace yk::YK_ISA
