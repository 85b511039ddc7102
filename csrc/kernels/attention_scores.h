// The steps of attention's softmax, on one query's scores within one partition of the keys.
#pragma once

#include "kernels/attention_int16.h"
#include "simd/math.h"

namespace unpad::UNPAD_SIMD {

struct ScoreRow {
  float* scores;  // 32 for each page
  int page_stride;
  int first, last;                // the visible keys, counted from the partition's start
  const uint32_t* const* scales;  // of each visible int16 page

  int first_page() const { return unsigned(first) / kPageTokens; }
  int end_page() const { return unsigned(last) / kPageTokens + 1; }

  // Turns int32 dot products into scores.
  UNPAD_INLINE void dequantise(float query_scale) const {
    map([&](F32 dots, int page, int i) {
      return to_float((I32)dots) * key_scales(load<U32>(scales[page] + i)) * query_scale;
    });
  }

  UNPAD_INLINE void add_alibi(float slope, int query_position) const {
    map([&](F32 x, int page, int i) {
      // In floats: GCC 12 drops an integer abs from vectors that it has to split.
      return fma(splat(-slope), abs(to_float(keys(page, i) - query_position)), x);
    });
  }

  UNPAD_INLINE void add_bias(const RelativeBias& bias, int head, int query_position) const {
    map([&](F32 x, int page, int i) {
      return x + load(bias.page(head, page * kPageTokens - query_position) + i);
    });
  }

  // Overwrites what lies outside the visible keys: another request's tokens, or NaN.
  UNPAD_INLINE void mask(float fill) const {
    const auto masked = [&](F32 x, int page, int i) { return visible_or(fill, x, page, i); };
    if (first % kPageTokens) map_page(first_page(), masked);
    if (last % kPageTokens != kPageTokens - 1) map_page(end_page() - 1, masked);
  }

  UNPAD_INLINE float maximum() const {
    F32 running_max = splat(-kInfinity);
    for (int page = first_page(), end = end_page(); page < end; ++page) {
      const float* at = scores + page * page_stride;
      F32 page_max = load(at);
      for (int i = kLanes; i < kPageTokens; i += kLanes) page_max = max(load(at + i), page_max);
      running_max = max(page_max, running_max);
    }
    return reduce_max(running_max);
  }

  // Replaces scores by exp(score - row_max), and returns their sum.
  UNPAD_INLINE float exponentiate(float row_max) const {
    F32 sum{};
    for (int page = first_page(), end = end_page(); page < end; ++page) {
      float* const at = scores + page * page_stride;
      F32 weights[kPageTokens / kLanes];
      UNPAD_UNROLL
      for (int i = 0; i < kPageTokens; i += kLanes) weights[i / kLanes] = load(at + i) - row_max;
      exp_below_88(weights);
      UNPAD_UNROLL
      for (int i = 0; i < kPageTokens; i += kLanes)
        store(at + i, weights[i / kLanes]), sum += weights[i / kLanes];
    }
    return reduce_sum(sum);
  }

  // Multiplies each weight by its value's scale. Returns the scale at which they fit int16.
  UNPAD_INLINE float apply_value_scales() const {
    F32 largest{}, sum{};
    for (int page = first_page(), end = end_page(); page < end; ++page) {
      const bool whole = first <= page * kPageTokens && (page + 1) * kPageTokens - 1 <= last;
      F32 page_largest{}, page_sum{};
      map_page(page, [&](F32 weight, int, int i) {
        weight *= value_scales(load<U32>(scales[page] + i));
        if (!whole) weight = visible_or(0, weight, page, i);
        page_largest = i ? max(weight, page_largest) : weight;
        page_sum = i ? page_sum + weight : weight;
        return weight;
      });
      largest = max(page_largest, largest), sum += page_sum;
    }
    return max(broadcast_max(largest) * (1.0f / INT16_MAX),
               broadcast_sum(sum) * (1 / kMaxInt16WeightSum))[0];
  }

  // Rounds the weights to 16 bits, and pairs them as the values are paired.
  template <class Round>
  UNPAD_INLINE void round_and_pair(const Round& round) const {
    for (int page = first_page(), end = end_page(); page < end; ++page) {
      float* const at = scores + page * page_stride;
      for (int i = 0; i < kPageTokens / 2; i += kLanes)
        store(at + i, round(load(at + i)) | round(load(at + i + kPageTokens / 2)) << 16);
    }
  }

 private:
  static I32 keys(int page, int i) { return lane_indices() + (page * kPageTokens + i); }

  UNPAD_INLINE F32 visible_or(float fill, F32 x, int page, int i) const {
    const I32 key = keys(page, i);
    return key < first ? fill : key > last ? fill : x;
  }

  // Replaces each vector by body(vector, its page, its first token in the page).
  template <class Body>
  UNPAD_INLINE void map_page(int page, const Body& body) const {
    float* const at = scores + page * page_stride;
    UNPAD_UNROLL
    for (int i = 0; i < kPageTokens; i += kLanes) store(at + i, body(load(at + i), page, i));
  }
  template <class Body>
  UNPAD_INLINE void map(const Body& body) const {
    for (int page = first_page(), end = end_page(); page < end; ++page) map_page(page, body);
  }
};

}  // namespace unpad::UNPAD_SIMD
