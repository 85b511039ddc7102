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

// Memory in which a kernel keeps indices. A value that lay over it would turn them into anything.
inline uint8_t* own_range(const Program& program, int64_t offset, int64_t bytes,
                          std::initializer_list<View> values) {
  uint8_t* const start = program.arena_range(offset, bytes);
  for (const View& view : values) {
    const int64_t floats = int64_t{view.stride} * (program.limits.rows - 1) + view.width;
    require(!view.width || view.offset >= offset + bytes || view.offset + 4 * floats <= offset,
            "a value lies over an instruction's own memory");
  }
  return start;
}

void bind_row_instructions(nb::module_& module, nb::class_<Program>& program);
void bind_expert_instructions(nb::module_& module, nb::class_<Program>& program);
void bind_hidden_state(nb::class_<Program>& program);
void bind_sequence_instructions(nb::module_& module, nb::class_<Program>& program);

}  // namespace unpad
