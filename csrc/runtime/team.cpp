#include "runtime/team.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <system_error>
#include <thread>
#include <vector>

#include "runtime/check.h"
#include "runtime/thread_pool.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace unpad {
namespace {

struct Job {
  const int64_t tasks;
  const void* const context;
  void (*const call)(const void*, int64_t, int);
  std::atomic<int64_t> next_task{0};
  std::atomic<int> next_thread{0};
};

void work(void* shared) {
  Job& job = *static_cast<Job*>(shared);
#ifdef __x86_64__
  constexpr unsigned kFlushResultsAndInputs = 0x8040;
  const unsigned control = _mm_getcsr();
  _mm_setcsr(control | kFlushResultsAndInputs);
#endif
  const int thread = job.next_thread++;
  for (int64_t task; (task = job.next_task++) < job.tasks;) job.call(job.context, task, thread);
#ifdef __x86_64__
  _mm_setcsr(control);
#endif
}

}  // namespace

Team::Team(int threads) : threads_(threads) {
  require(threads >= 1 && threads <= ThreadPool::kMaxThreads, "thread count is out of range");
}

void Team::run_job(int64_t tasks, const void* context,
                   void (*call)(const void*, int64_t, int)) const {
  Job job{tasks, context, call};
  if (tasks <= 1 || threads_ == 1) return work(&job);

  // GNU's, LLVM's and Intel's runtimes all export this. A smaller team would make it end threads.
  using Parallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
  static const auto parallel = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  if (parallel) return parallel(work, &job, threads_, 0);

  std::vector<std::thread> helpers;
  helpers.reserve(threads_);
  try {
    for (int64_t left = std::min<int64_t>(tasks, threads_); left > 1; --left)
      helpers.emplace_back(work, &job);
  } catch (const std::system_error&) {
    // The threads that did start share the work.
  }
  work(&job);
  for (auto& helper : helpers) helper.join();
}

}  // namespace unpad
