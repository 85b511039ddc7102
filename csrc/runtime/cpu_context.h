#pragma once

#include <atomic>
#include <functional>

#include "runtime/isa.h"
#include "runtime/thread_pool.h"

namespace unpad {

// The instruction set and the thread pool that inference kernels run on.
struct CpuContext {
  CpuContext(const std::string& isa_name, int threads, std::function<void()> on_pause = {})
      : isa(parse_isa(isa_name)), pool(threads), on_pause(std::move(on_pause)) {}

  const Isa isa;
  ThreadPool pool;
  // After pause_wanted is set, the running step unlocks the pool between two instructions and calls
  // on_pause. Other models' steps can run until that returns.
  const std::function<void()> on_pause;
  std::atomic<bool> pause_wanted{false};
};

}  // namespace unpad
