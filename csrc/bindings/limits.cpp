#include "kernels/limits.h"

#include <nanobind/stl/string.h>

#include <chrono>
#include <cstring>

#include "bindings/bindings.h"
#include "runtime/check.h"
#include "runtime/memory.h"
#include "runtime/processor.h"

namespace unpad {

using namespace nb::literals;

namespace {

template <class Body>
double seconds(const Body& body) {
  const auto start = std::chrono::steady_clock::now();
  body();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// The best of several ways to read a buffer that no cache holds.
double read_bandwidth(int threads) {
  Processor processor(usable_isas().front(), threads);
  Memory memory(int64_t{1} << 30);
  processor.pool.run(1024,
                     [&](int task, int) { std::memset(memory.data() + (task << 20), 1, 1 << 20); });
  double best = 0;
  for (int streams : {1, 2, 4, 8}) {
    best = std::max(best, memory.size() / seconds([&] {
                            UNPAD_DISPATCH(processor.isa, read_memory, memory.data(), memory.size(),
                                           streams, processor.pool);
                          }));
  }
  return best;
}

double multiply_rate(int threads, const std::string& dtype) {
  require(dtype == "f32" || dtype == "int8", "the type is f32 or int8");
  Processor processor(usable_isas().front(), threads);
  double best = 0;
  for (int trial = 0; trial < 3; ++trial) {
    double operations = 0;
    const double time = seconds([&] {
      operations = UNPAD_DISPATCH_INTEGER(processor.isa, multiply_registers, dtype == "int8",
                                          1 << 22, processor.pool);
    });
    best = std::max(best, operations / time);
  }
  return best;
}

}  // namespace

void bind_limits(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  module.def("read_bandwidth", &read_bandwidth, "threads"_a, unlocked);
  module.def("multiply_rate", &multiply_rate, "threads"_a, "dtype"_a, unlocked);
}

}  // namespace unpad
