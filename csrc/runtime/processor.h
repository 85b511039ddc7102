#pragma once

#include "runtime/isa.h"
#include "runtime/thread_pool.h"

namespace unpad {

// Where kernels run: an instruction set and a pool of threads.
struct Processor {
  Processor(const std::string& isa_name, int threads) : isa(isa_named(isa_name)), pool(threads) {}

  const Isa isa;
  ThreadPool pool;
};

}  // namespace unpad
