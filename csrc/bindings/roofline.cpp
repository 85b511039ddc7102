#include "kernels/roofline.h"

#include <nanobind/stl/string.h>

#include <chrono>
#include <cstring>

#include "bindings/bindings.h"
#include "runtime/check.h"
#include "runtime/cpu_context.h"
#include "runtime/memory.h"

namespace unpad {

using namespace nb::literals;

namespace {

template <class Body>
double seconds(const Body& body) {
  const auto start = std::chrono::steady_clock::now();
  body();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// Bytes per second for a buffer larger than any cache, with the best number of streams.
double read_bandwidth(int threads) {
  CpuContext cpu(supported_isa_names().front(), threads);
  Memory memory(int64_t{1} << 30);
  cpu.pool.run(1024, [&](int task, int) { std::memset(memory.data() + (task << 20), 1, 1 << 20); });
  double best = 0;
  for (int streams : {1, 2, 4, 8}) {
    best = std::max(best, memory.size() / seconds([&] {
                            UNPAD_DISPATCH(cpu.isa, read_memory, memory.data(), memory.size(),
                                           streams, cpu.pool);
                          }));
  }
  return best;
}

double multiply_rate(int threads, const std::string& dtype) {
  require(dtype == "f32" || dtype == "bf16" || dtype == "int8", "dtype must be f32, bf16 or int8");
  CpuContext cpu(supported_isa_names().front(), threads);
  double best = 0;
  for (int trial = 0; trial < 3; ++trial) {
    double operations = 0;
    const double time = seconds([&] {
      operations = dispatch(cpu.isa, [&]<Isa I>() {
        if (dtype == "bf16") return peak_multiply_adds<isa_row(I).bf16>(false, 1 << 22, cpu.pool);
        return peak_multiply_adds<isa_row(I).quantised>(dtype == "int8", 1 << 22, cpu.pool);
      });
    });
    best = std::max(best, operations / time);
  }
  return best;
}

}  // namespace

void bind_roofline(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  module.def("read_bandwidth", &read_bandwidth, "threads"_a, unlocked);
  module.def("multiply_rate", &multiply_rate, "threads"_a, "dtype"_a, unlocked);
}

}  // namespace unpad
