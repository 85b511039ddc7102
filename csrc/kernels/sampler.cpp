#include "kernels/sampler.h"

#include <algorithm>
#include <cmath>

#include "simd/math.h"

namespace unpad {
using namespace simd;

namespace {

constexpr float kLowest = std::numeric_limits<float>::lowest();

bool ranks_before(const ScoredToken& a, const ScoredToken& b) {
  return a.key > b.key || (a.key == b.key && a.id < b.id);
}

// A row of scores, padded with -inf to whole vectors.
struct Scores {
  float* data;
  int count;

  float max_score() const {
    F32 vmax = splat(-kInfinity);
    for (int i = 0; i < count; i += kLanes) vmax = max(load(data + i), vmax);
    return reduce_max(vmax);
  }

  // Calls body(id), in order of id, for each score >= `threshold`. The body may raise `threshold`.
  template <class Body>
  void for_each_at_least(const float& threshold, const Body& body) const {
    for (int i = 0; i < count; i += kLanes) {
      for (uint32_t lanes = mask_ge(load(data + i), splat(threshold)); lanes; lanes &= lanes - 1)
        body(i + __builtin_ctz(lanes));
    }
  }

  int first_at_least(float score) const {
    for (int i = 0; i < count; i += kLanes) {
      if (const uint32_t lanes = mask_ge(load(data + i), splat(score)))
        return i + __builtin_ctz(lanes);
    }
    return kNotFinite;
  }

  // Writes the best `k` to `list`, with the worst last and the rest unordered. Returns their count.
  int select_top_k(int k, ScoredToken* list) const {
    const int64_t limit = 2 * int64_t{k} + 32;
    int size = 0;
    float threshold = kLowest;
    const auto prune = [&] {
      const int kept = std::min(size, k);
      std::nth_element(list, list + kept - 1, list + size, ranks_before);
      size = kept;
    };
    for_each_at_least(threshold, [&](int id) {
      list[size++] = {id, data[id]};
      if (size < limit) return;
      prune();
      threshold = std::nextafter(list[size - 1].key, kInfinity);
    });
    if (size) prune();
    return size;
  }

  float kth_highest(int k, ScoredToken* list) const { return list[select_top_k(k, list) - 1].key; }
};

// Unnormalised probabilities: 1 for the maximum score, 0 below the threshold.
struct Distribution {
  Scores scores;
  float max_score, inverse_temperature, threshold;

  static constexpr int kChunk = 256;

  F32 probability(F32 x) const {
    return x >= threshold ? exp((x - max_score) * inverse_temperature) : F32{};
  }

  float chunk_mass(int start) const {
    F32 sum{};
    for (int i = start; i < std::min(start + kChunk, scores.count); i += kLanes) {
      const F32 x = load(scores.data + i);
      if (mask_ge(x, splat(threshold))) sum += probability(x);
    }
    return reduce_sum(sum);
  }

  double mass() const {
    double sum = 0;
    for (int start = 0; start < scores.count; start += kChunk) sum += chunk_mass(start);
    return sum;
  }

  int draw(double fraction) const {
    double remaining = fraction * mass();
    int chunk = 0;
    for (int start = 0; start < scores.count; start += kChunk) {
      const float in_chunk = chunk_mass(start);
      if (in_chunk > 0) chunk = start;
      if (remaining < in_chunk) break;
      remaining -= in_chunk;
    }
    // If rounding leaves some mass over, choose the last id with a nonzero probability.
    int chosen = kNotFinite;
    for (int id = chunk; id < std::min(chunk + kChunk, scores.count); ++id) {
      const float p = probability(splat(scores.data[id]))[0];
      if (p > 0) chosen = id;
      if (p > 0 && (remaining -= p) < 0) break;
    }
    return chosen;
  }

  // The lowest score that has less than `fraction` of the probability mass above it.
  float top_p_threshold(double fraction, ScoredToken* list) const {
    const double total = mass();
    // Tokens below this score sum to less than the mass that top-p drops, so skip them.
    const float negligible = std::log((1 - fraction) * total / scores.count) / inverse_temperature;
    int size = 0;
    scores.for_each_at_least(std::max(threshold, max_score + std::min(negligible, 0.0f)),
                             [&](int id) { list[size++] = {id, scores.data[id]}; });
    double needed = fraction * total;
    ScoredToken *begin = list, *end = list + size;
    while (end - begin > 1) {
      ScoredToken* middle = begin + (end - begin) / 2;
      std::nth_element(begin, middle, end, ranks_before);
      double upper = 0;
      for (ScoredToken* at = begin; at < middle; ++at)
        upper += std::exp((at->key - max_score) * inverse_temperature);
      if (upper >= needed)
        end = middle;
      else
        begin = middle, needed -= upper;
    }
    return begin->key;
  }
};

bool all_finite(const float* logits, int count) {
  F32 zeros{};
  for (int i = 0; i < count; i += kLanes) {
    const F32 x = load_partial(logits + i, count - i);
    zeros += x - x;
  }
  return reduce_sum(zeros) == 0;
}

// Gumbel noise from SplitMix64's finaliser, so that it depends only on the seed and the id.
float gumbel_noise(double seed, int id) {
  uint64_t bits = uint64_t(seed * 0x1p53) + (id + uint64_t{1}) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return -std::log(-std::log((((bits ^ bits >> 31) >> 12) + 0.5) * 0x1p-52));
}

void top_k_sorted(const Scores& scores, TopK& top, ScoredToken* list) {
  top.size = scores.select_top_k(top.k, list);
  std::sort(list, list + top.size, ranks_before);
  for (int i = 0; i < top.size; ++i)
    top.ids[i] = list[i].id, top.keys[i] = top.scores[i] = list[i].key;
}

// Samples without replacement: the top k by score plus Gumbel noise.
void gumbel_top_k(const Distribution& distribution, SampleParams& params, ScoredToken* list) {
  const float* scores = distribution.scores.data;
  int size = 0;
  distribution.scores.for_each_at_least(distribution.threshold, [&](int id) {
    list[size++] = {id, scores[id] / params.temperature + gumbel_noise(params.draw, id)};
  });
  TopK& top = params.candidates;
  top.size = std::min(size, top.k);
  std::partial_sort(list, list + top.size, list + size, ranks_before);
  for (int i = 0; i < top.size; ++i) {
    top.ids[i] = list[i].id, top.keys[i] = list[i].key;
    top.scores[i] = scores[list[i].id] / params.temperature;
  }
}

// -inf if every score is.
float log_sum_exp(const Scores& scores) {
  const float max_score = scores.max_score();
  if (!std::isfinite(max_score)) return max_score;
  return max_score + std::log(Distribution{scores, max_score, 1, kLowest}.mass());
}

void prefer_timestamps(const Scores& scores, int first) {
  // The vector that holds the first timestamp is scanned twice, with either side hidden.
  const int start = first / kLanes * kLanes;
  const F32 both = load(scores.data + start);
  const I32 is_timestamp = lane_indices() >= first - start;
  store(scores.data + start, is_timestamp ? splat(-kInfinity) : both);
  const float best_text = Scores{scores.data, start + kLanes}.max_score();
  store(scores.data + start, is_timestamp ? both : splat(-kInfinity));
  if (log_sum_exp({scores.data + start, scores.count - start}) > best_text)
    std::fill_n(scores.data, start, -kInfinity);
  else
    store(scores.data + start, both);
}

void process_logits(const Scores& logits, float shift, const SampleParams& params, float* scores) {
  for (int i = 0; i < logits.count; i += kLanes)
    store(scores + i, params.restricted ? splat(-kInfinity) : load(logits.data + i) - shift);
  for (int id : params.allowed) scores[id] = logits.data[id] - shift;
  const float penalty = params.repetition_penalty;
  for (int id : params.repeated)
    scores[id] = scores[id] < 0 ? scores[id] * penalty : scores[id] / penalty;
  for (size_t i = 0; i < params.biased.size(); ++i) scores[params.biased[i]] += params.biases[i];
  if (params.timestamps_from) prefer_timestamps({scores, logits.count}, params.timestamps_from);
  if (!params.renormalise) return;
  if (const float total = log_sum_exp({scores, logits.count}); std::isfinite(total)) {
    for (int i = 0; i < logits.count; i += kLanes) store(scores + i, load(scores + i) - total);
  }
}

Distribution apply_filters(const Scores& scores, float max_score, const SampleParams& params,
                           ScoredToken* list) {
  Distribution distribution{scores, max_score, 1 / params.temperature, kLowest};
  if (params.top_k > 0 && params.top_k < scores.count)
    distribution.threshold = scores.kth_highest(std::max(params.top_k, params.keep_at_least), list);
  if (params.top_p < 1) distribution.threshold = distribution.top_p_threshold(params.top_p, list);
  if (params.min_p > 0)
    distribution.threshold = std::max<float>(
        distribution.threshold, max_score + params.temperature * std::log(params.min_p));
  if (params.keep_at_least > 1)
    distribution.threshold =
        std::min(distribution.threshold, scores.kth_highest(params.keep_at_least, list));
  return distribution;
}

int select_token(const Scores& scores, SampleParams& params, ScoredToken* list) {
  const float max_score = scores.max_score();
  if (!std::isfinite(max_score)) return max_score < 0 ? kAllBanned : kNotFinite;
  if (!params.draws.empty()) {
    const Distribution distribution = apply_filters(scores, max_score, params, list);
    TopK& samples = params.candidates;
    for (double draw : params.draws) {
      const int id = samples.ids[samples.size] = distribution.draw(draw);
      samples.scores[samples.size] = samples.keys[samples.size] = scores.data[id];
      ++samples.size;
    }
    return samples.ids[0];
  }
  if (params.candidates.k) {
    if (params.temperature > 0)
      gumbel_top_k(apply_filters(scores, max_score, params, list), params, list);
    else
      top_k_sorted(scores, params.candidates, list);
    return params.candidates.ids[0];
  }
  if (params.temperature > 0)
    return apply_filters(scores, max_score, params, list).draw(params.draw);
  return scores.first_at_least(max_score);
}

}  // namespace

template <>
void sample<kIsa>(float* row, int vocabulary, SampleParams& params, uint8_t* scratch) {
  if (!all_finite(row, vocabulary)) return;
  if (params.logits_out) std::copy_n(row, vocabulary, params.logits_out);
  const Scores logits{row, int(logits_row_floats(vocabulary))};
  std::fill(row + vocabulary, row + logits.count, -kInfinity);
  float* const processed = (float*)scratch;
  ScoredToken* const list = (ScoredToken*)(processed + logits.count);

  const float total = params.wants_logprob || params.normalise ? log_sum_exp(logits) : 0;
  if (TopK& top_logprobs = params.top_logprobs; top_logprobs.k) {
    top_k_sorted(logits, top_logprobs, list);
    for (int i = 0; i < top_logprobs.size; ++i)
      top_logprobs.keys[i] = top_logprobs.scores[i] -= total;
  }

  if (params.target >= 0) {
    params.token = params.target;
  } else if (params.normalise || params.restricted || !params.repeated.empty() ||
             !params.biased.empty() || params.timestamps_from || params.renormalise) {
    process_logits(logits, params.normalise ? total : 0, params, processed);
    params.token = select_token({processed, logits.count}, params, list);
  } else {
    params.token = select_token(logits, params, list);
  }
  if (params.token >= 0) params.logprob = row[params.token] - total;
  for (int i = 0; i < params.candidates.size; ++i)
    params.candidates.logprobs[i] = row[params.candidates.ids[i]] - total;
}

}  // namespace unpad
