// What stands in for a block's threads. ThreadSanitizer needs real ones. Otherwise they take turns on one
// core, each running until it must wait, which costs a tenth as much and turns a deadlock into an error.
#pragma once

#include <pthread.h>
#include <ucontext.h>

#include <deque>
#include <functional>
#include <memory>
#include <stdexcept>
#include <thread>
#include <vector>

namespace emulation {

#ifdef __SANITIZE_THREAD__

class Barrier {
 public:
  explicit Barrier(int threads) { pthread_barrier_init(&barrier_, nullptr, threads); }
  ~Barrier() { pthread_barrier_destroy(&barrier_); }
  void wait() { pthread_barrier_wait(&barrier_); }

 private:
  pthread_barrier_t barrier_;
};

inline void run_threads(int threads, std::function<void(int)> body) {
  std::vector<std::thread> pool;
  for (int thread = threads; thread-- > 0;) pool.emplace_back(body, thread);
  for (std::thread& thread : pool) thread.join();
}

#else

inline ucontext_t scheduler, *running;
inline std::deque<ucontext_t*> ready;

// Hands the core to the next thread in line, or to the scheduler if there is none. A switch is a system call.
inline void pass_on(ucontext_t* own) {
  running = ready.empty() ? &scheduler : ready.front();
  if (!ready.empty()) ready.pop_front();
  if (running != own) swapcontext(own, running);
}

class Barrier {
 public:
  explicit Barrier(int threads) : threads_(threads) {}

  void wait() {
    waiting_.push_back(running);
    if (waiting_.size() == threads_) {  // first in line, so that a warp runs as far ahead as it may
      ready.insert(ready.begin(), waiting_.begin(), waiting_.end());
      waiting_.clear();
    }
    pass_on(running);
  }

 private:
  size_t threads_;
  std::vector<ucontext_t*> waiting_;
};

inline void run_threads(int threads, std::function<void(int)> body) {
  constexpr size_t kStackBytes = 64 << 10;
  static const std::unique_ptr<char[]> stacks(new char[1024 * kStackBytes]);
  static std::function<void(int)> current;
  static int unfinished;
  current = body, unfinished = threads;
  void (*const start)(int) = [](int thread) { current(thread), --unfinished; };
  std::vector<ucontext_t> contexts(threads);
  for (int thread = threads; thread-- > 0;) {
    ucontext_t* const context = &contexts[thread];
    getcontext(context);
    context->uc_stack = {stacks.get() + thread * kStackBytes, 0, kStackBytes};
    context->uc_link = &scheduler;
    makecontext(context, reinterpret_cast<void (*)()>(start), 1, thread);
    ready.push_back(context);
  }
  while (!ready.empty()) pass_on(&scheduler);
  if (unfinished) throw std::runtime_error("some threads wait at a barrier that the others never reach");
}

#endif

}  // namespace emulation
