// Threads for kernels that run between PyTorch's ops.
//
// PyTorch's OpenMP workers spin for a while after each op, and would take the cores from a pool of
// our own. So the tasks go to those workers, through the OpenMP runtime that is already loaded.
// Where there is none, threads are started for the job.
#pragma once

#include <cstdint>

namespace unpad {

class Team {
 public:
  explicit Team(int threads);

  int threads() const { return threads_; }

  // Calls body(task, thread) for each task in [0, tasks), with subnormal numbers flushed to zero:
  // decaying states pass through them, at a hundred cycles an operation. The body must not throw.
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
