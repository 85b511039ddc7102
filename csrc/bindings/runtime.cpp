#include <nanobind/stl/function.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "runtime/cpu_context.h"
#include "runtime/memory.h"

namespace unpad {

using namespace nb::literals;

void bind_runtime(nb::module_& module) {
  module.def("instruction_sets", &supported_isa_names);
  module.attr("MAX_THREADS") = ThreadPool::kMaxThreads;

  nb::class_<CpuContext>(module, "CpuContext")
      .def(nb::init<const std::string&, int, std::function<void()>>(), "instruction_set"_a,
           "threads"_a, "on_pause"_a.none() = nb::none())
      .def("pause", [](CpuContext& self) { self.pause_wanted = true; })
      .def_prop_ro("threads", [](const CpuContext& self) { return self.pool.threads(); });

  nb::class_<Memory>(module, "Memory")
      .def(nb::init<int64_t, bool>(), "bytes"_a, "huge_pages"_a = true)
      .def(
          "view",
          [](Memory& self, int64_t offset, int64_t bytes) {
            return nb::ndarray<nb::numpy, uint8_t>(self.range(offset, bytes), {size_t(bytes)});
          },
          "offset"_a, "bytes"_a, nb::rv_policy::reference_internal)
      .def(
          "populate", [](Memory& self, CpuContext& cpu) { self.populate(cpu.pool); },
          nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace unpad
