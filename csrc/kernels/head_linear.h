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
  std::span<const AdapterRows> adapted;
  const Lora* const* loras = nullptr;  // by head, then by adapter
  int max_rank = 0;

  // Scratch holds the projection's own, then a task's x A^T, then its packed rows.
  int64_t hidden_offset() const {
    const int64_t for_adapters = max_rank ? lora_scratch_bytes(matrix.inputs) : 0;
    return round_up(std::max(projection_scratch_bytes(matrix), for_adapters), 64);
  }
  int64_t packed_x_offset() const { return hidden_offset() + int64_t{kTaskRows} * max_rank * 4; }
  int64_t scratch_bytes() const { return packed_x_offset() + kTaskRows * packed_row_bytes(matrix); }
};

template <Isa>
void project_heads(const HeadLinear& op, const Workspace& workspace);

}  // namespace unpad
