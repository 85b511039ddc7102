// Gated DeltaNet for inference, as one sequential recurrence whatever the chunk's length.
//
// A head's state is [16 value columns' group][key size][16]. Columns do not depend on each other,
// so a group stays in the first-level cache for many rows, and no lanes are added together. One
// pass over it updates it, reads it with the query, and reads it with the next row's key.
#pragma once

#include "kernels/recurrent.h"

namespace unpad {

struct GatedDeltaRule {
  Slots slots;
  Rows q, k, v, a, b, out;
  int key_size;
  bool tiled;          // key heads serve the value heads in turn, not in runs
  const float* rates;  // -exp(A_log); these two by head
  const float* dt_bias;
};

template <Isa>
void gated_delta_rule(const GatedDeltaRule& op, ThreadPool& pool);

}  // namespace unpad
