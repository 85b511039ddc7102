// Mamba-2's chunked scan (SSD) as small matmuls. With u = delta * x, L the cumulative sum of
// delta * a within the chunk, and S the state [state size, head size] before the chunk:
//
//   M[t, s] = (c[t] . b[s]) exp(L[t] - L[s])  for s <= t
//   y  = M u + exp(L) (c S) + skip x
//   S' = exp(L[last]) S + b^T (exp(L[last] - L) u)
//
// A task is some heads that share b and c, for one sequence group.
#include "kernels/train_chunked_scan.h"

namespace unpad::train {
using namespace simd;
using namespace simd::training;

namespace {

constexpr int64_t kChunk = 64;
constexpr int64_t kTargetTasks = 12;

// One head's time steps (delta) and decays in a chunk. Past the chunk's end, delta is zero.
struct Decays {
  alignas(64) float delta[kChunk];
  alignas(64) float delta_derivative[kChunk];  // d delta / d dt
  // L / ln 2 as high + low, so that subtracting two large cumulative sums keeps the low bits.
  alignas(64) float high[kChunk], low[kChunk];
  alignas(64) float from_start[kChunk], to_end[kChunk];
  float chunk_decay;

  UNPAD_INLINE F32 between(int64_t t, int64_t s) const {
    return exp2((high[t] - load(high + s)) + (low[t] - load(low + s)));
  }
};

// One task's partial gradients. `heads` has a row of (da, dskip, ddt_bias) per head.
struct PartialGrads {
  Matrix heads, b, c;
};

class Mamba2Worker : public ChunkedScan<Mamba2Worker, ScanTensors, kChunk> {
 public:
  Mamba2Worker(ScratchAllocator& allocator, const Mamba2ScanShape& shape, int64_t max_heads,
               int64_t depths, int64_t saved_chunks)
      : ChunkedScan(allocator, max_heads, shape.state, shape.head_size, depths, saved_chunks),
        shape_(shape),
        head_size_(shape.head_size),
        state_size_(shape.state) {
    for (Matrix* m : {&b_, &c_, &db_, &dc_}) *m = allocator.allocate(kChunk, state_size_);
    for (Matrix* m : {&bt_, &ct_, &dbt_, &dct_, &head_part_})
      *m = allocator.allocate(state_size_, kChunk);
    for (Matrix* m : {&cb_, &dcb_, &scores_, &dscores_}) *m = allocator.allocate(kChunk, kChunk);
    for (Matrix* m : {&x_, &u_, &dy_, &result_, &scaled_})
      *m = allocator.allocate(kChunk, head_size_);
    transposed_ = allocator.allocate(head_size_, kChunk);
  }

  void select(const ScanTensors& in, const ScanTensors* grads, int64_t first, int64_t end) {
    select_heads(in, grads, end - first);
    first_head_ = first;
    const int64_t column = first / (shape_.heads / shape_.groups) * state_size_;
    in_.b = in.b.at(0, column), in_.c = in.c.at(0, column);
  }

 private:
  friend ChunkedScan;

  int64_t head_at(int64_t i) const { return first_head_ + i; }

  // The caller's states are [head size, state size].
  void read_state(Matrix to, float* states, int64_t head) const {
    transpose(to, {states + head * head_size_ * state_size_, state_size_}, head_size_, state_size_);
  }

  void write_state(float* states, int64_t head, Matrix from) const {
    const Matrix to{states + head * head_size_ * state_size_, state_size_};
    transpose(to, from, state_size_, head_size_, false);
  }

  void load_chunk(bool outputs) {
    pack(b_, in_.b.at(row_, 0), count_, state_size_);
    transpose(bt_, b_, count_, state_size_);
    if (!outputs) return;
    pack(c_, in_.c.at(row_, 0), count_, state_size_);
    if (grads_.y) transpose(ct_, c_, count_, state_size_);
    matmul(cb_, c_, bt_, {count_, count_, state_size_, Triangle::kLowerResult});
  }

  void load_head(int64_t head, Matrix /* before */) {
    Decays& d = decays_;
    const float bias = in_.dt_bias ? in_.dt_bias[0][head] : 0;
    const int64_t padded = round_up(count_, kLanes);
    for (int64_t t = 0; t < padded; ++t)
      d.delta[t] = t < count_ ? in_.dt[row_ + t][head] + bias : 0;
    for (int64_t t = 0; t < padded; t += kLanes) {
      const F32 dt = load(d.delta + t), unclamped = shape_.softplus ? softplus(dt) : dt;
      const F32 delta = min(splat(shape_.dt_max), max(splat(shape_.dt_min), unclamped));
      store(d.delta_derivative + t, delta != unclamped ? F32{}
                                    : shape_.softplus  ? sigmoid(dt)
                                                       : splat(1));
      store(d.delta + t, lane_indices() < int(count_ - t) ? delta : F32{});
    }
    // A decay below 2^-200 is zero anyway, and the floor keeps the sums finite.
    const double rate = in_.a[0][head] * 1.4426950408889634;
    double sum = 0;
    for (int64_t t = 0; t < padded; ++t) {
      sum += std::max(d.delta[t] * rate, -200.0);
      d.high[t] = sum, d.low[t] = sum - d.high[t];
    }
    for (int64_t t = 0; t < padded; t += kLanes) {
      store(d.from_start + t, exp2(load(d.high + t)));
      store(d.to_end + t, d.between(count_ - 1, t));
    }
    d.chunk_decay = d.from_start[count_ - 1];
    pack(x_, in_.x.at(row_, head * head_size_), count_, head_size_);
    scale_rows(u_, x_, d.delta);
  }

  void scale_rows(Matrix to, Matrix from, const float* factors) const {
    for (int64_t t = 0, count = count_, size = head_size_; t < count; ++t)
      for (int64_t at = 0; at < size; at += kLanes)
        store(to[t] + at, load(from[t] + at) * factors[t]);
  }

  // Prefetches one head of one row: rows are too far apart for the hardware prefetcher.
  UNPAD_INLINE void prefetch_head(Matrix tensor, int64_t t, int64_t head) const {
    const float* part = tensor[row_ + t] + head * head_size_;
    for (int64_t at = 0; at < head_size_; at += 16) prefetch(part + at);
  }

  // The triangular matmuls read a few elements past the diagonal, which must be zero.
  UNPAD_INLINE void clear_past_diagonal(int64_t t) const {
    for (int64_t s = round_up(t + 1, kLanes); s < std::min(t + 8, kChunk); s += kLanes)
      store(scores_[t] + s, F32{});
  }

  void update_state(Matrix after, Matrix before) const {
    scale_rows(scaled_, u_, decays_.to_end);
    matmul(after, bt_, scaled_, {state_size_, head_size_, count_}, before, decays_.chunk_decay);
  }

  void write_outputs(int64_t head, Matrix before) const {
    for (int64_t t = 0; t < count_; ++t) {
      prefetch_head(in_.x, t, head + 1);
      prefetch_head(in_.y, t, head);
      for (int64_t s = 0; s <= t; s += kLanes) {
        const F32 weight = load(cb_[t] + s) * decays_.between(t, s);
        store(scores_[t] + s, lane_indices() <= int(t - s) ? weight : F32{});
      }
      clear_past_diagonal(t);
    }
    matmul(result_, scores_, u_, {count_, head_size_, count_, Triangle::kLowerLhs});
    if (before) matmul(scaled_, c_, before, {count_, head_size_, state_size_});
    const F32 skip = splat(in_.skip ? in_.skip[0][head] : 0);
    const Matrix y = in_.y.at(row_, head * head_size_);
    for (int64_t t = 0; t < count_; ++t) {
      for (int64_t at = 0; at < head_size_; at += kLanes) {
        F32 sum = fma(load(x_[t] + at), skip, load(result_[t] + at));
        if (before) sum = fma(load(scaled_[t] + at), splat(decays_.from_start[t]), sum);
        store_partial(y[t] + at, sum, head_size_ - at);
      }
    }
  }

  // Adds state * transposed_, scaled per token, to the transposed gradient of b or c. That term's
  // dot product with b or c is the gradient of the scale's logarithm, and goes to `dlog`.
  void state_backward(Matrix gradient, float* dlog, Matrix state, Matrix bc,
                      const float* scales) const {
    const Matrix part = head_part_;
    matmul(part, state, transposed_, {state_size_, count_, head_size_});
    for (int64_t t = 0; t < count_; t += kLanes) {
      const F32 scale = load(scales + t);
      F32 sum{};
      for (int64_t n = 0, states = state_size_; n < states; ++n) {
        const F32 value = load(part[n] + t);
        store(gradient[n] + t, fma(value, scale, load(gradient[n] + t)));
        sum = fma(value, load(bc[n] + t), sum);
      }
      store(dlog + t, sum * scale);
    }
  }

  // Recomputes scores_, adds to dcb_, and computes the gradient of each token t's log decay as the
  // sum over the pairs (s, r) with s < t <= r. In that form no large terms cancel.
  void scores_backward(int64_t head, F32* dlog_decays) const {
    F32 below[kChunk / kLanes] = {};
    for (int64_t t = count_ - 1; t >= 0; --t) {
      prefetch_head(in_.x, t, head + 1);
      prefetch_head(grads_.y, t, head + 1);
      F32 crossing{};
      for (int64_t s = 0; s <= t; s += kLanes) {
        const I32 causal = lane_indices() <= int(t - s);
        const F32 decay = decays_.between(t, s), cb = load(cb_[t] + s);
        const F32 dcb = causal ? load(dscores_[t] + s) * decay : F32{};
        store(scores_[t] + s, causal ? cb * decay : F32{});
        add_to(dcb_[t] + s, dcb);
        below[s / kLanes] = fma(dcb, cb, below[s / kLanes]);
        crossing += lane_indices() < int(t - s) ? below[s / kLanes] : F32{};
      }
      dlog_decays[t] = crossing;
      clear_past_diagonal(t);
    }
  }

  // `before` is the state before the chunk, and `dafter` the gradient of the state after it; either
  // may be absent.
  void backward_chunk(int64_t head, Matrix before, Matrix dafter, Matrix dbefore,
                      const PartialGrads& partial) const {
    const Decays& d = decays_;
    F32 by_lane[kChunk] = {};
    alignas(64) float dlog_decay[kChunk], ddelta[kChunk];
    alignas(64) float dfrom_start[kChunk] = {}, dto_end[kChunk] = {};
    float dchunk_decay = 0;

    pack(dy_, grads_.y.at(row_, head * head_size_), count_, head_size_);
    transpose(transposed_, u_, count_, head_size_);
    matmul(dscores_, dy_, transposed_, {count_, count_, head_size_, Triangle::kLowerResult});
    scores_backward(head, by_lane);
    for (int64_t t = 0; t < count_; t += kLanes)
      store(dlog_decay + t, reduce_sum_each(by_lane + t));
    if (dafter) {
      state_backward(dbt_, dto_end, dafter, bt_, d.to_end);
      matmul(result_, b_, dafter, {count_, head_size_, state_size_});
      scale_rows(result_, result_, d.to_end);
    }
    matmul(result_, transposed(scores_), dy_, {count_, head_size_, count_, Triangle::kUpperLhs},
           dafter ? result_ : Matrix{});
    if (before) {
      transpose(transposed_, dy_, count_, head_size_);
      state_backward(dct_, dfrom_start, before, ct_, d.from_start);
      if (dafter) dchunk_decay = d.chunk_decay * dot(before, dafter);
      scale_rows(scaled_, dy_, d.from_start);
      matmul(dbefore, ct_, scaled_, {state_size_, head_size_, count_}, dafter, d.chunk_decay);
    }

    const F32 skip = splat(in_.skip ? in_.skip[0][head] : 0);
    const Matrix dx = grads_.x.at(row_, head * head_size_);
    F32 dskip{};
    for (int64_t t = 0; t < count_; ++t) {
      F32 du_dot_x{};
      for (int64_t at = 0; at < head_size_; at += kLanes) {
        const F32 du = load(result_[t] + at), dy = load(dy_[t] + at), x = load(x_[t] + at);
        store_partial(dx[t] + at, fma(du, splat(d.delta[t]), dy * skip), head_size_ - at);
        du_dot_x = fma(du, x, du_dot_x), dskip = fma(dy, x, dskip);
      }
      by_lane[t] = du_dot_x;
    }
    for (int64_t t = 0; t < count_; t += kLanes) store(ddelta + t, reduce_sum_each(by_lane + t));

    float later = dchunk_decay, earlier = 0, da = 0, dbias = 0;
    for (int64_t t = count_ - 1; t >= 0; --t) dlog_decay[t] += later += dfrom_start[t];
    for (int64_t t = 0; t < count_; earlier += dto_end[t++]) {
      const float dlog = dlog_decay[t] + earlier;
      const float ddt = (ddelta[t] + dlog * in_.a[0][head]) * d.delta_derivative[t];
      grads_.dt[row_ + t][head] = ddt;
      da += dlog * d.delta[t], dbias += ddt;
    }
    float* const sums = partial.heads[head];
    sums[0] += da, sums[1] += reduce_sum(dskip), sums[2] += dbias;
  }

  float dot(Matrix state, Matrix other) const {
    F32 sums[4] = {};
    const int64_t floats = state_size_ * state.stride;
    const int64_t unrolled = floats / (4 * kLanes) * 4 * kLanes;
    for (int64_t at = 0; at < unrolled; at += 4 * kLanes) {
      UNPAD_UNROLL
      for (int i = 0; i < 4; ++i)
        sums[i] = fma(load(state[0] + at + i * kLanes), load(other[0] + at + i * kLanes), sums[i]);
    }
    for (int64_t at = unrolled; at < floats; at += kLanes)
      sums[0] = fma(load(state[0] + at), load(other[0] + at), sums[0]);
    return reduce_sum(sums[0] + sums[1] + sums[2] + sums[3]);
  }

  void clear_shared_gradients() const {
    std::fill_n(dcb_[0], count_ * kChunk, 0.0f);
    for (Matrix m : {dbt_, dct_}) std::fill_n(m[0], state_size_ * kChunk, 0.0f);
  }

  void write_shared_gradients(const PartialGrads& partial) const {
    write_bc_gradient(partial.c, dc_, dct_, dcb_, b_, Triangle::kLowerLhs);
    write_bc_gradient(partial.b, db_, dbt_, transposed(dcb_), c_, Triangle::kUpperLhs);
  }

  void write_bc_gradient(Matrix to, Matrix work, Matrix state_grad, LhsView dcb, Matrix other,
                         Triangle triangle) const {
    transpose(work, state_grad, state_size_, count_);
    matmul(work, dcb, other, {count_, state_size_, count_, triangle}, work);
    unpack(to.at(row_, 0), work, count_, state_size_);
  }

  const Mamba2ScanShape shape_;
  const int64_t head_size_, state_size_;
  Matrix b_, c_, db_, dc_;                  // [token, state]
  Matrix bt_, ct_, dbt_, dct_, head_part_;  // [state, token]
  Matrix cb_, dcb_, scores_, dscores_;      // [token, earlier token]: c b^T and M
  Matrix x_, u_, dy_, result_, scaled_;     // [token, channel]
  Matrix transposed_;                       // [channel, token]
  Decays decays_;
  int64_t first_head_ = 0;
};

}  // namespace

template <>
void mamba2_scan<kIsa>(const Mamba2ScanShape& shape, const Forest& forest, const ScanTensors& in,
                       const ScanTensors* grads, const OmpPool& pool) {
  const std::vector<SequenceGroup> sequence_groups = group_sequences(forest);
  const int64_t tokens = forest.tokens, group_heads = shape.heads / shape.groups;
  // A group is cut only as finely as the threads need: each piece repeats the work on b and c.
  const int64_t wanted =
      ceil_div(kTargetTasks * sequence_groups[0].tokens + 1, tokens * shape.groups + 1);
  const int64_t max_heads = ceil_div(group_heads, std::min(wanted, group_heads));
  const int64_t pieces = ceil_div(group_heads, max_heads), blocks = shape.groups * pieces;
  const int64_t columns = shape.groups * shape.state;
  const Scratch head_sums(grads ? sequence_groups.size() : 0, 3 * shape.heads);
  const Scratch dbc(grads ? pieces : 0, tokens * 2 * columns);

  const auto task = [&](Mamba2Worker& worker, int64_t index) {
    const int64_t group = index % blocks / pieces, piece = index % pieces;
    const int64_t first = group * group_heads + piece * max_heads;
    worker.select(in, grads, first, std::min(first + max_heads, (group + 1) * group_heads));
    PartialGrads sums;
    if (grads) {
      const Matrix b{dbc[piece] + group * shape.state, 2 * columns};
      sums = {{head_sums[index / blocks], 3}, b, b.at(0, columns)};
    }
    scan_group(worker, forest, sequence_groups[index / blocks], grads ? &sums : nullptr);
  };
  const int64_t saved_chunks = grads ? longest_path(forest, kChunk) : 0;
  run_workers<Mamba2Worker>(pool, sequence_groups.size() * blocks, task, shape, max_heads,
                            deepest_path(forest), saved_chunks);
  if (!grads) return;

  pool.run(ceil_div(tokens, kChunk), [&](int64_t row_block, int) {
    for (int64_t row = row_block * kChunk; row < std::min((row_block + 1) * kChunk, tokens);
         ++row) {
      const Matrix parts = dbc.parts().at(0, row * 2 * columns);
      sum_partials(grads->b[row], parts, pieces, columns);
      sum_partials(grads->c[row], parts.at(0, columns), pieces, columns);
    }
  });
  const Matrix total{head_sums[0], 3};
  sum_partials(total[0], head_sums.parts(), sequence_groups.size(), 3 * shape.heads);
  for (int64_t head = 0; head < shape.heads; ++head) {
    grads->a[0][head] = total[head][0];
    if (grads->skip) grads->skip[0][head] = total[head][1];
    if (grads->dt_bias) grads->dt_bias[0][head] = total[head][2];
  }
}

}  // namespace unpad::train
