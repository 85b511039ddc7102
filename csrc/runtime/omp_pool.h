// The thread pool of the training kernels, which run between PyTorch's ops.
//
// PyTorch's OpenMP workers spin for a while after each op, and would compete for the cores with a
// ThreadPool. So tasks run on those workers, through the OpenMP runtime that PyTorch has loaded.
// Without an OpenMP runtime, each job starts its own threads.
#pragma once

#include <cstdint>

namespace unpad {

class OmpPool {
 public:
  explicit OmpPool(int threads);

  int threads() const { return threads_; }

  // Calls body(task, thread) for each task in [0, tasks). The body must not throw. Denormals are
  // flushed to zero on x86: decaying states reach them, at a hundred cycles per operation.
  template <class Body>
  void run(int64_t tasks, const Body& body) const {
    run_job(tasks, &body, [](const void* context, int64_t task, int thread) {
      (*static_cast<const Body*>(context))(task, thread);
    });
  }

 private:
  void run_job(int64_t tasks, const void* context, void (*call)(const void*, int64_t, int)) const;

  const int threads_;
};

}  // namespace unpad
