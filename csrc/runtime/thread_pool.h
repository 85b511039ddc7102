// A work-stealing thread pool for jobs as short as a few microseconds.
//
// Each thread starts with a contiguous range of the job's tasks, so it streams through adjacent
// weights, and then steals from the back of other threads' ranges. There is no barrier: a job ends
// when its tasks are done, so a descheduled idle thread delays nothing. Idle threads prefetch the
// start of their share of the next matmul's weights, which keeps memory busy between jobs.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace unpad {

// Memory that the next job will read: task i reads `task_bytes` from data + i * task_bytes, and the
// same range of each later stream.
struct PrefetchHint {
  const uint8_t* data = nullptr;
  int64_t task_bytes = 0;
  int tasks = 0;
  int streams = 1;
  int64_t stream_stride = 0;
};

class ThreadPool {
 public:
  static constexpr int kMaxThreads = 1024;

  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return threads_; }

  // Calls body(task, thread) for each task in [0, tasks). The caller is thread 0. The body must not
  // throw. One caller at a time: hold lock() around a series of jobs.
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

  // Sets what idle threads prefetch from the next job on. Affects only speed.
  void set_prefetch_hint(const PrefetchHint& hint) { next_hint_ = hint; }

  // Serialises callers. After a fork the child has no workers, and the caller runs every task.
  std::unique_lock<std::mutex> lock() { return std::unique_lock(caller_mutex_); }

 private:
  using Call = void (*)(const void*, int, int);
  struct alignas(128) WorkQueue {
    std::atomic<uint64_t> bounds{0};  // next task in the low half, end in the high half
  };
  struct Workers;
  struct PrefetchCursor {
    const uint8_t* source = nullptr;
    uintptr_t next = 0, end = 0, stream_stride = 0;
    int streams = 1;
  };

  void run_job(int tasks, const void* context, Call call);
  void publish_hint();
  uint32_t run_queue(int owner, int thread);
  bool prefetch_more(PrefetchCursor& cursor, int thread) const;
  void worker_loop(int thread);
  void stop();

  const int threads_;
  std::unique_ptr<WorkQueue[]> queues_;
  std::unique_ptr<Workers> workers_;
  std::mutex caller_mutex_;
  alignas(128) PrefetchCursor caller_cursor_;
  PrefetchHint next_hint_;
  uint32_t expected_finished_ = 0;

  alignas(128) std::atomic<uint32_t> generation_{0};
  std::atomic<bool> stopping_{false};
  std::atomic<const void*> context_{nullptr};
  Call call_ = nullptr;
  // Not updated together: a worker may read a mix of two hints, which only wastes a prefetch.
  std::atomic<const uint8_t*> hint_data_{nullptr};
  std::atomic<int64_t> hint_task_bytes_{0}, hint_stream_stride_{0};
  std::atomic<int> hint_tasks_{0}, hint_streams_{1};
  alignas(128) std::atomic<uint32_t> finished_by_workers_{0};  // tasks of all jobs
  alignas(128) std::atomic<int> sleepers_{0};
};

}  // namespace unpad
