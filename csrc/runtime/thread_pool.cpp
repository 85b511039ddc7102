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

// Long enough to bridge the Python between two steps; waking a sleeper costs about 100 us.
constexpr auto kSpinBeforeSleep = std::chrono::microseconds(1000);
constexpr auto kTimeBetweenMoves = std::chrono::milliseconds(20);
constexpr int kSpinsPerYield = 128;
// Half of the smallest second-level cache in use.
constexpr int64_t kMostLookahead = 256 << 10;

// Spins, but lets a thread that has real work take the core now and then.
bool relax(unsigned& spins) {
  if (++spins % kSpinsPerYield == 0) {
    std::this_thread::yield();
    return true;
  }
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
  return false;
}

int current_core() {
#ifdef __linux__
  return sched_getcpu();
#else
  return -1;
#endif
}

// Linux often starts or wakes a worker on its caller's core, and can leave both there for tens of
// milliseconds beside an idle one. A moment's change of affinity moves it at once.
void leave_core([[maybe_unused]] int core, [[maybe_unused]] int threads) {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) || CPU_COUNT(&allowed) < threads) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (!sched_setaffinity(0, sizeof others, &others)) sched_setaffinity(0, sizeof allowed, &allowed);
#endif
}

struct Claim {
  uint32_t first, end;
};

// The owner takes one task from the front. A thief takes a few from the back, since memory is read
// faster forwards, but leaves the owner twice as many.
Claim claim(std::atomic<uint64_t>& bounds, bool own) {
  uint64_t seen = bounds.load(std::memory_order_relaxed);
  for (;;) {
    const uint32_t next = uint32_t(seen), end = uint32_t(seen >> 32);
    if (next >= end) return {0, 0};
    const uint32_t stolen = std::clamp((end - next) / 3, 1u, 8u);
    const uint64_t rest = own ? seen + 1 : seen - (uint64_t{stolen} << 32);
    if (bounds.compare_exchange_weak(seen, rest, std::memory_order_acquire))
      return own ? Claim{next, next + 1} : Claim{end - stolen, end};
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
  ranges_.reset(new Range[threads]);
  try {
    for (int thread = 1; thread < threads; ++thread)
      workers_->threads.emplace_back([this, thread] { work(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() {
  if (workers_->process == getpid())
    stop();
  else
    (void)workers_.release();  // joining threads that a fork left behind would never return
}

void ThreadPool::stop() {
  {
    std::lock_guard guard(workers_->mutex);
    stopping_ = true;
    ++jobs_;
  }
  workers_->wake.notify_all();
  for (auto& thread : workers_->threads) thread.join();
}

void ThreadPool::run_job(int tasks, const void* context, Call call) {
  if (const int core = current_core(); core != workers_->caller_core) workers_->caller_core = core;
  context_ = context;
  call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  for (int thread = 0; thread < threads_; ++thread) {
    const uint64_t begin = first_task(tasks, thread, threads_);
    const uint64_t end = first_task(tasks, thread + 1, threads_);
    ranges_[thread].bounds.store(end << 32 | begin, std::memory_order_release);
  }
  ++jobs_;
  if (sleepers_ > 0 && workers_->process == getpid()) {
    std::lock_guard guard(workers_->mutex);
    workers_->wake.notify_all();
  }
  drain(0);
  for (unsigned spins = 0; unfinished_.load(std::memory_order_acquire) > 0;) {
    if (!look_ahead(callers_lookahead_, 0)) relax(spins);
  }
}

// The job is read only after a claim: an unfinished task keeps it alive.
void ThreadPool::drain(int thread) {
  for (int distance = 0; distance < threads_; ++distance) {
    auto& bounds = ranges_[(thread + distance) % threads_].bounds;
    int finished = 0;
    for (Claim taken; (taken = claim(bounds, distance == 0)).end;) {
      for (uint32_t task = taken.first; task < taken.end; ++task, ++finished)
        call_(context_, task, thread);
    }
    // Before looking through the other ranges, which takes a while when there are many.
    if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
  }
}

void ThreadPool::expect(const Upcoming& upcoming) {
  upcoming_part_bytes_.store(upcoming.part_bytes, std::memory_order_relaxed);
  upcoming_parts_.store(upcoming.parts, std::memory_order_relaxed);
  upcoming_data_.store(upcoming.data, std::memory_order_relaxed);
}

// Fetches a few more lines. False when there is nothing left to fetch.
bool ThreadPool::look_ahead(Lookahead& lookahead, int thread) const {
  if (const uint8_t* data = upcoming_data_.load(std::memory_order_relaxed);
      data != lookahead.source) {
    const uint64_t part_bytes = upcoming_part_bytes_.load(std::memory_order_relaxed);
    const int parts = upcoming_parts_.load(std::memory_order_relaxed);
    const uintptr_t start = uintptr_t(data) + first_task(parts, thread, threads_) * part_bytes;
    const uintptr_t end = uintptr_t(data) + first_task(parts, thread + 1, threads_) * part_bytes;
    lookahead = {data, start, std::min<uintptr_t>(end, start + kMostLookahead)};
  }
  if (lookahead.next >= lookahead.end) return false;
  for (int line = 0; line < 4; ++line, lookahead.next += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(lookahead.next));
  return true;
}

void ThreadPool::work(int thread) {
  Clock::time_point moved{};
  Lookahead lookahead;
  for (uint32_t seen = 0;;) {
    Clock::time_point idle_since{};
    for (unsigned spins = 0; jobs_.load(std::memory_order_acquire) == seen;) {
      if (look_ahead(lookahead, thread) || !relax(spins)) continue;
      if (idle_since == Clock::time_point{}) idle_since = Clock::now();
      if (Clock::now() - idle_since < kSpinBeforeSleep) continue;
      std::unique_lock guard(workers_->mutex);
      ++sleepers_;
      workers_->wake.wait(guard, [&] { return jobs_ != seen; });
      --sleepers_;
    }
    seen = jobs_.load(std::memory_order_acquire);
    if (stopping_) return;
    const int core = current_core();
    if (core >= 0 && core == workers_->caller_core && Clock::now() - moved > kTimeBetweenMoves) {
      leave_core(core, threads_);
      moved = Clock::now();
    }
    drain(thread);
  }
}

}  // namespace unpad
