// The types that inference kernels share: a row-major float view, and threads with scratch memory.
#pragma once

#include <cstdint>

#include "runtime/check.h"
#include "runtime/isa.h"
#include "runtime/thread_pool.h"

namespace unpad {

struct Rows {
  float* data = nullptr;
  int count = 0;
  int width = 0;
  int64_t stride = 0;

  float* operator[](int64_t row) const { return data + row * stride; }
  Rows slice(int first, int rows) const { return {(*this)[first], rows, width, stride}; }
};

enum class Format;
struct MatmulKernel;
using MatmulTable = const MatmulKernel& (*)(Format);

// The thread pool, per-thread scratch memory, and this CPU's matmul kernels (matmul.h).
struct Workspace {
  ThreadPool& pool;
  uint8_t* memory;
  int64_t bytes_per_thread;
  MatmulTable matmul;

  template <class T>
  T* scratch(int thread) const {
    return reinterpret_cast<T*>(memory + thread * bytes_per_thread);
  }
};

// Calls body(row, thread) for each row, in tasks of about 8192 elements to amortise dispatch.
template <class Body>
void for_each_row(ThreadPool& pool, int rows, int width, const Body& body) {
  const int per_task = ceil_div(8192, width);
  pool.run(ceil_div(rows, per_task), [&](int task, int thread) {
    for (int row = task * per_task; row < rows && row < (task + 1) * per_task; ++row)
      body(row, thread);
  });
}

}  // namespace unpad
