// A persistent pool for jobs as short as a few microseconds.
//
// Each thread owns a contiguous range of a job's tasks, so it streams through adjacent weights,
// and steals from the far end of other ranges when it runs out. A job ends when its tasks are
// done, not when every thread has checked in: a descheduled thread holds nobody up. A thread that
// waits fetches the start of its share of the next weights, so memory stays busy between jobs.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace unpad {

// Memory that a later job will read from end to end, a part to a task.
struct Upcoming {
  const uint8_t* data = nullptr;
  int64_t part_bytes = 0;
  int parts = 0;
};

class ThreadPool {
 public:
  static constexpr int kMaxThreads = 1024;

  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return threads_; }

  // Calls body(task, thread) for each task in [0, tasks). The caller is thread 0. The body must
  // not throw. One caller at a time: hold lock() around a run of jobs.
  template <class Body>
  void run(int tasks, const Body& body) {
    if (tasks == 1 || threads_ == 1) {
      for (int task = 0; task < tasks; ++task) body(task, 0);
    } else if (tasks > 0) {
      run_job(tasks, &body, [](const void* context, int task, int thread) {
        (*static_cast<const Body*>(context))(task, thread);
      });
    }
  }

  // Only a hint, which holds from the next job on.
  void expect(const Upcoming& upcoming);

  // In the child of a fork the workers are gone, and the caller does all the tasks itself.
  std::unique_lock<std::mutex> lock() { return std::unique_lock(caller_); }

 private:
  using Call = void (*)(const void*, int, int);
  struct alignas(128) Range {
    std::atomic<uint64_t> bounds{0};  // next task in the low half, end in the high half
  };
  struct Workers;
  struct Lookahead {
    const uint8_t* source = nullptr;
    uintptr_t next = 0, end = 0;
  };

  void run_job(int tasks, const void* context, Call call);
  void drain(int thread);
  bool look_ahead(Lookahead& lookahead, int thread) const;
  void work(int thread);
  void stop();

  const int threads_;
  std::unique_ptr<Range[]> ranges_;
  std::unique_ptr<Workers> workers_;
  std::mutex caller_;
  alignas(128) Lookahead callers_lookahead_;

  alignas(128) std::atomic<uint32_t> jobs_{0};
  const void* context_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> stopping_{false};
  // A late thread may see a mix of two hints, and fetch something useless.
  std::atomic<const uint8_t*> upcoming_data_{nullptr};
  std::atomic<int64_t> upcoming_part_bytes_{0};
  std::atomic<int> upcoming_parts_{0};
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<int> sleepers_{0};
};

}  // namespace unpad
