// Threads of our own, for a machine that has fewer free cores than threads. Unlike OpenMP's, they have no
// barrier: the caller invites them to a loop, and waits only for those that have come.
#pragma once

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <thread>
#include <vector>

#include "cpu/threads/loop.h"
#include "cpu/threads/openmp.h"

namespace yk::YK_ISA {

using Clock = std::chrono::steady_clock;

class alignas(128) Helper {
 public:
  static constexpr std::chrono::microseconds kSpin{300};  // how long a waiting thread stays awake

  explicit Helper(int number) : number_(number), thread_([this] { serve(); }) {}

  ~Helper() {
    set(kDismissed);
    thread_.join();
  }

  void invite(Loop& loop) {
    loop_ = &loop;
    set(kInvited);
  }

  // Takes the invitation back, if the helper has not yet seen it.
  void withdraw() { change(kInvited, kIdle); }

  // Returns once the helper has left the loop. If it has lost its core in the middle of a task, the caller's
  // sleep frees another for it.
  void wait(Clock::time_point spin_until) {
    while (state_ == kWorking && Clock::now() < spin_until) continue;
    sleep_if(kWorking, kAwaited);
  }

 private:
  // In kAsleep the helper sleeps, and in kAwaited the caller does.
  enum State : int { kIdle, kAsleep, kInvited, kWorking, kAwaited, kDismissed };

  void serve() {
    use_every_place();
    while (state_ != kDismissed) {
      if (change(kInvited, kWorking)) {
        loop_->help(number_);
        set(kIdle);
      }
      // The next layer is seldom far. Any other thread that wants this core should have it now,
      // while the helper holds no task.
      for (const auto end = Clock::now() + kSpin; state_ == kIdle && Clock::now() < end;) sched_yield();
      sleep_if(kIdle, kAsleep);
    }
  }

  // Under OMP_PROC_BIND the caller is bound to one core, and a new thread inherits that.
  static void use_every_place() {
    cpu_set_t allowed;
    CPU_ZERO(&allowed);
    for (int place = 0; place < omp_get_num_places(); ++place) {
      std::vector<int> processors(omp_get_place_num_procs(place));
      omp_get_place_proc_ids(place, processors.data());
      for (const int processor : processors) CPU_SET(processor, &allowed);
    }
    if (CPU_COUNT(&allowed) > 0) sched_setaffinity(0, sizeof allowed, &allowed);
  }

  bool change(State from, State to) { return state_.compare_exchange_strong(from, to); }

  void set(State state) {
    const State old = state_.exchange(state);
    if (old == kAsleep || old == kAwaited) syscall(SYS_futex, &state_, FUTEX_WAKE_PRIVATE, INT32_MAX);
  }

  void sleep_if(State state, State asleep) {
    if (state_ != state || !change(state, asleep)) return;
    while (state_ == asleep) syscall(SYS_futex, &state_, FUTEX_WAIT_PRIVATE, asleep, nullptr);
  }

  const int number_;
  std::atomic<State> state_ = kIdle;
  Loop* loop_ = nullptr;
  std::thread thread_;
};

}  // namespace yk::YK_ISA
