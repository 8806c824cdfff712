// Parallel loops. Threads claim their tasks as they go, so one that is slow or has no core does fewer.
// Kernels cut their sums into tasks by size alone: neither the number of threads nor who runs a task changes
// a result. `torch.set_num_threads` governs the number. cpu/threads/ has the machinery.
#pragma once

#include <algorithm>
#include <cstdint>

#include "tensor.h"

namespace yk::YK_ISA {

// [0, total) in `parts` ranges whose sizes differ by one at most.
struct EvenSplit {
  int64_t total, parts;

  static EvenSplit at_most(int64_t total, int64_t size) { return {total, ceil_div(total, size)}; }

  int64_t begin(int64_t part) const { return total * part / parts; }
  int64_t size(int64_t part) const { return begin(part + 1) - begin(part); }
  int64_t part_of(int64_t index) const { return ((index + 1) * parts - 1) / total; }
};

// How many threads are worth waking for work that touches so many elements. Inside a task that is one.
int threads_for(int64_t elements);

// A task, in the hands of a thread.
struct Claim {
  int thread;  // below both the loop's `threads` and its `tasks`, so that it can pick scratch memory
  int64_t task;
  int64_t previous;  // the task that this thread ran last in this loop, or -1

  bool is_first() const { return previous < 0; }
  bool follows_on() const { return !is_first() && previous + 1 == task; }
};

void run_tasks(int64_t tasks, int threads, void (*run)(void* body, const Claim&), void* body);

// Calls body(claim) once for each of up to 2^32 - 1 tasks. Thread t starts on part t of EvenSplit{tasks,
// threads}, in order, and then takes over what others have left. If tasks throw, one exception reaches the
// caller, after every thread has stopped.
template <class Body>
void parallel_claims(int64_t tasks, int threads, Body body) {
  run_tasks(
      tasks, threads, [](void* body, const Claim& claim) { (*static_cast<Body*>(body))(claim); }, &body);
}

// For tasks that are too small to claim one by one. Calls body(thread, begin, end) for consecutive ranges
// that cover them. A thread gets any number of ranges.
template <class Body>
void parallel_ranges(int64_t tasks, int threads, Body body) {
  constexpr int64_t kRangesPerThread = 16;
  const EvenSplit ranges{tasks, std::min(tasks, threads > 1 ? threads * kRangesPerThread : 1)};
  parallel_claims(ranges.parts, threads, [&](const Claim& claim) {
    body(claim.thread, ranges.begin(claim.task), ranges.begin(claim.task + 1));
  });
}

template <class Body>
void parallel_for(int64_t tasks, int threads, Body body) {
  parallel_ranges(tasks, threads, [&](int, int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) body(task);
  });
}

}  // namespace yk::YK_ISA
