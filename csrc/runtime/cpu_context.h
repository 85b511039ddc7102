#pragma once

#include "runtime/isa.h"
#include "runtime/thread_pool.h"

namespace unpad {

// The instruction set and the thread pool that inference kernels run on.
struct CpuContext {
  CpuContext(const std::string& isa_name, int threads) : isa(parse_isa(isa_name)), pool(threads) {}

  const Isa isa;
  ThreadPool pool;
};

}  // namespace unpad
