// Causal attention within each sequence, a tile of keys against a tile of queries. Queries lie
// across lanes, so the softmax needs no sum over lanes. Forward keeps each query's log-sum, from
// which backward recomputes a tile's shares. A task is one query head in a span of sequences.
#include <cmath>

#include "kernels/train_parts.h"

namespace unpad::train {
using namespace simd;
using namespace simd::training;

namespace {

constexpr int64_t kQueries = 64, kKeys = 96;
constexpr float kHidden = -1e30f;  // finite, so that a tile which a query cannot see gives no NaN

// The hash of plain.dropout_draws.
UNPAD_INLINE U32 mix(U32 bits) {
  for (uint32_t factor : {0x21F0AAADu, 0x735A2D97u}) bits = (bits ^ bits >> 15) * factor;
  return bits ^ bits >> 15;
}

class Head {
 public:
  Head(Carver& carver, const AttentionShape& shape, int64_t longest, bool backward)
      : shape_(shape), size_(shape.head_size), window_(shape.window ? shape.window : longest) {
    for (Matrix* m : {&k_, &v_}) *m = carver.take(longest, size_);
    for (Matrix* m : {&dk_, &dv_}) *m = carver.take(backward ? longest : 0, size_);
    for (Matrix* m : {&q_, &dy_}) *m = carver.take(kQueries, size_);
    for (Matrix* m : {&qt_, &dyt_, &result_}) *m = carver.take(size_, kQueries);
    for (Matrix* m : {&shares_, &dshares_}) *m = carver.take(kKeys, kQueries);
  }

  void select(const AttentionTensors& in, int64_t head, int64_t start, int64_t length) {
    const int64_t kv_column = head / (shape_.heads / shape_.kv_heads) * size_;
    head_ = head, start_ = start, length_ = length;
    slope_ = in.slopes ? in.slopes[0][head] : 0;
    pack(k_, in.k.at(start, kv_column), length, size_);
    pack(v_, in.v.at(start, kv_column), length, size_);
  }

  void forward(const AttentionTensors& in) {
    for (query_ = 0; query_ < length_; query_ += kQueries) {
      load_queries(in);
      F32 peaks[kQueries / kLanes], totals[kQueries / kLanes] = {};
      for (F32& peak : peaks) peak = splat(kHidden);
      for_key_tiles([&](int64_t key, int64_t keys) {
        multiply(shares_, k_.at(key, 0), qt_, {keys, count_, size_});
        for (int64_t at = 0; at < count_; at += kLanes)
          soften(key, keys, at, peaks[at / kLanes], totals[at / kLanes]);
        multiply(result_, transposed(v_.at(key, 0)), shares_, {size_, count_, keys}, result_);
      });
      for (int64_t at = 0; at < count_; at += kLanes) scale_result(at, 1.0f / totals[at / kLanes]);
      transpose(here(in.y), result_, size_, count_, false);
      for (int64_t t = 0; t < count_; ++t)
        in.log_sums[start_ + query_ + t][head_] =
            peaks[t / kLanes][t % kLanes] + std::log(totals[t / kLanes][t % kLanes]);
    }
  }

  // `grads` has keys and values for every query head.
  void backward(const AttentionTensors& in, const AttentionTensors& grads) {
    for (Matrix m : {dk_, dv_}) std::fill_n(m[0], length_ * m.stride, 0.0f);
    for (query_ = 0; query_ < length_; query_ += kQueries) {
      load_queries(in);
      pack(dy_, here(grads.y), count_, size_);
      transpose(dyt_, dy_, count_, size_);
      alignas(64) float log_sums[kQueries] = {}, expected[kQueries] = {};
      for (int64_t t = 0; t < count_; ++t) {
        F32 sum{};
        for (int64_t at = 0; at < size_; at += kLanes)
          sum = fma(load(dy_[t] + at), load_first(here(in.y)[t] + at, size_ - at), sum);
        expected[t] = reduce_sum(sum), log_sums[t] = in.log_sums[start_ + query_ + t][head_];
      }
      for_key_tiles([&](int64_t key, int64_t keys) {
        multiply(shares_, k_.at(key, 0), qt_, {keys, count_, size_});
        multiply(dshares_, v_.at(key, 0), dyt_, {keys, count_, size_});
        for (int64_t at = 0; at < count_; at += kLanes)
          through_softmax(key, keys, at, load(log_sums + at), load(expected + at));
        multiply(dv_.at(key, 0), shares_, dy_, {keys, size_, count_}, dv_.at(key, 0));
        multiply(dk_.at(key, 0), dshares_, q_, {keys, size_, count_}, dk_.at(key, 0));
        multiply(result_, transposed(k_.at(key, 0)), dshares_, {size_, count_, keys}, result_);
      });
      transpose(here(grads.q), result_, size_, count_, false);
    }
    unpack(grads.k.at(start_, head_ * size_), dk_, length_, size_);
    unpack(grads.v.at(start_, head_ * size_), dv_, length_, size_);
  }

 private:
  Matrix here(Matrix tensor) const { return tensor.at(start_ + query_, head_ * size_); }

  void load_queries(const AttentionTensors& in) {
    count_ = std::min(kQueries, length_ - query_);
    pack(q_, here(in.q), count_, size_);
    transpose(qt_, q_, count_, size_);
    std::fill_n(result_[0], size_ * kQueries, 0.0f);
  }

  template <class Body>
  UNPAD_INLINE void for_key_tiles(const Body& body) const {
    const int64_t end = query_ + count_;
    for (int64_t key = std::max<int64_t>(0, query_ + 1 - window_); key < end; key += kKeys)
      body(key, std::min(kKeys, end - key));
  }

  UNPAD_INLINE F32 score(F32 product, int64_t key, int64_t at) const {
    const I32 distance = lane_indices() + int(query_ + at - key);
    const F32 score = fma(to_float(distance), splat(-slope_), product * shape_.scale);
    return (U32)distance < uint32_t(window_) ? score : splat(-kInfinity);
  }

  UNPAD_INLINE U32 query_hashes(int64_t at) const {
    const U32 rows = (U32)lane_indices() + uint32_t(start_ + query_ + at);
    return mix(mix(U32{} + uint32_t(shape_.seed + head_)) + rows);
  }

  // 0 for a dropped share, and 1 / (1 - dropout) for the others.
  UNPAD_INLINE F32 survival(U32 queries, int64_t key) const {
    const U32 bits = mix(queries ^ uint32_t(start_ + key) * 0x9E3779B1u);
    const F32 draw = to_float((I32)(bits >> 8)) * 0x1p-24f;
    return draw >= shape_.dropout ? splat(1 / (1 - shape_.dropout)) : F32{};
  }

  void scale_result(int64_t at, F32 factor) const {
    const Matrix result = result_.at(0, at);
    for (int64_t row = 0, size = size_; row < size; ++row)
      store(result[row], load(result[row]) * factor);
  }

  // These two work on a copy of the object, which their stores cannot alias.
  void soften(int64_t key, int64_t keys, int64_t at, F32& peak, F32& total) const {
    const Head self = *this;
    const Matrix shares = shares_.at(0, at);
    F32 highest = peak, sum{};
    for (int64_t row = 0; row < keys; ++row) {
      const F32 score = self.score(load(shares[row]), key + row, at);
      store(shares[row], score);
      highest = max(highest, score);
    }
    const U32 queries = query_hashes(at);
    for (int64_t row = 0; row < keys; ++row) {
      const F32 share = exp2((load(shares[row]) - highest) * kLog2E);
      sum += share;
      store(shares[row], self.shape_.dropout ? share * self.survival(queries, key + row) : share);
    }
    const F32 fade = exp2((peak - highest) * kLog2E);
    scale_result(at, fade);
    peak = highest, total = fma(total, fade, sum);
  }

  // Turns products into shares, and the shares' gradients into the products'.
  void through_softmax(int64_t key, int64_t keys, int64_t at, F32 log_sum, F32 expected) const {
    const Head self = *this;
    const Matrix shares = shares_.at(0, at), dshares = dshares_.at(0, at);
    const U32 queries = query_hashes(at);
    for (int64_t row = 0; row < keys; ++row) {
      const F32 share = exp2((self.score(load(shares[row]), key + row, at) - log_sum) * kLog2E);
      const F32 kept = self.shape_.dropout ? self.survival(queries, key + row) : splat(1);
      store(shares[row], share * kept);
      store(dshares[row], share * fma(load(dshares[row]), kept, -expected) * self.shape_.scale);
    }
  }

  const AttentionShape shape_;
  const int64_t size_, window_;
  Matrix k_, v_, dk_, dv_, q_, dy_;  // [token, channel]
  Matrix qt_, dyt_, result_;         // [channel, query]
  Matrix shares_, dshares_;          // [key, query]
  int64_t head_ = 0, start_ = 0, length_ = 0, query_ = 0, count_ = 0;
  float slope_ = 0;
};

}  // namespace

template <>
void attention<kIsa>(const AttentionShape& shape, const Offsets& offsets,
                     const AttentionTensors& in, const AttentionTensors* grads, const Team& team) {
  const std::vector<Span> spans = spans_of(offsets);
  const int64_t tokens = offsets.back(), size = shape.head_size, width = shape.heads * size;
  const int64_t sharing = shape.heads / shape.kv_heads;
  const bool shared = grads && sharing > 1;
  const Scratch by_head(shared ? 2 : 0, tokens * width);
  AttentionTensors wide = grads ? *grads : AttentionTensors{};
  if (shared) wide.k = {by_head[0], width}, wide.v = {by_head[1], width};

  const auto task = [&](Head& head, int64_t index) {
    const Span span = spans[index / shape.heads];
    for (int64_t s = span.first; s < span.end; ++s) {
      head.select(in, index % shape.heads, offsets[s], offsets[s + 1] - offsets[s]);
      grads ? head.backward(in, wide) : head.forward(in);
    }
  };
  run_workers<Head>(team, spans.size() * shape.heads, task, shape, longest_sequence(offsets),
                    grads != nullptr);
  if (!shared) return;

  team.run(ceil_div(tokens, kQueries), [&](int64_t band, int) {
    for (int64_t row = band * kQueries; row < std::min((band + 1) * kQueries, tokens); ++row) {
      for (int64_t column = 0; column < shape.kv_heads * size; column += size) {
        sum_parts(grads->k[row] + column, {wide.k[row] + column * sharing, size}, sharing, size);
        sum_parts(grads->v[row] + column, {wide.v[row] + column * sharing, size}, sharing, size);
      }
    }
  });
}

}  // namespace unpad::train
