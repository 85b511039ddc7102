// Tasks share non-atomic memory, so that ThreadSanitizer reports any missing synchronisation.
#include <chrono>
#include <thread>

#include "harness.h"
#include "runtime/omp_pool.h"

namespace unpad::test {
namespace {

// Each job reads what other threads wrote in the previous job. Returns whether each task ran once.
template <class Runner>
bool run_jobs(Runner& runner, int tasks, int jobs) {
  std::vector<int> before(tasks), after(tasks);
  std::vector<int> by_thread(runner.threads());
  for (int job = 0; job < jobs; ++job, before.swap(after)) {
    runner.run(tasks, [&](int task, int thread) {
      after[task] = before[tasks - 1 - task] + 1;
      ++by_thread[thread];
      // On few cores, the caller would otherwise finish before any worker had started.
      if ((task + job) % 16 == 0) std::this_thread::yield();
    });
  }
  int calls = 0;
  for (int count : by_thread) calls += count;
  return calls == tasks * jobs && before == std::vector<int>(tasks, jobs);
}

}  // namespace

TEST(kRuntime, each_task_runs_once_and_sees_the_last_job) {
  for (int threads : {1, 2, 3, 8, 64}) {
    ThreadPool pool(threads);
    const auto lock = pool.lock();
    for (int tasks : {0, 1, 2, 7, 65, 300}) {
      note("%d threads, %d tasks", threads, tasks);
      check(run_jobs(pool, tasks, threads > 8 ? 2 : 12), "a task was lost, or ran twice");
    }
  }
}

TEST(kRuntime, sleeping_workers_wake_for_a_job) {
  using namespace std::chrono;
  ThreadPool pool(3);
  const auto lock = pool.lock();
  for (int pause : {0, 900, 1100, 20000, 20000}) {
    std::this_thread::sleep_for(microseconds(pause));
    // The caller's task waits for the other, which only a worker can then take.
    std::atomic<int> started{0};
    const auto limit = steady_clock::now() + seconds(60);
    pool.run(2, [&](int, int) {
      ++started;
      while (started < 2 && steady_clock::now() < limit) std::this_thread::yield();
    });
    check(steady_clock::now() < limit, "no worker came");
  }
}

TEST(kRuntime, concurrent_callers_are_serialised) {
  ThreadPool pool(3);
  int in_order = 0;
  const auto call = [&] {
    for (int turn = 0; turn < 10; ++turn) {
      const auto lock = pool.lock();
      in_order += run_jobs(pool, 9, 3);
    }
  };
  std::thread second(call), third(call);
  call(), second.join(), third.join();
  check(in_order == 30, "a task was lost, or ran twice");
}

TEST(kRuntime, a_pool_can_be_destroyed_at_any_time) {
  for (int round = 0; round < 30; ++round) {
    ThreadPool pool(4);
    check(run_jobs(pool, 5, round % 3), "a task was lost, or ran twice");
  }
}

TEST(kRuntime, an_omp_pool_without_openmp_runs_each_task_once) {
  const OmpPool pool(4);
  for (int tasks : {0, 1, 3, 50}) check(run_jobs(pool, tasks, 3), "a task was lost, or ran twice");
}

}  // namespace unpad::test
