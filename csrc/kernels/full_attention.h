// An encoder's attention within each whole sequence, in int16 products, with no KV cache.
//
// Queries lie across SIMD lanes, so the softmax needs no horizontal reduction and no mask. Since a
// sequence is whole, one scale serves all of a head's keys, and one its values. Keys are packed as
// [key][pair of dimensions], and values as [pair of keys][dimension], in words of two int16.
#pragma once

#include "kernels/rows.h"

namespace unpad {

constexpr int kMaxFullHeadSize = 256;

struct FullAttention {
  Rows queries, keys, values, out;  // the queries may be only some of the rows
  int head_size;
  float scale;
  int sequences;
  const int32_t* offsets;          // of each sequence's keys
  const int32_t* query_sequences;  // ascending
  uint8_t* shared;                 // full_attention_shared_bytes long
};

inline int padded_head_size(int head_size) { return round_up(head_size, 16); }

// A head of a sequence takes up to 4 rows more than its keys: for its scales, and to end in whole
// tiles.
inline int64_t full_attention_shared_bytes(int heads, int head_size, int rows, int sequences) {
  return (rows + int64_t{4} * sequences) * heads * padded_head_size(head_size) * 4;
}

template <Isa>
void attend_fully(const FullAttention& op, ThreadPool& pool);

}  // namespace unpad
