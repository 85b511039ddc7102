// A linear map for each head of a row, as latent attention has before and after it. A task takes
// one head of some rows, so it packs its own input and reads one small matrix.
#pragma once

#include "kernels/projection.h"

namespace unpad {

struct HeadLinear {
  static constexpr int kTaskRows = 96;

  Matrix matrix;  // all heads concatenated, each padded to whole panels
  int heads;
  int outputs;  // of each head. Columns that the matrix does not take are copied after them.
  Rows x, out;

  // Scratch holds the projection's own, then a task's packed rows.
  int64_t packed_x_offset() const { return round_up(projection_scratch_bytes(matrix), 64); }
  int64_t scratch_bytes() const { return packed_x_offset() + kTaskRows * packed_row_bytes(matrix); }
};

template <Isa>
void project_heads(const HeadLinear& op, const Workspace& workspace);

}  // namespace unpad
