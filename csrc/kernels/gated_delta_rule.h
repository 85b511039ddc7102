// Gated DeltaNet for inference. Prefill and decode run the same sequential recurrence.
//
// A head's state is [group of 16 value columns][key size][16]. Columns are independent, so a group
// stays in L1 for many rows, and no horizontal sum is needed. A single pass over the state updates
// it and multiplies it by both the query and the next row's key.
#pragma once

#include "kernels/recurrent.h"

namespace unpad {

struct GatedDeltaRule {
  StateSlots slots;
  Rows q, k, v, a, b, out;
  int key_size;
  bool tiled;                // value head h uses key head h % key_heads, instead of h / ratio
  const float* decay_rates;  // -exp(A_log); this and dt_bias are per head
  const float* dt_bias;
};

template <Isa>
void gated_delta_rule(const GatedDeltaRule& op, ThreadPool& pool);

}  // namespace unpad
