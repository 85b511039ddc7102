#include "runtime/thread_pool.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>

#include "runtime/check.h"

namespace unpad {
namespace {

using Clock = std::chrono::steady_clock;

// Covers the time spent in Python between two steps. Waking a sleeping worker costs about 100 us.
constexpr auto kSpinBeforeSleep = std::chrono::microseconds(1000);
constexpr auto kMigrationInterval = std::chrono::milliseconds(20);
constexpr int kSpinsPerYield = 128;
// A job's closure and what it refers to lie on the caller's stack, within about this many bytes.
constexpr int kClosureBytes = 768;
// Half of the smallest L2 cache among current CPUs.
constexpr int64_t kMaxPrefetchBytes = 256 << 10;
// About what memory delivers during a pause. AMD's cores drop the prefetches that come faster.
constexpr int kLinesPerPause = 12;

void pause_core() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// One iteration of a spin wait. Yields the core periodically, and returns true when it did.
bool spin_pause(unsigned& spins) {
  if (++spins % kSpinsPerYield == 0) {
    std::this_thread::yield();
    return true;
  }
  pause_core();
  return false;
}

// The builtin asks x86 only for a shared copy, unless a compiler flag names the instruction.
void prefetch_for_write(const void* line) {
#ifdef __x86_64__
  asm volatile("prefetchw (%0)" : : "r"(line));
#else
  __builtin_prefetch(line, 1);
#endif
}

int current_core() {
#ifdef __linux__
  return sched_getcpu();
#else
  return -1;
#endif
}

// Linux often starts or wakes a worker on the caller's core, and can leave both threads there for
// tens of milliseconds while another core idles. Briefly excluding that core from the worker's
// affinity mask migrates the worker at once.
void migrate_off_core([[maybe_unused]] int core, [[maybe_unused]] int threads) {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) || CPU_COUNT(&allowed) < threads) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (!sched_setaffinity(0, sizeof others, &others)) sched_setaffinity(0, sizeof allowed, &allowed);
#endif
}

struct TaskRange {
  uint32_t first, end;
};

// The owner takes one task from the front of its queue. A thief takes a third of the tasks, up to
// 8, from the back: several at once, because memory is read faster forwards.
TaskRange take_tasks(std::atomic<uint64_t>& bounds, bool is_owner) {
  uint64_t seen = bounds.load(std::memory_order_relaxed);
  for (;;) {
    const uint32_t next = uint32_t(seen), end = uint32_t(seen >> 32);
    if (next >= end) return {0, 0};
    const uint32_t stolen = std::clamp((end - next) / 3, 1u, 8u);
    const uint64_t rest = is_owner ? seen + 1 : seen - (uint64_t{stolen} << 32);
    if (bounds.compare_exchange_weak(seen, rest, std::memory_order_acquire))
      return is_owner ? TaskRange{next, next + 1} : TaskRange{end - stolen, end};
  }
}

int64_t first_task(int64_t tasks, int thread, int threads) {
  return ceil_div(tasks * thread, threads);
}

}  // namespace

struct ThreadPool::Workers {
  const pid_t process = getpid();
  std::vector<std::thread> threads;
  std::atomic<int> caller_core{-1};
  std::mutex mutex;
  std::condition_variable wake;
};

ThreadPool::ThreadPool(int threads) : threads_(threads), workers_(new Workers) {
  require(threads >= 1 && threads <= kMaxThreads, "thread count is out of range");
  queues_.reset(new WorkQueue[threads]);
  try {
    for (int thread = 1; thread < threads; ++thread)
      workers_->threads.emplace_back([this, thread] { worker_loop(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() {
  if (workers_->process == getpid())
    stop();
  else
    (void)workers_.release();  // after a fork the workers do not exist, so join would hang
}

void ThreadPool::stop() {
  {
    std::lock_guard guard(workers_->mutex);
    stopping_ = true;
    ++generation_;
  }
  workers_->wake.notify_all();
  for (auto& thread : workers_->threads) thread.join();
}

void ThreadPool::run_job(int tasks, const void* context, Call call) {
  if (const int core = current_core(); core != workers_->caller_core) workers_->caller_core = core;
  for (int thread = 0; thread < threads_; ++thread) prefetch_for_write(&queues_[thread]);
  prefetch_for_write(&generation_);
  context_.store(context, std::memory_order_relaxed);
  call_ = call;
  publish_hint();
  for (int thread = 0; thread < threads_; ++thread) {
    const uint64_t begin = first_task(tasks, thread, threads_);
    const uint64_t end = first_task(tasks, thread + 1, threads_);
    queues_[thread].bounds.store(end << 32 | begin, std::memory_order_release);
  }
  ++generation_;
  if (sleepers_ > 0 && workers_->process == getpid()) {
    std::lock_guard guard(workers_->mutex);
    workers_->wake.notify_all();
  }
  expected_finished_ += tasks - run_queue(0, 0);
  __builtin_prefetch(&finished_by_workers_);
  for (int owner = 1; owner < threads_; ++owner) expected_finished_ -= run_queue(owner, 0);
  for (unsigned spins = 0;
       finished_by_workers_.load(std::memory_order_acquire) != expected_finished_;) {
    if (!prefetch_more(caller_cursor_, 0)) spin_pause(spins);
  }
}

// Returns how many tasks it ran. call_ and context_ are read only after taking a task: a pending
// task keeps the job alive.
uint32_t ThreadPool::run_queue(int owner, int thread) {
  uint32_t finished = 0;
  for (TaskRange taken; (taken = take_tasks(queues_[owner].bounds, owner == thread)).end;) {
    for (uint32_t task = taken.first; task < taken.end; ++task, ++finished)
      call_(context_.load(std::memory_order_relaxed), task, thread);
  }
  return finished;
}

void ThreadPool::publish_hint() {
  hint_task_bytes_.store(next_hint_.task_bytes, std::memory_order_relaxed);
  hint_stream_stride_.store(next_hint_.stream_stride, std::memory_order_relaxed);
  hint_streams_.store(next_hint_.streams, std::memory_order_relaxed);
  hint_tasks_.store(next_hint_.tasks, std::memory_order_relaxed);
  hint_data_.store(next_hint_.data, std::memory_order_relaxed);
}

// Prefetches a few more cache lines of the hint. Returns false when none are left.
bool ThreadPool::prefetch_more(PrefetchCursor& cursor, int thread) const {
  if (const uint8_t* data = hint_data_.load(std::memory_order_relaxed); data != cursor.source) {
    const uint64_t task_bytes = hint_task_bytes_.load(std::memory_order_relaxed);
    const int tasks = hint_tasks_.load(std::memory_order_relaxed);
    const int streams = hint_streams_.load(std::memory_order_relaxed);
    const uintptr_t start = uintptr_t(data) + first_task(tasks, thread, threads_) * task_bytes;
    const uintptr_t end = uintptr_t(data) + first_task(tasks, thread + 1, threads_) * task_bytes;
    cursor = {data, start, std::min<uintptr_t>(end, start + kMaxPrefetchBytes / streams),
              uintptr_t(hint_stream_stride_.load(std::memory_order_relaxed)), streams};
  }
  if (cursor.next >= cursor.end) return false;
  for (int lines = 0; lines < kLinesPerPause; cursor.next += 64) {
    for (int stream = 0; stream < cursor.streams; ++stream, ++lines)
      __builtin_prefetch(
          reinterpret_cast<const void*>(cursor.next + stream * cursor.stream_stride));
  }
  pause_core();
  return true;
}

void ThreadPool::worker_loop(int thread) {
  Clock::time_point last_migration{};
  PrefetchCursor cursor;
  for (uint32_t seen = 0;;) {
    Clock::time_point idle_since{};
    for (unsigned spins = 0; generation_.load(std::memory_order_acquire) == seen;) {
      if (prefetch_more(cursor, thread) || !spin_pause(spins)) continue;
      if (idle_since == Clock::time_point{}) idle_since = Clock::now();
      if (Clock::now() - idle_since < kSpinBeforeSleep) continue;
      std::unique_lock guard(workers_->mutex);
      ++sleepers_;
      workers_->wake.wait(guard, [&] { return generation_ != seen; });
      --sleepers_;
    }
    seen = generation_.load(std::memory_order_acquire);
    if (stopping_) return;
    // A line can take 300 ns to come from another core, so these are asked for together.
    prefetch_for_write(&queues_[thread]);
    const uintptr_t closure = uintptr_t(context_.load(std::memory_order_relaxed));
    for (int offset = -128; offset < kClosureBytes; offset += 64)
      __builtin_prefetch(reinterpret_cast<const void*>(closure + offset));
    const int core = current_core();
    if (core >= 0 && core == workers_->caller_core &&
        Clock::now() - last_migration > kMigrationInterval) {
      migrate_off_core(core, threads_);
      last_migration = Clock::now();
    }
    for (int distance = 0; distance < threads_; ++distance) {
      // Report now: scanning the other queues is slow when there are many threads.
      if (const uint32_t finished = run_queue((thread + distance) % threads_, thread))
        finished_by_workers_.fetch_add(finished, std::memory_order_release);
    }
  }
}

}  // namespace unpad
