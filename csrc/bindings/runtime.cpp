#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "runtime/memory.h"
#include "runtime/processor.h"

namespace unpad {

using namespace nb::literals;

void bind_runtime(nb::module_& module) {
  module.def("instruction_sets", &usable_isas);
  module.attr("MAX_THREADS") = ThreadPool::kMaxThreads;

  nb::class_<Processor>(module, "CpuContext")
      .def(nb::init<const std::string&, int>(), "instruction_set"_a, "threads"_a)
      .def_prop_ro("threads", [](const Processor& self) { return self.pool.threads(); });

  nb::class_<Memory>(module, "Memory")
      .def(nb::init<int64_t>(), "bytes"_a)
      .def(
          "populate", [](Memory& self, Processor& processor) { self.populate(processor.pool); },
          nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace unpad
