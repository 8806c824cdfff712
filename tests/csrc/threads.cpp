// Tries csrc/cpu/parallel.h alone. Its argument names one check, which aborts if it fails.
#undef NDEBUG
#include <sys/wait.h>

#include <cassert>
#include <csignal>
#include <functional>
#include <map>
#include <string>
#include <utility>

#include "cpu/threads/run_tasks.cpp"

extern "C" void omp_set_num_threads(int);

using namespace yk;
using namespace yk::baseline;
using namespace std::chrono_literals;

namespace {

template <class Condition>
void wait_until(Condition condition) {
  while (!condition()) std::this_thread::sleep_for(100us);
}

// The thread of the loop, for each task. No task ends before `threads` have begun.
std::vector<pid_t> gather(int threads, const std::function<void(const Claim&)>& each = [](const Claim&) {}) {
  std::vector<pid_t> ids(threads);
  std::atomic<int> begun = 0;
  parallel_claims(threads, threads, [&](const Claim& claim) {
    ids[claim.task] = syscall(SYS_gettid);
    ++begun;
    wait_until([&] { return begun == threads; });
    each(claim);
  });
  return ids;
}

// 'R' if it runs or is ready to, 'S' if it sleeps, and 0 if it has ended.
char state_of(pid_t thread) {
  char state = 0;
  if (FILE* file = fopen(("/proc/self/task/" + std::to_string(thread) + "/stat").c_str(), "r")) {
    if (fscanf(file, "%*d %*s %c", &state) != 1) state = 0;
    fclose(file);
  }
  return state;
}

void each_task_runs_once() {
  for (int round = 0; round < 300; ++round) {
    const int tasks = round * 37 % 101, threads = 1 + round % 5;
    std::vector<int> runs(tasks);
    std::vector<int64_t> last(std::min(tasks, threads), -1);
    parallel_claims(tasks, threads, [&](const Claim& claim) {
      assert(std::exchange(last.at(claim.thread), claim.task) == claim.previous);
      if (claim.task % 8 == 0) sched_yield();
      ++runs[claim.task];
    });
    parallel_for(tasks, threads, [&](int64_t task) { ++runs[task]; });
    assert(runs == std::vector<int>(tasks, 2));
  }
}

void a_slow_thread_keeps_only_its_current_task() {
  for (const int slow : {0, 50, 99}) {
    std::atomic<int> done = 0;
    parallel_claims(100, 2, [&](const Claim& claim) {
      if (claim.task == slow) wait_until([&] { return done == 99; });
      ++done;
    });
  }
}

void exceptions_reach_the_caller() {
  for (const int thrower : {0, 2}) {
    std::atomic<int> ended = 0;
    try {
      gather(3, [&](const Claim& claim) {
        if (claim.task == thrower) throw thrower;
        std::this_thread::sleep_for(1ms);
        ++ended;
      });
      abort();
    } catch (const int thrown) {
      assert(thrown == thrower && ended == 2);
    }
  }
  assert(threads_for(1 << 30) == 4);
}

void loops_do_not_nest() {
  gather(2, [](const Claim&) {
    assert(threads_for(1 << 30) == 1);
    parallel_claims(9, 3, [](const Claim& claim) { assert(claim.thread == 0); });
  });
}

void the_number_of_threads_can_fall() {
  gather(4);
  omp_set_num_threads(2);
  parallel_claims(64, 4, [](const Claim& claim) {
    assert(claim.thread < 2);
    sched_yield();
  });
}

void tasks_round_as_the_caller_does() {
  gather(3);
  std::fesetround(FE_UPWARD);
  gather(3, [](const Claim&) { assert(std::fegetround() == FE_UPWARD); });
}

void a_forked_child_has_threads() {
  gather(3);
  if (fork() == 0) gather(3), exit(0);
  int status;
  assert(wait(&status) > 0 && status == 0);
  gather(3);
}

void callers_have_their_own_helpers_which_end_with_them() {
  std::vector<pid_t> ids[3];
  std::vector<std::thread> callers;
  for (auto& own : ids) {
    callers.emplace_back([&own] {
      LoopTrace trace{true, {}};
      trace_loops(&trace);
      omp_set_num_threads(3);
      each_task_runs_once();
      own = gather(3);
    });
  }
  for (std::thread& caller : callers) caller.join();
  for (const auto& own : ids) {
    for (const pid_t id : own) wait_until([=] { return state_of(id) == 0; });
  }
}

void idle_helpers_sleep() {
  const pid_t helper = gather(2)[1];
  wait_until([=] { return state_of(helper) == 'S'; });
  assert(gather(2)[1] == helper);
}

// A signal handler that blocks stands for a thread without a core.
std::atomic<int> frozen = 0;

void a_helper_that_never_comes_holds_nobody_up() {
  const pid_t helper = gather(2)[1];
  signal(SIGUSR1, [](int) {
    for (frozen = 1; frozen;) usleep(100);
  });
  syscall(SYS_tgkill, getpid(), helper, SIGUSR1);
  wait_until([] { return frozen == 1; });
  parallel_claims(50, 2, [](const Claim& claim) { assert(claim.thread == 0); });
  frozen = 0;
  assert(gather(2)[1] == helper);
}

void late_threads_of_openmp_are_replaced() {
  const pid_t first = gather(2)[1];
  signal(SIGUSR1, [](int) { frozen = 1, usleep(50'000); });
  wait_until([=] {
    frozen = 0;
    syscall(SYS_tgkill, getpid(), first, SIGUSR1);
    wait_until([] { return frozen == 1; });
    parallel_claims(2, 2, [](const Claim&) {});
    return gather(2)[1] != first;
  });
  wait_until([=] { return gather(2, [](const Claim&) { usleep(20'000); })[1] == first; });
}

void only_repeated_stalls_mean_a_busy_machine() {
  Stalls stalls;
  auto periods = [&] {
    while (!stalls.is_busy()) stalls.after_openmp(4ms, 3ms);
    int count = 0;
    for (; stalls.is_busy(); ++count) stalls.after_helpers(1ms);
    return count;
  };
  auto run_quietly = [&] {
    for (int i = 0; i < 10'000; ++i) {
      stalls.after_openmp(1ms, 200us);  // a thread wakes
      if (i % 100 == 99) stalls.after_openmp(4ms, 3ms);
      assert(!stalls.is_busy());
    }
  };
  run_quietly();
  const int first = periods();
  for (int i = 0; i < 10; ++i) periods();
  assert(periods() > 4 * first && periods() < 20 * first);
  run_quietly();
  assert(periods() == first);
}

}  // namespace

#define CHECK(name) {#name, name}

int main(int, char** arguments) {
  const std::map<std::string, void (*)()> checks{
      CHECK(each_task_runs_once),
      CHECK(a_slow_thread_keeps_only_its_current_task),
      CHECK(exceptions_reach_the_caller),
      CHECK(loops_do_not_nest),
      CHECK(the_number_of_threads_can_fall),
      CHECK(tasks_round_as_the_caller_does),
      CHECK(a_forked_child_has_threads),
      CHECK(callers_have_their_own_helpers_which_end_with_them),
      CHECK(idle_helpers_sleep),
      CHECK(a_helper_that_never_comes_holds_nobody_up),
      CHECK(late_threads_of_openmp_are_replaced),
      CHECK(only_repeated_stalls_mean_a_busy_machine),
  };
  LoopTrace trace{arguments[2] == std::string("helpers"), {}};
  trace_loops(&trace);
  omp_set_num_threads(4);
  checks.at(arguments[1])();
  puts("passed");
}
