// A persistent pool for jobs as short as a few microseconds.
//
// Each thread owns a contiguous range of a job's tasks, so it streams through adjacent weights,
// and steals from the far end of other ranges when it runs out. A job ends when its tasks are
// done, not when every thread has checked in: a descheduled thread holds nobody up.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace unpad {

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

  // In the child of a fork the workers are gone, and the caller does all the tasks itself.
  std::unique_lock<std::mutex> lock() { return std::unique_lock(caller_); }

 private:
  using Call = void (*)(const void*, int, int);
  struct alignas(128) Range {
    std::atomic<uint64_t> bounds{0};  // next task in the low half, end in the high half
  };
  struct Workers;

  void run_job(int tasks, const void* context, Call call);
  void drain(int thread);
  void work(int thread);
  void stop();

  const int threads_;
  std::unique_ptr<Range[]> ranges_;
  std::unique_ptr<Workers> workers_;
  std::mutex caller_;

  alignas(128) std::atomic<uint32_t> jobs_{0};
  const void* context_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<int> sleepers_{0};
};

}  // namespace unpad
