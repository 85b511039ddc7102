// The steps of attention's softmax, on one query's scores within one partition of the keys. Sums
// and maxima are returned for each lane, so that several queries can share the horizontal step.
#pragma once

#include <functional>

#include "kernels/attention_int16.h"
#include "simd/math.h"

namespace unpad::UNPAD_SIMD {

struct WeightTotals {
  F32 sum;
  F32 scaled_max, scaled_sum;  // of each weight times its value's scale
};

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

  UNPAD_INLINE void to_base_2() const {
    map([](F32 x, int, int) { return x * kLog2E; });
  }

  UNPAD_INLINE void clear(int page) const {
    map_page(page, [](F32, int, int) { return F32{}; });
  }

  UNPAD_INLINE F32 maximum() const {
    F32 running_max = splat(-kInfinity);
    for (int page = first_page(), end = end_page(); page < end; ++page) {
      const float* at = scores + page * page_stride;
      F32 page_max = load(at);
      for (int i = kLanes; i < kPageTokens; i += kLanes) page_max = max(load(at + i), page_max);
      running_max = max(page_max, running_max);
    }
    return running_max;
  }

  // Replaces scores by exp(score - row_max), and returns their sum.
  UNPAD_INLINE F32 exponentiate(float row_max) const {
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
    return sum;
  }

  // Multiplies each weight by its value's scale. The totals leave out `sum`.
  UNPAD_INLINE WeightTotals apply_value_scales() const {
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
    return {F32{}, largest, sum};
  }

  // dequantise, mask and maximum in one pass.
  UNPAD_INLINE F32 dequantise_visible(float query_scale) const {
    F32 largest = splat(-kInfinity);
    for_pages([&]<int kCount>(int page, F32(&x)[kCount], bool whole)
                  __attribute__((always_inline)) {
                    UNPAD_UNROLL
                    for (int v = 0; v < kCount; ++v) {
                      x[v] = to_float((I32)x[v]) * key_scales(scale_words(page, v)) * query_scale;
                      if (!whole) x[v] = visible_or(-kInfinity, x[v], page, v * kLanes);
                    }
                    largest = max(combine(x, max), largest);
                  });
    return largest;
  }

  // exponentiate and apply_value_scales in one pass, for scores in base 2.
  UNPAD_INLINE WeightTotals weigh(float row_max) const {
    WeightTotals totals{};
    for_pages([&]<int kCount>(int page, F32(&x)[kCount], bool whole)
                  __attribute__((always_inline)) {
                    in_step(x, [&](int v) { return x[v] - row_max; });
                    exp2_rough(x);
                    totals.sum += combine(x, std::plus<F32>());
                    UNPAD_UNROLL
                    for (int v = 0; v < kCount; ++v) {
                      x[v] *= value_scales(scale_words(page, v));
                      if (!whole) x[v] = visible_or(0, x[v], page, v * kLanes);
                    }
                    totals.scaled_max = max(combine(x, max), totals.scaled_max);
                    totals.scaled_sum += combine(x, std::plus<F32>());
                  });
    return totals;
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
  static constexpr int kPageVectors = kPageTokens / kLanes;

  // Lets body(first page, its vectors, whether all are visible) change several pages at a time.
  template <class Body>
  UNPAD_INLINE void for_pages(const Body& body) const {
    const auto run = [&]<int kPages>(int page, bool whole) __attribute__((always_inline)) {
      F32 x[kPages * kPageVectors];
      const auto at = [&](int v) {
        return scores + (page + v / kPageVectors) * page_stride + v % kPageVectors * kLanes;
      };
      UNPAD_UNROLL
      for (int v = 0; v < kPages * kPageVectors; ++v) x[v] = load(at(v));
      body(page, x, whole);
      UNPAD_UNROLL
      for (int v = 0; v < kPages * kPageVectors; ++v) store(at(v), x[v]);
    };
    int page = first_page();
    if (first % kPageTokens == 0) {
      const int end_whole = unsigned(last + 1) / kPageTokens;
      for (; page + 4 <= end_whole; page += 4) run.template operator()<4>(page, true);
      for (; page < end_whole; ++page) run.template operator()<1>(page, true);
    }
    for (const int end = end_page(); page < end; ++page) run.template operator()<1>(page, false);
  }

  UNPAD_INLINE U32 scale_words(int page, int vector) const {
    return load<U32>(scales[page + vector / kPageVectors] + vector % kPageVectors * kLanes);
  }

  template <int kCount, class Combine>
  static UNPAD_INLINE F32 combine(const F32 (&x)[kCount], const Combine& both) {
    F32 result = x[0];
    UNPAD_UNROLL
    for (int v = 1; v < kCount; ++v) result = both(x[v], result);
    return result;
  }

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
