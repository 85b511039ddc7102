#include "runtime/omp_pool.h"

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

void run_tasks(void* shared) {
  Job& job = *static_cast<Job*>(shared);
#ifdef __x86_64__
  constexpr unsigned kFlushToZeroAndDenormalsAreZero = 0x8040;
  const unsigned mxcsr = _mm_getcsr();
  _mm_setcsr(mxcsr | kFlushToZeroAndDenormalsAreZero);
#endif
  const int thread = job.next_thread++;
  for (int64_t task; (task = job.next_task++) < job.tasks;) job.call(job.context, task, thread);
#ifdef __x86_64__
  _mm_setcsr(mxcsr);
#endif
}

}  // namespace

OmpPool::OmpPool(int threads) : threads_(threads) {
  require(threads >= 1 && threads <= ThreadPool::kMaxThreads, "thread count is out of range");
}

void OmpPool::run_job(int64_t tasks, const void* context,
                      void (*call)(const void*, int64_t, int)) const {
  Job job{tasks, context, call};
  if (tasks <= 1 || threads_ == 1) return run_tasks(&job);

  // The GNU, LLVM and Intel OpenMP runtimes all export GOMP_parallel. Always ask for every thread:
  // a smaller team would make the runtime destroy the spare ones.
  using Parallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
  static const auto parallel = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  if (parallel) return parallel(run_tasks, &job, threads_, 0);

  std::vector<std::thread> workers;
  workers.reserve(threads_);
  try {
    for (int64_t remaining = std::min<int64_t>(tasks, threads_); remaining > 1; --remaining)
      workers.emplace_back(run_tasks, &job);
  } catch (const std::system_error&) {
    // The threads that did start share the work.
  }
  run_tasks(&job);
  for (auto& worker : workers) worker.join();
}

}  // namespace unpad
