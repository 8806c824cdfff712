// Chooses the threads that run a loop.
//
// On a quiet machine they are PyTorch's own, from OpenMP. Those spin for milliseconds after each of its
// operators, so they start at once, and any other thread would have to share a core with them. But OpenMP
// waits for all of them at both ends of a loop, even for one that has no core. While that costs too much,
// helpers of our own take their place. Elsewhere than on Linux, the caller works alone.
#include <ctime>
#include <deque>
#include <system_error>

#include "cpu/threads/loop.h"
#include "loop_trace.h"

#ifdef __linux__
#include <pthread.h>

#include "cpu/threads/helper.h"
#include "cpu/threads/stalls.h"
#endif

namespace yk::YK_ISA {
namespace {

thread_local LoopTrace* trace = nullptr;

#ifdef __linux__
// A loop on OpenMP's threads, and what tells a thread that had no core from one that had a long task.
struct Region {
  Loop& loop;
  const Clock::time_point start = Clock::now();
  Stalls::Seconds working{};                      // the caller's time in tasks
  std::atomic<Stalls::Seconds> absence{working};  // the longest that another thread was not running

  void enter(int thread) {
    if (thread == 0) {
      const auto entered = Clock::now();
      loop.work(0);
      working = Clock::now() - entered;
      return;
    }
    const Stalls::Seconds used = processor_time();
    if (thread < loop.threads) loop.help(thread);
    const Stalls::Seconds elapsed = Clock::now() - start;
    if (elapsed < Stalls::kWaking) return;
    const Stalls::Seconds own = elapsed - (processor_time() - used);
    for (auto longest = absence.load(); own > longest && !absence.compare_exchange_weak(longest, own);)
      continue;
  }

  static Stalls::Seconds processor_time() {
    timespec time{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return Stalls::Seconds(time.tv_sec + 1e-9 * time.tv_nsec);
  }
};

// Each calling thread has a team of its own, as it has in OpenMP.
class Team {
 public:
  static Team& of_this_thread() {
    [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, after_fork);
    if (!team_) team_ = std::make_unique<Team>();
    return *team_;
  }

  void run(Loop& loop) {
    stalls_.is_busy() || (trace && trace->on_helpers) ? run_with_helpers(loop) : run_with_openmp(loop);
  }

 private:
  // The team keeps its full size, since libgomp ends and restarts its threads whenever that changes.
  void run_with_openmp(Loop& loop) {
    Region region{loop};
    GOMP_parallel([](void* region) { static_cast<Region*>(region)->enter(omp_get_thread_num()); }, &region, 0,
                  0);
    const Stalls::Seconds total = Clock::now() - region.start;
    stalls_.after_openmp(total, std::min(total - region.working, region.absence.load()));
  }

  void run_with_helpers(Loop& loop) {
    const auto start = Clock::now();
    const int count = hire(std::min(loop.threads, omp_get_max_threads()) - 1);
    for (int i = 0; i < count; ++i) helpers_[i].invite(loop);
    loop.work(0);
    for (int i = 0; i < count; ++i) helpers_[i].withdraw();
    const auto spin_until = Clock::now() + Helper::kSpin;
    for (int i = 0; i < count; ++i) helpers_[i].wait(spin_until);
    stalls_.after_helpers(Clock::now() - start);
  }

  // Returns how many of so many helpers there are. A process at its limit of threads makes do with fewer.
  int hire(int wanted) {
    try {
      while (int(helpers_.size()) < wanted) helpers_.emplace_back(helpers_.size() + 1);
    } catch (const std::system_error&) {
    }
    return std::min<int>(wanted, helpers_.size());
  }

  // No other thread survives a fork. The helpers cannot be joined, so their memory is left behind, and OpenMP
  // would wait for its threads for ever.
  static void after_fork() {
    if (team_.release()) of_this_thread().stalls_.set_busy_for(Stalls::Seconds::max());
  }

  static inline thread_local std::unique_ptr<Team> team_;
  Stalls stalls_;
  std::deque<Helper> helpers_;
};

int most_threads() { return Loop::is_in_task || omp_in_parallel() ? 1 : omp_get_max_threads(); }
#else
int most_threads() { return 1; }
#endif

}  // namespace

int threads_for(int64_t elements) {
  constexpr int64_t kElementsPerThread = 8192;
  return std::clamp<int64_t>(elements / kElementsPerThread, 1, most_threads());
}

void run_tasks(int64_t tasks, int threads, void (*run)(void*, const Claim&), void* body) {
  threads = std::min<int64_t>({threads, tasks, most_threads()});
  if (trace && !Loop::is_in_task) trace->threads.push_back(threads);
#ifdef __linux__
  if (threads > 1) {
    Loop loop(tasks, threads, run, body);
    Team::of_this_thread().run(loop);
    return loop.rethrow();
  }
#endif
  for (int64_t task = 0; task < tasks; ++task) run(body, {0, task, task - 1});
}

void trace_loops(LoopTrace* to) { trace = to; }

}  // namespace yk::YK_ISA
