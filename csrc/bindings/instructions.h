// Python builds a Program by calling one add_* method per instruction.
#pragma once

#include "bindings/bindings.h"
#include "runtime/program.h"

namespace unpad {

// An empty array means that an optional weight is absent.
using Floats = Array<const float>;

inline const float* copy_weight(Program& program, const Floats& values, int64_t size,
                                bool optional = false) {
  require(int64_t(values.size()) == size || (optional && values.size() == 0),
          "a weight has the wrong size");
  return program.copy_constant({values.data(), values.size()});
}

// Checks an input's bounds and width, and that it has the same rows as `out`.
inline void check_input(const Program& program, const View& view, int width, const View& out,
                        bool optional = false) {
  if (optional && !view.width) return;
  program.check_view(view, width);
  require(view.per_output == out.per_output, "an instruction mixes token rows and output rows");
}

// Reserves arena memory in which a kernel stores indices. None of the instruction's values may
// overlap it: a corrupted index would cause an out-of-bounds access.
inline uint8_t* private_range(const Program& program, int64_t offset, int64_t bytes,
                              std::initializer_list<View> values) {
  uint8_t* const start = program.arena_range(offset, bytes);
  for (const View& view : values) {
    const int64_t floats = int64_t{view.stride} * (program.limits.rows - 1) + view.width;
    require(!view.width || view.offset >= offset + bytes || view.offset + 4 * floats <= offset,
            "a value overlaps an instruction's private buffer");
  }
  return start;
}

void bind_row_instructions(nb::module_& module, nb::class_<Program>& program);
void bind_expert_instructions(nb::module_& module, nb::class_<Program>& program);
void bind_hidden_state(nb::class_<Program>& program);
void bind_sequence_instructions(nb::module_& module, nb::class_<Program>& program);

}  // namespace unpad
