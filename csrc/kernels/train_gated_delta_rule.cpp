// Chunked Gated DeltaNet as small matmuls. With q and k L2-normalised, S the state [key size, value
// size] before the chunk, D[t, s] the decay from token s to token t, and `from_start` and `to_end`
// the decays from and to the chunk's edges:
//
//   e[t] = v[t] - from_start[t] (k[t] S) - sum over s < t of D[t, s] (k[t] . k[s]) u[s]
//   u[t] = sigmoid(beta[t]) e[t]
//   y    = from_start (q S) + (D q k^T) u
//   S'   = from_start[last] S + k^T (to_end u)
//
// A task is one key head and the value heads that share its q k^T and k k^T, for one sequence
// group.
#include <cmath>

#include "kernels/train_chunked_scan.h"

namespace unpad::train {
using namespace simd;
using namespace simd::training;

namespace {

constexpr int64_t kChunk = 32;
constexpr float kNormEps = 1e-6f;

float dot(const float* a, const float* b, int64_t count) {
  F32 sum{};
  for (int64_t at = 0; at < count; at += kLanes) sum = fma(load(a + at), load(b + at), sum);
  return reduce_sum(sum);
}

void scale_row(float* to, const float* from, float factor, int64_t count) {
  for (int64_t at = 0; at < count; at += kLanes) store(to + at, load(from + at) * factor);
}

void add_row(float* to, const float* from, float factor, int64_t count) {
  for (int64_t at = 0; at < count; at += kLanes)
    store(to + at, fma(load(from + at), splat(factor), load(to + at)));
}

// One head's gates in a chunk.
struct Gates {
  alignas(64) float delta[kChunk];
  alignas(64) float delta_derivative[kChunk];  // d delta / d dt
  alignas(64) float beta[kChunk], from_start[kChunk];
};

class DeltaRuleWorker : public ChunkedScan<DeltaRuleWorker, GatedDeltaRuleTensors, kChunk> {
 public:
  DeltaRuleWorker(ScratchAllocator& allocator, const GatedDeltaRuleShape& shape, int64_t depths,
                  int64_t saved_chunks)
      : ChunkedScan(allocator, shape.heads / shape.key_heads, shape.key_size, shape.value_size,
                    depths, saved_chunks),
        shape_(shape),
        key_size_(shape.key_size),
        value_size_(shape.value_size),
        value_heads_(shape.heads / shape.key_heads),
        q_scale_(1 / std::sqrt(float(key_size_))) {
    for (Matrix* m : {&q_, &k_, &dq_, &dk_, &key_part_}) *m = allocator.allocate(kChunk, key_size_);
    for (Matrix* m : {&error_, &u_, &dy_, &du_, &dv_, &result_})
      *m = allocator.allocate(kChunk, value_size_);
    for (Matrix* m :
         {&qk_, &kk_, &dqk_, &dkk_, &decay_, &scores_, &key_scores_, &dscores_, &dkey_scores_})
      *m = allocator.allocate(kChunk, kChunk);
    kt_ = allocator.allocate(key_size_, kChunk);
    ut_ = allocator.allocate(value_size_, kChunk);
    transposed_state_ = allocator.allocate(value_size_, key_size_);
  }

  void select(const GatedDeltaRuleTensors& in, const GatedDeltaRuleTensors* grads,
              int64_t key_head) {
    select_heads(in, grads, value_heads_);
    key_head_ = key_head;
  }

 private:
  friend ChunkedScan;

  int64_t head_at(int64_t i) const {
    return shape_.tiled ? key_head_ + i * shape_.key_heads : key_head_ * value_heads_ + i;
  }

  void read_state(Matrix to, float* states, int64_t head) const {
    pack(to, {states + head * key_size_ * value_size_, value_size_}, key_size_, value_size_);
  }

  void write_state(float* states, int64_t head, Matrix from) const {
    unpack({states + head * key_size_ * value_size_, value_size_}, from, key_size_, value_size_);
  }

  void l2_norm(Matrix to, Matrix from, float* factors, float scale) const {
    pack(to, from.at(row_, key_head_ * key_size_), count_, key_size_);
    for (int64_t t = 0; t < count_; ++t) {
      factors[t] = scale / std::sqrt(dot(to[t], to[t], key_size_) + kNormEps);
      scale_row(to[t], to[t], factors[t], key_size_);
    }
  }

  void load_chunk(bool /* outputs */) {
    l2_norm(q_, in_.q, q_factors_, q_scale_);
    l2_norm(k_, in_.k, k_factors_, 1);
    transpose(kt_, k_, count_, key_size_);
    matmul(qk_, q_, kt_, {count_, count_, key_size_, Triangle::kLowerResult});
    matmul(kk_, k_, kt_, {count_, count_, key_size_, Triangle::kLowerResult});
  }

  // Each D[t, s] has its own sum of log decays: subtracting cumulative sums would lose the low
  // bits.
  void load_gates(int64_t head) {
    const float bias = in_.dt_bias ? in_.dt_bias[0][head] : 0;
    for (int64_t t = 0; t < count_; ++t) {
      gates_.delta[t] = in_.dt[row_ + t][head] + bias;
      gates_.beta[t] = in_.beta[row_ + t][head];
    }
    for (int64_t at = 0; at < count_; at += kLanes) {
      store(gates_.delta_derivative + at, sigmoid(load(gates_.delta + at)));
      store(gates_.delta + at, softplus(load(gates_.delta + at)));
      store(gates_.beta + at, sigmoid(load(gates_.beta + at)));
    }
    F32 logs[kChunk / kLanes] = {};
    float total = 0;
    for (int t = 0; t < count_; ++t) {
      const float log = gates_.delta[t] * in_.a[0][head];
      gates_.from_start[t] = total += log;
      for (int at = 0; at < kChunk; at += kLanes) {
        const I32 s = lane_indices() + at;
        F32& sum = logs[at / kLanes];
        sum = s < t ? sum + log : F32{};
        const F32 decay = s <= t ? exp(sum) : F32{};
        store(decay_[t] + at, decay);
        store(scores_[t] + at, s <= t ? decay * load(qk_[t] + at) : F32{});
        store(key_scores_[t] + at, s < t ? -decay * load(kk_[t] + at) : F32{});
      }
    }
    for (int64_t at = 0; at < count_; at += kLanes)
      store(gates_.from_start + at, exp(load(gates_.from_start + at)));
  }

  const float* to_end() const { return decay_[count_ - 1]; }
  float chunk_decay() const { return gates_.from_start[count_ - 1]; }

  void scale_rows(Matrix to, Matrix from, const float* factors) const {
    for (int64_t t = 0; t < count_; ++t) scale_row(to[t], from[t], factors[t], value_size_);
  }

  // Solves for e and u by forward substitution.
  void load_head(int64_t head, Matrix before) {
    load_gates(head);
    pack(error_, in_.v.at(row_, head * value_size_), count_, value_size_);
    if (before) matmul(result_, k_, before, {count_, value_size_, key_size_});
    for (int64_t t = 0; t < count_; ++t) {
      if (before) add_row(error_[t], result_[t], -gates_.from_start[t], value_size_);
      matmul(error_.at(t, 0), key_scores_.at(t, 0), u_, {1, value_size_, t}, error_.at(t, 0));
      scale_row(u_[t], error_[t], gates_.beta[t], value_size_);
    }
  }

  void write_outputs(int64_t head, Matrix before) const {
    if (before) {
      matmul(result_, q_, before, {count_, value_size_, key_size_});
      scale_rows(result_, result_, gates_.from_start);
    }
    matmul(result_, scores_, u_, {count_, value_size_, count_, Triangle::kLowerLhs},
           before ? result_ : Matrix{});
    unpack(in_.y.at(row_, head * value_size_), result_, count_, value_size_);
  }

  void update_state(Matrix after, Matrix before) const {
    scale_rows(result_, u_, to_end());
    matmul(after, kt_, result_, {key_size_, value_size_, count_}, before, chunk_decay());
  }

  // Adds sign * factors * (lhs transposed_state_) to dx, the gradient of q or k. That term's dot
  // product with x is the gradient of log(factors), and is added to `dlog_factors`.
  void state_backward(Matrix dx, Matrix x, Matrix lhs, const float* factors, float sign,
                      float* dlog_factors) const {
    matmul(key_part_, lhs, transposed_state_, {count_, key_size_, value_size_});
    for (int64_t t = 0; t < count_; ++t) {
      add_row(dx[t], key_part_[t], sign * factors[t], key_size_);
      dlog_factors[t] += sign * factors[t] * dot(key_part_[t], x[t], key_size_);
    }
  }

  // Backpropagates one head through a chunk, and moves its state's gradient to the chunk's start.
  // `sums` has a row of (da, ddt_bias) per head.
  void backward_chunk(int64_t head, Matrix before, Matrix dafter, Matrix dbefore, Matrix sums) {
    const int64_t column = head * value_size_;
    pack(dy_, grads_.y.at(row_, column), count_, value_size_);
    if (dafter) {
      matmul(du_, k_, dafter, {count_, value_size_, key_size_});
      scale_rows(du_, du_, to_end());
    }
    matmul(du_, transposed(scores_), dy_, {count_, value_size_, count_, Triangle::kUpperLhs},
           dafter ? du_ : Matrix{});
    for (int64_t t = count_ - 1; t >= 0; --t) {
      matmul(du_.at(t, 0), transposed(key_scores_.at(t + 1, t)), dv_.at(t + 1, 0),
             {1, value_size_, count_ - 1 - t}, du_.at(t, 0));
      scale_row(dv_[t], du_[t], gates_.beta[t], value_size_);
      grads_.beta[row_ + t][head] = dot(dv_[t], error_[t], value_size_) * (1 - gates_.beta[t]);
    }
    unpack(grads_.v.at(row_, column), dv_, count_, value_size_);

    // The gradients of the logarithms of from_start and to_end.
    alignas(64) float dstart[kChunk] = {}, dend[kChunk] = {};
    if (before) {
      transpose(transposed_state_, before, key_size_, value_size_);
      state_backward(dq_, q_, dy_, gates_.from_start, 1, dstart);
      state_backward(dk_, k_, dv_, gates_.from_start, -1, dstart);
      if (dafter)
        dstart[count_ - 1] += chunk_decay() * dot(before[0], dafter[0], key_size_ * before.stride);
    }
    if (dafter) {
      transpose(transposed_state_, dafter, key_size_, value_size_);
      state_backward(dk_, k_, u_, to_end(), 1, dend);
    }
    transpose(ut_, u_, count_, value_size_);
    matmul(dscores_, dy_, ut_, {count_, count_, value_size_, Triangle::kLowerResult});
    matmul(dkey_scores_, dv_, ut_, {count_, count_, value_size_, Triangle::kLowerResult});
    decay_backward(head, dstart, dend, sums[head]);

    if (!before) return;
    scale_rows(dy_, dy_, gates_.from_start);
    for (int64_t t = 0; t < count_; ++t)
      scale_row(dv_[t], dv_[t], -gates_.from_start[t], value_size_);
    matmul(dbefore, transposed(q_), dy_, {key_size_, value_size_, count_}, dafter, chunk_decay());
    matmul(dbefore, kt_, dv_, {key_size_, value_size_, count_}, dbefore);
  }

  // The gradient of token t's log decay is the sum over the pairs (s, r) with s < t <= r.
  void decay_backward(int64_t head, const float* dstart, float* paths, float* sums) const {
    float from_state = 0;
    for (int t = count_ - 1; t >= 0; --t) {
      F32 crossing{};
      for (int at = 0; at <= t; at += kLanes) {
        const I32 s = lane_indices() + at;
        const F32 dscores = s <= t ? load(dscores_[t] + at) : F32{};
        const F32 dkey_scores = s < t ? load(dkey_scores_[t] + at) : F32{};
        add_to(dqk_[t] + at, dscores * load(decay_[t] + at));
        add_to(dkk_[t] + at, -dkey_scores * load(decay_[t] + at));
        add_to(paths + at,
               fma(dscores, load(scores_[t] + at), dkey_scores * load(key_scores_[t] + at)));
        crossing += s < t ? load(paths + at) : F32{};
      }
      from_state += dstart[t];
      const float dlog = reduce_sum(crossing) + from_state;
      sums[0] += dlog * gates_.delta[t];
      sums[1] += grads_.dt[row_ + t][head] = dlog * in_.a[0][head] * gates_.delta_derivative[t];
    }
  }

  void clear_shared_gradients() const {
    for (Matrix m : {dqk_, dkk_, dq_, dk_}) std::fill_n(m[0], count_ * m.stride, 0.0f);
  }

  // Those of q and k.
  void write_shared_gradients(Matrix /* sums */) const {
    const MatmulShape lower{count_, key_size_, count_, Triangle::kLowerLhs};
    const MatmulShape upper{count_, key_size_, count_, Triangle::kUpperLhs};
    matmul(dq_, dqk_, k_, lower, dq_);
    matmul(dk_, transposed(dqk_), q_, upper, dk_);
    matmul(dk_, dkk_, k_, lower, dk_);
    matmul(dk_, transposed(dkk_), k_, upper, dk_);
    l2_norm_backward(grads_.q, dq_, q_, q_factors_, q_scale_);
    l2_norm_backward(grads_.k, dk_, k_, k_factors_, 1);
  }

  void l2_norm_backward(Matrix to, Matrix dx, Matrix x, const float* factors, float scale) const {
    for (int64_t t = 0; t < count_; ++t) {
      add_row(dx[t], x[t], -dot(dx[t], x[t], key_size_) / (scale * scale), key_size_);
      scale_row(dx[t], dx[t], factors[t], key_size_);
    }
    unpack(to.at(row_, key_head_ * key_size_), dx, count_, key_size_);
  }

  const GatedDeltaRuleShape& shape_;
  const int64_t key_size_, value_size_, value_heads_;
  const float q_scale_;
  int64_t key_head_ = 0;
  Gates gates_ = {};
  float q_factors_[kChunk], k_factors_[kChunk];
  Matrix q_, k_, dq_, dk_, key_part_, kt_, ut_, transposed_state_;
  Matrix error_, u_, dy_, du_, dv_, result_;
  // scores_ = D q k^T, and key_scores_ = -D k k^T below the diagonal.
  Matrix qk_, kk_, dqk_, dkk_, decay_, scores_, key_scores_, dscores_, dkey_scores_;
};

}  // namespace

template <>
void gated_delta_rule<kIsa>(const GatedDeltaRuleShape& shape, const Forest& forest,
                            const GatedDeltaRuleTensors& in, const GatedDeltaRuleTensors* grads,
                            const OmpPool& pool) {
  const std::vector<SequenceGroup> sequence_groups = group_sequences(forest);
  const Scratch sums(grads ? sequence_groups.size() : 0, 2 * shape.heads);
  const auto task = [&](DeltaRuleWorker& worker, int64_t index) {
    worker.select(in, grads, index % shape.key_heads);
    const int64_t group = index / shape.key_heads;
    const Matrix own_sums = grads ? Matrix{sums[group], 2} : Matrix{};
    scan_group(worker, forest, sequence_groups[group], grads ? &own_sums : nullptr);
  };
  const int64_t saved_chunks = grads ? longest_path(forest, kChunk) : 0;
  run_workers<DeltaRuleWorker>(pool, sequence_groups.size() * shape.key_heads, task, shape,
                               deepest_path(forest), saved_chunks);
  if (!grads) return;

  const Matrix total{sums[0], 2};
  sum_partials(total[0], sums.parts(), sequence_groups.size(), 2 * shape.heads);
  for (int64_t head = 0; head < shape.heads; ++head) {
    grads->a[0][head] = total[head][0];
    if (grads->dt_bias) grads->dt_bias[0][head] = total[head][1];
  }
}

}  // namespace unpad::train
