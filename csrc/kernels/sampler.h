// The sampler: from one row of logits to a token, log-probabilities and top-k lists.
//
// The row is padded with -inf to whole vectors, so scans have no tail. Top-k, top-p and min-p
// reduce to one score threshold, found by partial selection, so the vocabulary is never sorted.
#pragma once

#include <span>

#include "kernels/rows.h"

namespace unpad {

constexpr int kNotFinite = -1, kAllBanned = -2;

struct ScoredToken {
  int32_t id;
  float key;
};

// The best `k` tokens, in arrays that the caller provides. `size` entries were written.
struct TopK {
  int k = 0;
  int size = 0;
  int32_t* ids = nullptr;
  float *scores = nullptr, *keys = nullptr, *logprobs = nullptr;
};

// One row's request, then its results. backends/base.py describes the fields, under SampleParams
// and SampleOutput.
struct SampleParams {
  float* logits_out = nullptr;
  bool wants_logprob = false;
  int target = -1;
  bool normalise = false;
  std::span<const int32_t> repeated, biased, allowed;
  bool restricted = false;  // only ids in `allowed` may be chosen, even if it is empty
  float repetition_penalty = 1;
  const float* biases = nullptr;
  int timestamps_from = 0;  // 0 for none
  bool renormalise = false;
  float temperature = 0;
  int top_k = 0, keep_at_least = 1;
  double top_p = 1, min_p = 0, draw = 0;
  std::span<const double> draws;

  // Results.
  int token = kNotFinite;
  float logprob = 0;
  TopK top_logprobs, candidates;
};

inline int64_t logits_row_floats(int vocabulary) { return round_up(vocabulary, 16); }

// Scratch holds the processed logits and a list with room for every token.
inline int64_t sampler_scratch_bytes(int vocabulary) {
  return logits_row_floats(vocabulary) * (sizeof(float) + sizeof(ScoredToken));
}

// `logits` must have room for logits_row_floats(vocabulary) floats.
template <Isa>
void sample(float* logits, int vocabulary, SampleParams& params, uint8_t* scratch);

}  // namespace unpad
