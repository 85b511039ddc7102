#include "kernels/readout.h"

#include <algorithm>
#include <cmath>

#include "simd/math.h"

namespace unpad {
using namespace simd;

namespace {

constexpr float kLowest = std::numeric_limits<float>::lowest();

bool better(const Ranked& a, const Ranked& b) {
  return a.key > b.key || (a.key == b.key && a.id < b.id);
}

// A row of scores, padded with -inf to whole vectors.
struct Scores {
  float* data;
  int count;

  float highest() const {
    F32 top = splat(-kInfinity);
    for (int i = 0; i < count; i += kLanes) top = max(load(data + i), top);
    return reduce_max(top);
  }

  // Calls body(id) for each score of at least `floor`, which the body may raise, in order of id.
  template <class Body>
  void for_each_from(const float& floor, const Body& body) const {
    for (int i = 0; i < count; i += kLanes) {
      for (uint32_t lanes = lanes_at_least(load(data + i), splat(floor)); lanes; lanes &= lanes - 1)
        body(i + __builtin_ctz(lanes));
    }
  }

  int first_reaching(float score) const {
    for (int i = 0; i < count; i += kLanes) {
      if (const uint32_t lanes = lanes_at_least(load(data + i), splat(score)))
        return i + __builtin_ctz(lanes);
    }
    return kNotFinite;
  }

  // Leaves the best `wanted` in the list, worst last but otherwise unordered; returns how many.
  int select(int wanted, Ranked* list) const {
    const int64_t limit = 2 * int64_t{wanted} + 32;
    int size = 0;
    float floor = kLowest;
    const auto prune = [&] {
      const int kept = std::min(size, wanted);
      std::nth_element(list, list + kept - 1, list + size, better);
      size = kept;
    };
    for_each_from(floor, [&](int id) {
      list[size++] = {id, data[id]};
      if (size < limit) return;
      prune();
      floor = std::nextafter(list[size - 1].key, kInfinity);
    });
    if (size) prune();
    return size;
  }

  float kth_highest(int k, Ranked* list) const { return list[select(k, list) - 1].key; }
};

// Unnormalised probabilities: 1 for the top score, 0 below the floor.
struct Weights {
  Scores scores;
  float top, inverse_temperature, floor;

  static constexpr int kChunk = 256;

  F32 of(F32 x) const { return x >= floor ? exp((x - top) * inverse_temperature) : F32{}; }

  float chunk_mass(int start) const {
    F32 sum{};
    for (int i = start; i < std::min(start + kChunk, scores.count); i += kLanes) {
      const F32 x = load(scores.data + i);
      if (lanes_at_least(x, splat(floor))) sum += of(x);
    }
    return reduce_sum(sum);
  }

  double mass() const {
    double sum = 0;
    for (int start = 0; start < scores.count; start += kChunk) sum += chunk_mass(start);
    return sum;
  }

  int draw(double share) const {
    double left = share * mass();
    int chunk = 0;
    for (int start = 0; start < scores.count; start += kChunk) {
      const float inside = chunk_mass(start);
      if (inside > 0) chunk = start;
      if (left < inside) break;
      left -= inside;
    }
    // If rounding leaves some mass over, the last id that has any takes it.
    int chosen = kNotFinite;
    for (int id = chunk; id < std::min(chunk + kChunk, scores.count); ++id) {
      const float weight = of(splat(scores.data[id]))[0];
      if (weight > 0) chosen = id;
      if (weight > 0 && (left -= weight) < 0) break;
    }
    return chosen;
  }

  // The lowest score that has less than `share` of the mass above it.
  float nucleus_floor(double share, Ranked* list) const {
    const double total = mass();
    // Together, the ids below this cannot reach the mass that is dropped.
    const float negligible = std::log((1 - share) * total / scores.count) / inverse_temperature;
    int size = 0;
    scores.for_each_from(std::max(floor, top + std::min(negligible, 0.0f)),
                         [&](int id) { list[size++] = {id, scores.data[id]}; });
    double wanted = share * total;
    Ranked *begin = list, *end = list + size;
    while (end - begin > 1) {
      Ranked* middle = begin + (end - begin) / 2;
      std::nth_element(begin, middle, end, better);
      double upper = 0;
      for (Ranked* at = begin; at < middle; ++at)
        upper += std::exp((at->key - top) * inverse_temperature);
      if (upper >= wanted)
        end = middle;
      else
        begin = middle, wanted -= upper;
    }
    return begin->key;
  }
};

bool all_finite(const float* logits, int count) {
  F32 zeros{};
  for (int i = 0; i < count; i += kLanes) {
    const F32 x = load_first(logits + i, count - i);
    zeros += x - x;
  }
  return reduce_sum(zeros) == 0;
}

// SplitMix64's finaliser, as a random number that depends on the seed and the id alone.
float gumbel_noise(double seed, int id) {
  uint64_t bits = uint64_t(seed * 0x1p53) + (id + uint64_t{1}) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return -std::log(-std::log((((bits ^ bits >> 31) >> 12) + 0.5) * 0x1p-52));
}

void rank(const Scores& scores, Ranking& ranking, Ranked* list) {
  ranking.found = scores.select(ranking.wanted, list);
  std::sort(list, list + ranking.found, better);
  for (int i = 0; i < ranking.found; ++i)
    ranking.ids[i] = list[i].id, ranking.keys[i] = ranking.scores[i] = list[i].key;
}

// A sample without replacement: the best by score plus noise.
void rank_with_noise(const Weights& weights, Readout& readout, Ranked* list) {
  const float* scores = weights.scores.data;
  int size = 0;
  weights.scores.for_each_from(weights.floor, [&](int id) {
    list[size++] = {id, scores[id] / readout.temperature + gumbel_noise(readout.draw, id)};
  });
  Ranking& ranking = readout.candidates;
  ranking.found = std::min(size, ranking.wanted);
  std::partial_sort(list, list + ranking.found, list + size, better);
  for (int i = 0; i < ranking.found; ++i) {
    ranking.ids[i] = list[i].id, ranking.keys[i] = list[i].key;
    ranking.scores[i] = scores[list[i].id] / readout.temperature;
  }
}

void change_scores(const Scores& logits, float shift, const Readout& readout, float* scores) {
  for (int i = 0; i < logits.count; i += kLanes)
    store(scores + i, readout.restricted ? splat(-kInfinity) : load(logits.data + i) - shift);
  for (int id : readout.allowed) scores[id] = logits.data[id] - shift;
  const float penalty = readout.repetition_penalty;
  for (int id : readout.repeated)
    scores[id] = scores[id] < 0 ? scores[id] * penalty : scores[id] / penalty;
  for (size_t i = 0; i < readout.biased.size(); ++i) scores[readout.biased[i]] += readout.biases[i];
}

Weights filter(const Scores& scores, float top, const Readout& readout, Ranked* list) {
  Weights weights{scores, top, 1 / readout.temperature, kLowest};
  if (readout.top_k > 0 && readout.top_k < scores.count)
    weights.floor = scores.kth_highest(std::max(readout.top_k, readout.keep_at_least), list);
  if (readout.top_p < 1) weights.floor = weights.nucleus_floor(readout.top_p, list);
  if (readout.min_p > 0)
    weights.floor =
        std::max<float>(weights.floor, top + readout.temperature * std::log(readout.min_p));
  if (readout.keep_at_least > 1)
    weights.floor = std::min(weights.floor, scores.kth_highest(readout.keep_at_least, list));
  return weights;
}

int choose(const Scores& scores, Readout& readout, Ranked* list) {
  const float top = scores.highest();
  if (!std::isfinite(top)) return top < 0 ? kAllBanned : kNotFinite;
  if (!readout.draws.empty()) {
    const Weights weights = filter(scores, top, readout, list);
    Ranking& samples = readout.candidates;
    for (double draw : readout.draws) {
      const int id = samples.ids[samples.found] = weights.draw(draw);
      samples.scores[samples.found] = samples.keys[samples.found] = scores.data[id];
      ++samples.found;
    }
    return samples.ids[0];
  }
  if (readout.candidates.wanted) {
    if (readout.temperature > 0)
      rank_with_noise(filter(scores, top, readout, list), readout, list);
    else
      rank(scores, readout.candidates, list);
    return readout.candidates.ids[0];
  }
  if (readout.temperature > 0) return filter(scores, top, readout, list).draw(readout.draw);
  return scores.first_reaching(top);
}

}  // namespace

template <>
void read_out<kIsa>(float* row, int vocabulary, Readout& readout, uint8_t* scratch) {
  if (!all_finite(row, vocabulary)) return;
  if (readout.kept_logits) std::copy_n(row, vocabulary, readout.kept_logits);
  const Scores logits{row, int(readout_row_floats(vocabulary))};
  std::fill(row + vocabulary, row + logits.count, -kInfinity);
  float* const changed = (float*)scratch;
  Ranked* const list = (Ranked*)(changed + logits.count);

  float log_mass = 0;
  if (readout.wants_logprob || readout.normalise) {
    const float top = logits.highest();
    log_mass = top + std::log(Weights{logits, top, 1, kLowest}.mass());
  }
  if (Ranking& likeliest = readout.likeliest; likeliest.wanted) {
    rank(logits, likeliest, list);
    for (int i = 0; i < likeliest.found; ++i) likeliest.keys[i] = likeliest.scores[i] -= log_mass;
  }

  if (readout.target >= 0) {
    readout.token = readout.target;
  } else if (readout.normalise || readout.restricted || !readout.repeated.empty() ||
             !readout.biased.empty()) {
    change_scores(logits, readout.normalise ? log_mass : 0, readout, changed);
    readout.token = choose({changed, logits.count}, readout, list);
  } else {
    readout.token = choose(logits, readout, list);
  }
  if (readout.token >= 0) readout.logprob = row[readout.token] - log_mass;
  for (int i = 0; i < readout.candidates.found; ++i)
    readout.candidates.logprobs[i] = row[readout.candidates.ids[i]] - log_mass;
}

}  // namespace unpad
