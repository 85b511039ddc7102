// Chooses a row's experts. graph/ops.py defines the result. There is too little work for SIMD.
#pragma once

#include <algorithm>
#include <cmath>

namespace unpad {

struct Routing {
  int count, top_k;
  bool normalise, sigmoid;
  int groups, top_groups;
  float factor, eps;
  const float *scale, *bias;  // optional; per expert

  int64_t scratch_floats() const { return sigmoid ? count + 3 * groups : 0; }

  // Writes the `top_k` expert ids, followed by their shares.
  void route(const float* scores, float* ids, float* scratch) const {
    float* const shares = ids + top_k;
    sigmoid ? by_sigmoid(scores, ids, shares, scratch) : by_softmax(scores, ids, shares);
    for (int i = 0; i < top_k; ++i) shares[i] *= factor * (scale ? scale[index(ids[i])] : 1.0f);
  }

 private:
  // The `k` best of `values`, in order, the lower id first in a tie. NaN ranks highest, so that it
  // propagates to the output instead of being dropped.
  static void top(const float* values, int size, int k, float* ids, float* best) {
    for (int id = 0; id < size; ++id) {
      const float value = values[id];
      int at = std::min(id, k);
      for (; at > 0 && (value > best[at - 1] || std::isnan(value)); --at) {
        if (at < k) best[at] = best[at - 1], ids[at] = ids[at - 1];
      }
      if (at < k) best[at] = value, ids[at] = id;
    }
  }

  static float logistic(float x) { return 1 / (1 + std::exp(-x)); }

  // Ids are kept in the output, which another thread may write if a caller's views overlap.
  int index(float id) const { return id >= 0 && id < count ? int(id) : 0; }

  void by_softmax(const float* scores, float* ids, float* shares) const {
    top(scores, count, top_k, ids, shares);
    const float max_score = shares[0], *inputs = normalise ? shares : scores;
    float total = 0;
    for (int i = 0; i < (normalise ? top_k : count); ++i) total += std::exp(inputs[i] - max_score);
    for (int i = 0; i < top_k; ++i) shares[i] = std::exp(shares[i] - max_score) / total;
  }

  void by_sigmoid(const float* scores, float* ids, float* shares, float* ranks) const {
    for (int id = 0; id < count; ++id) ranks[id] = logistic(scores[id]) + (bias ? bias[id] : 0);
    if (top_groups < groups) mask_groups(ranks, ranks + count);
    top(ranks, count, top_k, ids, shares);
    float total = 0;
    for (int i = 0; i < top_k; ++i) total += shares[i] = logistic(scores[index(ids[i])]);
    for (int i = 0; normalise && i < top_k; ++i) shares[i] /= total + eps;
  }

  void mask_groups(float* ranks, float* sums) const {
    const int size = count / groups;
    for (int group = 0; group < groups; ++group) {
      float ids[2], best[2];
      top(ranks + group * size, size, 2, ids, best);
      sums[group] = best[0] + best[1];
    }
    float* const chosen = sums + groups;
    top(sums, groups, top_groups, chosen, chosen + groups);
    for (int group = 0; group < groups; ++group) {
      if (!std::count(chosen, chosen + top_groups, float(group)))
        std::fill_n(ranks + group * size, size, -INFINITY);
    }
  }
};

}  // namespace unpad
