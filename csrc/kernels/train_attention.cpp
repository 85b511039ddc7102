// Flash attention, causal within each packed sequence. Score tiles are [key][query] with queries in
// lanes, so the softmax needs no horizontal reduction. Forward saves each query's logsumexp, from
// which backward recomputes the probabilities. A task is one query head of one sequence group.
//
// In a forest, the packed keys and values are those of the path to the current segment, by
// position. An ancestor's are packed once, and its gradients are written out after its last
// descendant.
#include <cmath>
#include <numeric>

#include "kernels/train_common.h"

namespace unpad::train {
using namespace simd;
using namespace simd::training;

namespace {

constexpr int64_t kQueryTile = 64, kKeyTile = 96;
constexpr float kInitialMax = -1e30f;  // finite, so that a fully masked tile gives no NaN

// Must match the hash of dropout_draws in unpad/nn/reference.py.
UNPAD_INLINE U32 hash(U32 bits) {
  for (uint32_t factor : {0x21F0AAADu, 0x735A2D97u}) bits = (bits ^ bits >> 15) * factor;
  return bits ^ bits >> 15;
}

class AttentionWorker {
 public:
  AttentionWorker(ScratchAllocator& allocator, const AttentionShape& shape, int64_t longest,
                  bool backward)
      : shape_(shape), size_(shape.head_size), window_(shape.window ? shape.window : longest) {
    for (Matrix* m : {&k_, &v_}) *m = allocator.allocate(longest, size_);
    for (Matrix* m : {&dk_, &dv_}) *m = allocator.allocate(backward ? longest : 0, size_);
    key_rows_ = (uint32_t*)allocator.allocate(1, longest).data;
    for (Matrix* m : {&q_, &dy_}) *m = allocator.allocate(kQueryTile, size_);
    for (Matrix* m : {&qt_, &dyt_, &acc_}) *m = allocator.allocate(size_, kQueryTile);
    for (Matrix* m : {&probs_, &dprobs_}) *m = allocator.allocate(kKeyTile, kQueryTile);
  }

  void select(const AttentionTensors& in, int64_t head, const Segment& segment) {
    const int64_t kv_column = head / (shape_.heads / shape_.kv_heads) * size_;
    head_ = head, first_ = segment.position, length_ = first_ + segment.length();
    start_ = segment.start - first_;
    slope_ = in.slopes ? in.slopes[0][head] : 0;
    pack(k_.at(first_, 0), in.k.at(segment.start, kv_column), segment.length(), size_);
    pack(v_.at(first_, 0), in.v.at(segment.start, kv_column), segment.length(), size_);
    std::iota(key_rows_ + first_, key_rows_ + length_, segment.start);
  }

  void forward(const AttentionTensors& in) {
    for (query_ = first_; query_ < length_; query_ += kQueryTile) {
      load_queries(in);
      F32 row_maxes[kQueryTile / kLanes], row_sums[kQueryTile / kLanes] = {};
      for (F32& row_max : row_maxes) row_max = splat(kInitialMax);
      for_key_tiles([&](int64_t key, int64_t keys) {
        matmul(probs_, k_.at(key, 0), qt_, {keys, count_, size_});
        for (int64_t at = 0; at < count_; at += kLanes)
          online_softmax(key, keys, at, row_maxes[at / kLanes], row_sums[at / kLanes]);
        matmul(acc_, transposed(v_.at(key, 0)), probs_, {size_, count_, keys}, acc_);
      });
      for (int64_t at = 0; at < count_; at += kLanes) scale_acc(at, 1.0f / row_sums[at / kLanes]);
      transpose(query_tile(in.y), acc_, size_, count_, false);
      for (int64_t t = 0; t < count_; ++t)
        in.logsumexps[start_ + query_ + t][head_] =
            row_maxes[t / kLanes][t % kLanes] + std::log(row_sums[t / kLanes][t % kLanes]);
    }
  }

  void backward(const AttentionTensors& in, const AttentionTensors& grads) {
    for (Matrix m : {dk_, dv_}) std::fill(m[first_], m[length_], 0.0f);
    for (query_ = first_; query_ < length_; query_ += kQueryTile) {
      load_queries(in);
      pack(dy_, query_tile(grads.y), count_, size_);
      transpose(dyt_, dy_, count_, size_);
      alignas(64) float logsumexps[kQueryTile] = {}, dy_dot_y[kQueryTile] = {};
      for (int64_t t = 0; t < count_; ++t) {
        F32 sum{};
        for (int64_t at = 0; at < size_; at += kLanes)
          sum = fma(load(dy_[t] + at), load_partial(query_tile(in.y)[t] + at, size_ - at), sum);
        dy_dot_y[t] = reduce_sum(sum), logsumexps[t] = in.logsumexps[start_ + query_ + t][head_];
      }
      for_key_tiles([&](int64_t key, int64_t keys) {
        matmul(probs_, k_.at(key, 0), qt_, {keys, count_, size_});
        matmul(dprobs_, v_.at(key, 0), dyt_, {keys, count_, size_});
        for (int64_t at = 0; at < count_; at += kLanes)
          softmax_backward(key, keys, at, load(logsumexps + at), load(dy_dot_y + at));
        matmul(dv_.at(key, 0), probs_, dy_, {keys, size_, count_}, dv_.at(key, 0));
        matmul(dk_.at(key, 0), dprobs_, q_, {keys, size_, count_}, dk_.at(key, 0));
        matmul(acc_, transposed(k_.at(key, 0)), dprobs_, {size_, count_, keys}, acc_);
      });
      transpose(query_tile(grads.q), acc_, size_, count_, false);
    }
  }

  // grads.k and grads.v have one head per query head; the caller sums them for GQA.
  void write_key_gradients(const AttentionTensors& grads, const Segment& segment) const {
    const int64_t column = head_ * size_, length = segment.length();
    unpack(grads.k.at(segment.start, column), dk_.at(segment.position, 0), length, size_);
    unpack(grads.v.at(segment.start, column), dv_.at(segment.position, 0), length, size_);
  }

 private:
  Matrix query_tile(Matrix tensor) const { return tensor.at(start_ + query_, head_ * size_); }

  void load_queries(const AttentionTensors& in) {
    count_ = std::min(kQueryTile, length_ - query_);
    pack(q_, query_tile(in.q), count_, size_);
    transpose(qt_, q_, count_, size_);
    std::fill_n(acc_[0], size_ * kQueryTile, 0.0f);
  }

  template <class Body>
  UNPAD_INLINE void for_key_tiles(const Body& body) const {
    const int64_t end = query_ + count_;
    for (int64_t key = std::max<int64_t>(0, query_ + 1 - window_); key < end; key += kKeyTile)
      body(key, std::min(kKeyTile, end - key));
  }

  UNPAD_INLINE F32 score(F32 qk, int64_t key, int64_t at) const {
    const I32 distance = lane_indices() + int(query_ + at - key);
    const F32 score = fma(to_float(distance), splat(-slope_), qk * shape_.scale);
    return (U32)distance < uint32_t(window_) ? score : splat(-kInfinity);
  }

  UNPAD_INLINE U32 query_hashes(int64_t at) const {
    const U32 rows = (U32)lane_indices() + uint32_t(start_ + query_ + at);
    return hash(hash(U32{} + uint32_t(shape_.seed + head_)) + rows);
  }

  // 0 for a dropped probability, and 1 / (1 - dropout) for the others.
  UNPAD_INLINE F32 dropout_scale(U32 queries, int64_t key) const {
    const U32 bits = hash(queries ^ key_rows_[key] * 0x9E3779B1u);
    const F32 draw = to_float((I32)(bits >> 8)) * 0x1p-24f;
    return draw >= shape_.dropout ? splat(1 / (1 - shape_.dropout)) : F32{};
  }

  void scale_acc(int64_t at, F32 factor) const {
    const Matrix acc = acc_.at(0, at);
    for (int64_t row = 0, size = size_; row < size; ++row) store(acc[row], load(acc[row]) * factor);
  }

  // This method and the next copy *this, so the compiler knows that stores do not alias the
  // members.
  void online_softmax(int64_t key, int64_t keys, int64_t at, F32& row_max, F32& row_sum) const {
    const AttentionWorker self = *this;
    const Matrix probs = probs_.at(0, at);
    F32 new_max = row_max, sum{};
    for (int64_t row = 0; row < keys; ++row) {
      const F32 score = self.score(load(probs[row]), key + row, at);
      store(probs[row], score);
      new_max = max(new_max, score);
    }
    const U32 queries = query_hashes(at);
    for (int64_t row = 0; row < keys; ++row) {
      const F32 prob = exp2((load(probs[row]) - new_max) * kLog2E);
      sum += prob;
      store(probs[row], self.shape_.dropout ? prob * self.dropout_scale(queries, key + row) : prob);
    }
    const F32 rescale = exp2((row_max - new_max) * kLog2E);
    scale_acc(at, rescale);
    row_max = new_max, row_sum = fma(row_sum, rescale, sum);
  }

  // In place: probs_ goes from q . k to probabilities, and dprobs_ from the gradient of the
  // probabilities to the gradient of q . k.
  void softmax_backward(int64_t key, int64_t keys, int64_t at, F32 logsumexp, F32 dy_dot_y) const {
    const AttentionWorker self = *this;
    const Matrix probs = probs_.at(0, at), dprobs = dprobs_.at(0, at);
    const U32 queries = query_hashes(at);
    for (int64_t row = 0; row < keys; ++row) {
      const F32 prob = exp2((self.score(load(probs[row]), key + row, at) - logsumexp) * kLog2E);
      const F32 dropout_factor =
          self.shape_.dropout ? self.dropout_scale(queries, key + row) : splat(1);
      store(probs[row], prob * dropout_factor);
      store(dprobs[row],
            prob * fma(load(dprobs[row]), dropout_factor, -dy_dot_y) * self.shape_.scale);
    }
  }

  const AttentionShape shape_;
  const int64_t size_, window_;
  Matrix k_, v_, dk_, dv_, q_, dy_;  // [token, channel]
  Matrix qt_, dyt_, acc_;            // [channel, query]
  Matrix probs_, dprobs_;            // [key, query]
  uint32_t* key_rows_;               // each position's row in the batch
  // The segment has positions [first_, length_), and its row at position p is start_ + p.
  int64_t head_ = 0, start_ = 0, first_ = 0, length_ = 0, query_ = 0, count_ = 0;
  float slope_ = 0;
};

}  // namespace

template <>
void attention<kIsa>(const AttentionShape& shape, const Forest& forest, const AttentionTensors& in,
                     const AttentionTensors* grads, const OmpPool& pool) {
  const std::vector<SequenceGroup> sequence_groups = group_sequences(forest);
  const int64_t tokens = forest.tokens, size = shape.head_size, width = shape.heads * size;
  const int64_t gqa_ratio = shape.heads / shape.kv_heads;
  const bool grouped = grads && gqa_ratio > 1;
  const Scratch per_head_scratch(grouped ? 2 : 0, tokens * width);
  AttentionTensors per_head_grads = grads ? *grads : AttentionTensors{};
  if (grouped) {
    per_head_grads.k = {per_head_scratch[0], width};
    per_head_grads.v = {per_head_scratch[1], width};
  }

  const auto task = [&](AttentionWorker& worker, int64_t index) {
    const auto enter = [&](const Segment& segment) {
      worker.select(in, index % shape.heads, segment);
      grads ? worker.backward(in, per_head_grads) : worker.forward(in);
    };
    const auto leave = [&](const Segment& segment) {
      if (grads) worker.write_key_gradients(per_head_grads, segment);
    };
    walk(forest, sequence_groups[index / shape.heads], enter, leave);
  };
  run_workers<AttentionWorker>(pool, sequence_groups.size() * shape.heads, task, shape,
                               longest_path(forest, 1), grads != nullptr);
  if (!grouped) return;

  pool.run(ceil_div(tokens, kQueryTile), [&](int64_t row_block, int) {
    for (int64_t row = row_block * kQueryTile; row < std::min((row_block + 1) * kQueryTile, tokens);
         ++row) {
      for (int64_t column = 0; column < shape.kv_heads * size; column += size) {
        sum_partials(grads->k[row] + column, {per_head_grads.k[row] + column * gqa_ratio, size},
                     gqa_ratio, size);
        sum_partials(grads->v[row] + column, {per_head_grads.v[row] + column * gqa_ratio, size},
                     gqa_ratio, size);
      }
    }
  });
}

}  // namespace unpad::train
