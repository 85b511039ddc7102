// Attention's online softmax: the weights within one partition of the keys, and the merging of the
// partitions' results.
#pragma once

#include "kernels/attention_scores.h"

namespace unpad::UNPAD_SIMD {

// Online softmax state per query: the unnormalised output, the maximum score and the sum of
// exponentials.
struct SoftmaxAccumulator {
  float* values;  // [chunk][query][32]
  int queries, chunks;

  static int64_t floats(int queries, int chunks) { return queries * (chunks * kPanel + 16); }
  float* chunk(int index, int query) const { return values + (index * queries + query) * kPanel; }
  float& row_max(int query) const { return chunk(chunks, 0)[query]; }
  float& row_sum(int query) const { return chunk(chunks, 0)[queries + query]; }
  // While the output is still summed in int32, its scale.
  float& int_scale(int query) const { return chunk(chunks, 0)[2 * queries + query]; }

  void clear_values() const { std::fill_n(values, chunks * queries * kPanel, 0.0f); }
  void clear_totals() const {
    for (int query = 0; query < queries; ++query)
      row_max(query) = -kInfinity, row_sum(query) = 0, int_scale(query) = 0;
  }

  // Adds a partition's result for queries [first, end). Its output is int32 if `integers`.
  void merge(const SoftmaxAccumulator& next, bool integers, int first, int end) const {
    F32 new_maxes{}, old_scales{}, next_scales{};  // of kLanes queries
    for (int query = first; query < end; ++query) {
      const int lane = (query - first) % kLanes;
      if (lane == 0) {
        const F32 old_maxes = load_partial(&row_max(query), end - query);
        const F32 next_maxes = load_partial(&next.row_max(query), end - query);
        new_maxes = max(old_maxes, next_maxes);
        old_scales = exp(old_maxes - new_maxes), next_scales = exp(next_maxes - new_maxes);
      }
      if (next.row_sum(query) == 0) continue;
      const F32 old_scale = splat(old_scales[lane]), next_scale = splat(next_scales[lane]);
      const float int_scale = next.int_scale(query);
      row_max(query) = new_maxes[lane];
      row_sum(query) = row_sum(query) * old_scale[0] + next.row_sum(query) * next_scale[0];
      float *to = chunk(0, query), *from = next.chunk(0, query);
      const int stride = queries * kPanel;
      for (int left = chunks; left > 0; --left, to += stride, from += stride) {
        // Another core may have written it, and the stride hides it from hardware prefetchers.
        __builtin_prefetch(from + 2 * kPanel), __builtin_prefetch(from + 2 * kPanel + 16);
        UNPAD_UNROLL
        for (int i = 0; i < kPanel; i += kLanes) {
          const F32 sum = integers ? to_float(load<I32>(from + i)) * int_scale : load(from + i);
          store(to + i, fma(sum, next_scale, load(to + i) * old_scale));
        }
      }
    }
  }
};

struct QueryScores {
  ScoreRow row;
  int query, head, position;  // the position counts from the partition's start
};

// The fused softmax takes 32 wide registers, and scores in base 2.
template <bool kInt16>
constexpr bool kFusedSoftmax = kInt16 && kLanes == 16;

// Takes up to kLanes queries, and each one's `largest` score in every lane. Leaves their totals in
// `out`, and int16 weights rounded and paired.
template <bool kInt16, class Prefetch>
UNPAD_INLINE void scores_to_weights(const QueryScores* batch, int count, F32 (&largest)[kLanes],
                                    const SoftmaxAccumulator& out, const Prefetch& prefetch) {
  F32 sums[kLanes], scaled_sums[kLanes];
  for (int i = count; i < kLanes; ++i) largest[i] = sums[i] = scaled_sums[i] = splat(1);
  F32 row_max = max_each(largest);
  for (int i = 0; i < count; ++i) {
    const ScoreRow row = batch[i].row;
    if constexpr (!kInt16) prefetch();
    if constexpr (kFusedSoftmax<kInt16>) {
      const WeightTotals totals = row.weigh(row_max[i]);
      sums[i] = totals.sum, largest[i] = totals.scaled_max, scaled_sums[i] = totals.scaled_sum;
    } else {
      sums[i] = row.exponentiate(row_max[i]);
    }
  }
  const F32 row_sum = sum_each(sums);
  if constexpr (kFusedSoftmax<kInt16>) row_max *= kLn2;
  for (int i = 0; i < count; ++i)
    out.row_max(batch[i].query) = row_max[i], out.row_sum(batch[i].query) = row_sum[i];
  if constexpr (kInt16) {
    for (int i = 0; i < count && !kFusedSoftmax<kInt16>; ++i) {
      const WeightTotals totals = ScoreRow(batch[i].row).apply_value_scales();
      largest[i] = totals.scaled_max, scaled_sums[i] = totals.scaled_sum;
    }
    // The scale at which the weights fit int16.
    const F32 scale = max(max_each(largest) * (1.0f / INT16_MAX),
                          sum_each(scaled_sums) * (1 / kMaxInt16WeightSum));
    const F32 inverses = 1 / scale;
    for (int i = 0; i < count; ++i) {
      const float inverse = inverses[i];
      out.int_scale(batch[i].query) = scale[i];
      ScoreRow(batch[i].row).round_and_pair([&](F32 weights) {
        return (U32)round_to_int(weights * inverse);
      });
    }
  }
}

}  // namespace unpad::UNPAD_SIMD
