// Reduces one row of logits to what was asked for. Filters become a threshold on the score, found
// by selection, so the vocabulary is never sorted. backends/base.py describes the fields.
#pragma once

#include <span>

#include "kernels/rows.h"

namespace unpad {

constexpr int kNotFinite = -1, kAllBanned = -2;

struct Ranked {
  int32_t id;
  float key;
};

// Memory that the caller provides, and how much of it was filled.
struct Ranking {
  int wanted = 0;
  int found = 0;
  int32_t* ids = nullptr;
  float *scores = nullptr, *keys = nullptr, *logprobs = nullptr;
};

struct Readout {
  float* kept_logits = nullptr;
  bool wants_logprob = false;
  int target = -1;
  bool normalise = false;
  std::span<const int32_t> repeated, biased, allowed;
  bool restricted = false;  // to `allowed`, even if that is empty
  float repetition_penalty = 1;
  const float* biases = nullptr;
  float temperature = 0;
  int top_k = 0, keep_at_least = 1;
  double top_p = 1, min_p = 0, draw = 0;
  std::span<const double> draws;

  int token = kNotFinite;
  float logprob = 0;
  Ranking likeliest, candidates;
};

inline int64_t readout_row_floats(int vocabulary) { return round_up(vocabulary, 16); }

// The changed scores, and a list that can hold every id.
inline int64_t readout_scratch_bytes(int vocabulary) {
  return readout_row_floats(vocabulary) * (sizeof(float) + sizeof(Ranked));
}

// `logits` has room for readout_row_floats.
template <Isa>
void read_out(float* logits, int vocabulary, Readout& readout, uint8_t* scratch);

}  // namespace unpad
