// Attention of a few queries of one sequence over one partition of an int16 KV cache, in one call.
//
// The scores stay in L1, and the output in registers over all the pages, which takes 32 registers
// of 512 bits. The result has the same bits as attention_block.h's page by page.
#pragma once

#include "kernels/attention.h"

namespace unpad {

struct AttentionTile {
  static constexpr int kMaxQueries = 12;

  const KVCache& cache;
  float* scores;  // scratch
  // The output is a SoftmaxAccumulator's memory. Both are of a whole block of queries.
  float* out;
  int block_queries;
  const float* queries;
  int first_query, count;
  // What each query sees, counted from the partition's start. It may be nothing.
  int first_keys[kMaxQueries], last_keys[kMaxQueries];
  const uint8_t* pages[kPartitionPages];  // the head's keys, in each page that a query sees
  const uint8_t* next_keys;               // to prefetch
};

}  // namespace unpad
