// One parallel loop, and the work stealing by which its threads share the tasks.
#pragma once

#include <atomic>
#include <cfenv>
#include <exception>
#include <memory>

#include "cpu/parallel.h"

namespace yk::YK_ISA {

// Each thread has a range of tasks, which it runs from the front. The ranges are the same from one layer to
// the next, so a thread mostly reads what it wrote itself. One that runs out takes the back half of another's
// range as its own. A loop is therefore complete even if only one of its threads ever comes.
class Loop {
 public:
  static inline thread_local bool is_in_task = false;

  const int threads;

  Loop(int64_t tasks, int threads, void (*run)(void*, const Claim&), void* body)
      : threads(threads), run_(run), body_(body), slots_(new Slot[threads]) {
    const EvenSplit split{tasks, threads};
    for (int thread = 0; thread < threads; ++thread)
      slots_[thread].range.store({uint32_t(split.begin(thread)), uint32_t(split.begin(thread + 1))},
                                 kRelaxed);
    std::fegetenv(&environment_);
  }

  // Runs tasks until all have been claimed.
  void work(int thread) noexcept {
    is_in_task = true;
    for (Claim claim{thread, -1, -1}; take(thread, claim.task) || steal(thread, claim.task);
         claim.previous = claim.task) {
      try {
        run_(body_, claim);
      } catch (...) {
        if (!has_failed_.exchange(true)) failure_ = std::current_exception();
        break;
      }
    }
    is_in_task = false;
  }

  // As `work`, on a thread other than the caller's. `torch.set_flush_denormal` sets the caller's
  // floating-point mode alone, and a task must give the same bits wherever it runs.
  void help(int thread) noexcept {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&environment_);
    work(thread);
    std::fesetenv(&own);
  }

  void rethrow() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  // Tasks pass no data to each other. The start and the end of the loop order everything else.
  static constexpr std::memory_order kRelaxed = std::memory_order_relaxed;

  struct alignas(8) Range {
    uint32_t begin, end;
  };
  struct alignas(128) Slot {
    std::atomic<Range> range;
  };

  bool take(int thread, int64_t& task) {
    std::atomic<Range>& own = slots_[thread].range;
    for (Range range = own.load(kRelaxed); range.begin < range.end;) {
      task = range.begin;
      if (own.compare_exchange_weak(range, {range.begin + 1, range.end}, kRelaxed)) return true;
    }
    return false;
  }

  bool steal(int thread, int64_t& task) {
    for (int distance = 1; distance < threads; ++distance) {
      std::atomic<Range>& other = slots_[(thread + distance) % threads].range;
      for (Range range = other.load(kRelaxed); range.begin < range.end;) {
        const uint32_t middle = range.begin + (range.end - range.begin) / 2;
        if (!other.compare_exchange_weak(range, {range.begin, middle}, kRelaxed)) continue;
        slots_[thread].range.store({middle + 1, range.end}, kRelaxed);
        task = middle;
        return true;
      }
    }
    return false;
  }

  void (*const run_)(void*, const Claim&);
  void* const body_;
  const std::unique_ptr<Slot[]> slots_;
  std::fenv_t environment_;
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr failure_;
};

}  // namespace yk::YK_ISA
