// Python builds a program by calling one method for each instruction.
#pragma once

#include "bindings/bindings.h"
#include "runtime/program.h"

namespace unpad {

// An empty array stands for an absent one.
using Floats = Array<const float>;

inline const float* keep(Program& program, const Floats& values, int64_t size,
                         bool optional = false) {
  require(int64_t(values.size()) == size || (optional && values.size() == 0),
          "a weight has the wrong size");
  return program.keep({values.data(), values.size()});
}

// Checks a value that an instruction reads row by row while it writes `out`.
inline void check_beside(const Program& program, const View& view, int width, const View& out,
                         bool optional = false) {
  if (optional && !view.width) return;
  program.check(view, width);
  require(view.outputs == out.outputs, "values have different rows");
}

void bind_row_instructions(nb::module_& module, nb::class_<Program>& program);
void bind_expert_instructions(nb::module_& module, nb::class_<Program>& program);
void bind_kept_rows(nb::class_<Program>& program);
void bind_sequence_instructions(nb::module_& module, nb::class_<Program>& program);

}  // namespace unpad
