// Mamba-2's scan as small matrix products, in chunks that never cross a boundary. With u = step *
// x, L the running sum of step * a in the chunk and S the state [state size, head size] before it:
//
//   M[t, s] = (c[t] . b[s]) exp(L[t] - L[s])  for s <= t
//   y  = M u + exp(L) (c S) + skip x
//   S' = exp(L[last]) S + b^T (exp(L[last] - L) u)
//
// A sequence's first chunk has no S and its last needs no S', so short sequences cost less. A task
// is some heads of one group, which share c b^T, in a span of sequences. Backward first runs a
// sequence forward, noting the state at each chunk's start, then takes the chunks in reverse.
#include "kernels/train_parts.h"

namespace unpad::train {
using namespace simd;
using namespace simd::training;

namespace {

constexpr int64_t kChunk = 64;
constexpr int64_t kEnoughTasks = 12;

// One head's steps and decays in a chunk. Past its end, steps are zero.
struct Decays {
  alignas(64) float step[kChunk], slope[kChunk];  // slope = d step / d dt
  // L / ln 2, in two parts: a difference of two large sums must keep its low bits.
  alignas(64) float high[kChunk], low[kChunk];
  alignas(64) float from_start[kChunk], to_end[kChunk];
  float whole;

  UNPAD_INLINE F32 between(int64_t t, int64_t s) const {
    return exp2((high[t] - load(high + s)) + (low[t] - load(low + s)));
  }
};

// A task's share of the gradients. `heads` has a row of a, skip and dt_bias for each head.
struct Sums {
  Matrix heads, b, c;
};

class Heads {
 public:
  Heads(Carver& carver, const Mamba2ScanShape& shape, int64_t most_heads, int64_t saved_chunks)
      : shape_(shape), size_(shape.head_size), states_(shape.state), most_heads_(most_heads) {
    for (Matrix* m : {&b_, &c_, &db_, &dc_}) *m = carver.take(kChunk, states_);
    for (Matrix* m : {&bt_, &ct_, &dbt_, &dct_, &head_part_}) *m = carver.take(states_, kChunk);
    for (Matrix* m : {&overlap_, &doverlap_, &mix_, &dmix_}) *m = carver.take(kChunk, kChunk);
    for (Matrix* m : {&x_, &u_, &dy_, &result_, &scaled_}) *m = carver.take(kChunk, size_);
    flipped_ = carver.take(size_, kChunk);
    slots_ = carver.take((1 + saved_chunks) * most_heads * states_, size_);
  }

  void select(const ScanTensors& in, const ScanTensors* grads, int64_t first, int64_t end) {
    in_ = in;
    if (grads) grads_ = *grads;
    first_head_ = first, end_head_ = end;
    const int64_t column = first / (shape_.heads / shape_.groups) * states_;
    in_.b = in.b.at(0, column), in_.c = in.c.at(0, column);
  }

  void forward(int64_t sequence, int64_t first, int64_t end) {
    read_states(0, in_.initial, sequence, first == end);
    for (row_ = first; row_ < end; row_ += kChunk) {
      load_chunk(end, true);
      for (int64_t head = first_head_; head < end_head_; ++head) {
        const Matrix before = row_ > first || in_.initial ? slot(0, head) : Matrix{};
        load_head(head);
        write_outputs(head, before);
        if (row_ + kChunk < end || in_.final) advance(slot(0, head), before);
      }
    }
    write_states(in_.final, sequence);
  }

  // Slot 0 holds the state's gradient, and slot 1 + i the state before chunk i.
  void backward(int64_t sequence, int64_t first, int64_t end, Sums sums) {
    const int64_t chunks = ceil_div(end - first, kChunk);
    const auto before = [&](int64_t chunk, int64_t head) {
      return chunk || in_.initial ? slot(1 + chunk, head) : Matrix{};
    };
    if (chunks) read_states(1, in_.initial, sequence, false);
    for (int64_t chunk = 0; chunk + 1 < chunks; ++chunk) {
      row_ = first + chunk * kChunk;
      load_chunk(end, false);
      for (int64_t head = first_head_; head < end_head_; ++head) {
        load_head(head);
        advance(slot(2 + chunk, head), before(chunk, head));
      }
    }
    read_states(0, grads_.final, sequence, first == end);
    for (int64_t chunk = chunks - 1; chunk >= 0; --chunk) {
      row_ = first + chunk * kChunk;
      load_chunk(end, true);
      std::fill_n(doverlap_[0], count_ * kChunk, 0.0f);
      for (Matrix m : {dbt_, dct_}) std::fill_n(m[0], states_ * kChunk, 0.0f);
      for (int64_t head = first_head_; head < end_head_; ++head) {
        load_head(head);
        const bool followed = chunk + 1 < chunks || grads_.final;
        retreat(head, before(chunk, head), followed ? slot(0, head) : Matrix{}, sums.heads[head]);
      }
      write_projection(sums.c, dc_, dct_, doverlap_, b_, Triangle::kLowerLeft);
      write_projection(sums.b, db_, dbt_, transposed(doverlap_), c_, Triangle::kUpperLeft);
    }
    write_states(grads_.initial, sequence);
  }

 private:
  Matrix slot(int64_t index, int64_t head) const {
    return slots_.at((index * most_heads_ + head - first_head_) * states_, 0);
  }

  Matrix stored(Matrix states, int64_t sequence, int64_t head) const {
    return {states[sequence] + head * size_ * states_, states_};
  }

  // A state of zeros is written out only for an empty sequence, where nothing else would set it.
  void read_states(int64_t index, Matrix states, int64_t sequence, bool empty) const {
    for (int64_t head = first_head_; head < end_head_; ++head) {
      if (states)
        transpose(slot(index, head), stored(states, sequence, head), size_, states_);
      else if (empty)
        std::fill_n(slot(index, head)[0], states_ * slots_.stride, 0.0f);
    }
  }

  void write_states(Matrix states, int64_t sequence) const {
    for (int64_t head = first_head_; states && head < end_head_; ++head)
      transpose(stored(states, sequence, head), slot(0, head), states_, size_, false);
  }

  void load_chunk(int64_t end, bool outputs) {
    count_ = std::min(kChunk, end - row_);
    pack(b_, in_.b.at(row_, 0), count_, states_);
    transpose(bt_, b_, count_, states_);
    if (!outputs) return;
    pack(c_, in_.c.at(row_, 0), count_, states_);
    if (grads_.y) transpose(ct_, c_, count_, states_);
    multiply(overlap_, c_, bt_, {count_, count_, states_, Triangle::kLowerResult});
  }

  void load_head(int64_t head) {
    Decays& d = decays_;
    const float bias = in_.dt_bias ? in_.dt_bias[0][head] : 0;
    const int64_t padded = round_up(count_, kLanes);
    for (int64_t t = 0; t < padded; ++t) d.step[t] = t < count_ ? in_.dt[row_ + t][head] + bias : 0;
    for (int64_t t = 0; t < padded; t += kLanes) {
      const F32 dt = load(d.step + t), free = shape_.softplus ? softplus(dt) : dt;
      const F32 step = min(splat(shape_.dt_max), max(splat(shape_.dt_min), free));
      store(d.slope + t, step != free ? F32{} : shape_.softplus ? sigmoid(dt) : splat(1));
      store(d.step + t, lane_indices() < int(count_ - t) ? step : F32{});
    }
    // A decay below 2^-200 is zero anyway, and the floor keeps the sums finite.
    const double rate = in_.a[0][head] * 1.4426950408889634;
    double sum = 0;
    for (int64_t t = 0; t < padded; ++t) {
      sum += std::max(d.step[t] * rate, -200.0);
      d.high[t] = sum, d.low[t] = sum - d.high[t];
    }
    for (int64_t t = 0; t < padded; t += kLanes) {
      store(d.from_start + t, exp2(load(d.high + t)));
      store(d.to_end + t, d.between(count_ - 1, t));
    }
    d.whole = d.from_start[count_ - 1];
    pack(x_, in_.x.at(row_, head * size_), count_, size_);
    scale_rows(u_, x_, d.step);
  }

  void scale_rows(Matrix to, Matrix from, const float* factors) const {
    for (int64_t t = 0, count = count_, size = size_; t < count; ++t)
      for (int64_t at = 0; at < size; at += kLanes)
        store(to[t] + at, load(from[t] + at) * factors[t]);
  }

  // Rows are too far apart for the hardware to prefetch. This fetches one head's part of a row.
  UNPAD_INLINE void fetch(Matrix tensor, int64_t t, int64_t head) const {
    const float* part = tensor[row_ + t] + head * size_;
    for (int64_t at = 0; at < size_; at += 16) prefetch(part + at);
  }

  // Tiles of the triangular products read a few zeros past the diagonal.
  UNPAD_INLINE void clear_past_diagonal(int64_t t) const {
    for (int64_t s = round_up(t + 1, kLanes); s < std::min(t + 8, kChunk); s += kLanes)
      store(mix_[t] + s, F32{});
  }

  void advance(Matrix after, Matrix before) const {
    scale_rows(scaled_, u_, decays_.to_end);
    multiply(after, bt_, scaled_, {states_, size_, count_}, before, decays_.whole);
  }

  void write_outputs(int64_t head, Matrix before) const {
    for (int64_t t = 0; t < count_; ++t) {
      fetch(in_.x, t, head + 1);
      fetch(in_.y, t, head);
      for (int64_t s = 0; s <= t; s += kLanes) {
        const F32 weight = load(overlap_[t] + s) * decays_.between(t, s);
        store(mix_[t] + s, lane_indices() <= int(t - s) ? weight : F32{});
      }
      clear_past_diagonal(t);
    }
    multiply(result_, mix_, u_, {count_, size_, count_, Triangle::kLowerLeft});
    if (before) multiply(scaled_, c_, before, {count_, size_, states_});
    const F32 skip = splat(in_.skip ? in_.skip[0][head] : 0);
    const Matrix y = in_.y.at(row_, head * size_);
    for (int64_t t = 0; t < count_; ++t) {
      for (int64_t at = 0; at < size_; at += kLanes) {
        F32 sum = fma(load(x_[t] + at), skip, load(result_[t] + at));
        if (before) sum = fma(load(scaled_[t] + at), splat(decays_.from_start[t]), sum);
        store_first(y[t] + at, sum, size_ - at);
      }
    }
  }

  // Adds state * flipped_, scaled by token, to the transposed gradient of b or c. Its product with
  // b or c itself, by token, is the gradient of the scale's logarithm.
  void through_state(Matrix gradient, float* dlog, Matrix state, Matrix projection,
                     const float* scales) const {
    const Matrix part = head_part_;
    multiply(part, state, flipped_, {states_, count_, size_});
    for (int64_t t = 0; t < count_; t += kLanes) {
      const F32 scale = load(scales + t);
      F32 sum{};
      for (int64_t n = 0, states = states_; n < states; ++n) {
        const F32 value = load(part[n] + t);
        store(gradient[n] + t, fma(value, scale, load(gradient[n] + t)));
        sum = fma(value, load(projection[n] + t), sum);
      }
      store(dlog + t, sum * scale);
    }
  }

  // Sets mix_, adds to doverlap_, and gives each token the gradient of its own log-decay: the sum
  // over the pairs s < t <= later that it lies between. No large terms cancel in that form.
  void through_mix(int64_t head, F32* dlog_decays) const {
    F32 below[kChunk / kLanes] = {};
    for (int64_t t = count_ - 1; t >= 0; --t) {
      fetch(in_.x, t, head + 1);
      fetch(grads_.y, t, head + 1);
      F32 crossing{};
      for (int64_t s = 0; s <= t; s += kLanes) {
        const I32 seen = lane_indices() <= int(t - s);
        const F32 decay = decays_.between(t, s), overlap = load(overlap_[t] + s);
        const F32 doverlap = seen ? load(dmix_[t] + s) * decay : F32{};
        store(mix_[t] + s, seen ? overlap * decay : F32{});
        add_to(doverlap_[t] + s, doverlap);
        below[s / kLanes] = fma(doverlap, overlap, below[s / kLanes]);
        crossing += lane_indices() < int(t - s) ? below[s / kLanes] : F32{};
      }
      dlog_decays[t] = crossing;
      clear_past_diagonal(t);
    }
  }

  // `before` is the state before the chunk and `dafter` the gradient of the one after; either may
  // be absent. Leaves the gradient of `before` in slot 0.
  void retreat(int64_t head, Matrix before, Matrix dafter, float* sums) const {
    const Decays& d = decays_;
    F32 by_lane[kChunk] = {};
    alignas(64) float dlog_decay[kChunk], dstep[kChunk];
    alignas(64) float dfrom_start[kChunk] = {}, dto_end[kChunk] = {};
    float dwhole = 0;

    pack(dy_, grads_.y.at(row_, head * size_), count_, size_);
    transpose(flipped_, u_, count_, size_);
    multiply(dmix_, dy_, flipped_, {count_, count_, size_, Triangle::kLowerResult});
    through_mix(head, by_lane);
    for (int64_t t = 0; t < count_; t += kLanes) store(dlog_decay + t, sum_each(by_lane + t));
    if (dafter) {
      through_state(dbt_, dto_end, dafter, bt_, d.to_end);
      multiply(result_, b_, dafter, {count_, size_, states_});
      scale_rows(result_, result_, d.to_end);
    }
    multiply(result_, transposed(mix_), dy_, {count_, size_, count_, Triangle::kUpperLeft},
             dafter ? result_ : Matrix{});
    if (before) {
      transpose(flipped_, dy_, count_, size_);
      through_state(dct_, dfrom_start, before, ct_, d.from_start);
      if (dafter) dwhole = d.whole * dot(before, dafter);
      scale_rows(scaled_, dy_, d.from_start);
      multiply(slot(0, head), ct_, scaled_, {states_, size_, count_}, dafter, d.whole);
    }

    const F32 skip = splat(in_.skip ? in_.skip[0][head] : 0);
    const Matrix dx = grads_.x.at(row_, head * size_);
    F32 dskip{};
    for (int64_t t = 0; t < count_; ++t) {
      F32 along{};
      for (int64_t at = 0; at < size_; at += kLanes) {
        const F32 du = load(result_[t] + at), dy = load(dy_[t] + at), x = load(x_[t] + at);
        store_first(dx[t] + at, fma(du, splat(d.step[t]), dy * skip), size_ - at);
        along = fma(du, x, along), dskip = fma(dy, x, dskip);
      }
      by_lane[t] = along;
    }
    for (int64_t t = 0; t < count_; t += kLanes) store(dstep + t, sum_each(by_lane + t));

    float later = dwhole, earlier = 0, da = 0, dbias = 0;
    for (int64_t t = count_ - 1; t >= 0; --t) dlog_decay[t] += later += dfrom_start[t];
    for (int64_t t = 0; t < count_; earlier += dto_end[t++]) {
      const float dlog = dlog_decay[t] + earlier;
      const float ddt = (dstep[t] + dlog * in_.a[0][head]) * d.slope[t];
      grads_.dt[row_ + t][head] = ddt;
      da += dlog * d.step[t], dbias += ddt;
    }
    sums[0] += da, sums[1] += reduce_sum(dskip), sums[2] += dbias;
  }

  float dot(Matrix state, Matrix other) const {
    F32 sums[4] = {};
    const int64_t floats = states_ * state.stride, most = floats / (4 * kLanes) * 4 * kLanes;
    for (int64_t at = 0; at < most; at += 4 * kLanes) {
      UNPAD_UNROLL
      for (int i = 0; i < 4; ++i)
        sums[i] = fma(load(state[0] + at + i * kLanes), load(other[0] + at + i * kLanes), sums[i]);
    }
    for (int64_t at = most; at < floats; at += kLanes)
      sums[0] = fma(load(state[0] + at), load(other[0] + at), sums[0]);
    return reduce_sum(sums[0] + sums[1] + sums[2] + sums[3]);
  }

  void write_projection(Matrix to, Matrix work, Matrix through_states, Left doverlap, Matrix other,
                        Triangle triangle) const {
    transpose(work, through_states, states_, count_);
    multiply(work, doverlap, other, {count_, states_, count_, triangle}, work);
    unpack(to.at(row_, 0), work, count_, states_);
  }

  const Mamba2ScanShape shape_;
  const int64_t size_, states_, most_heads_;
  Matrix b_, c_, db_, dc_;                  // [token, state]
  Matrix bt_, ct_, dbt_, dct_, head_part_;  // [state, token]
  Matrix overlap_, doverlap_, mix_, dmix_;  // [token, earlier token]: c b^T and M
  Matrix x_, u_, dy_, result_, scaled_;     // [token, channel]
  Matrix flipped_;                          // [channel, token]
  Matrix slots_;                            // [slot, head, state, channel]
  Decays decays_;
  ScanTensors in_, grads_;
  int64_t first_head_ = 0, end_head_ = 0, row_ = 0, count_ = 0;
};

}  // namespace

template <>
void mamba2_scan<kIsa>(const Mamba2ScanShape& shape, const Offsets& offsets, const ScanTensors& in,
                       const ScanTensors* grads, const Team& team) {
  const std::vector<Span> spans = spans_of(offsets);
  const int64_t tokens = offsets.back(), group_heads = shape.heads / shape.groups;
  // A group is cut only as finely as the threads need: each piece repeats the work on b and c.
  const int64_t wanted = ceil_div(kEnoughTasks * spans[0].tokens + 1, tokens * shape.groups + 1);
  const int64_t most_heads = ceil_div(group_heads, std::min(wanted, group_heads));
  const int64_t pieces = ceil_div(group_heads, most_heads), blocks = shape.groups * pieces;
  const int64_t columns = shape.groups * shape.state;
  const Scratch head_sums(grads ? spans.size() : 0, 3 * shape.heads);
  const Scratch projections(grads ? pieces : 0, tokens * 2 * columns);

  const auto task = [&](Heads& heads, int64_t index) {
    const int64_t group = index % blocks / pieces, piece = index % pieces;
    const int64_t first = group * group_heads + piece * most_heads;
    heads.select(in, grads, first, std::min(first + most_heads, (group + 1) * group_heads));
    const Span span = spans[index / blocks];
    for (int64_t s = span.first; s < span.end; ++s) {
      if (grads) {
        const Matrix b{projections[piece] + group * shape.state, 2 * columns};
        const Sums sums{{head_sums[index / blocks], 3}, b, b.at(0, columns)};
        heads.backward(s, offsets[s], offsets[s + 1], sums);
      } else {
        heads.forward(s, offsets[s], offsets[s + 1]);
      }
    }
  };
  const int64_t saved_chunks = grads ? ceil_div(longest_sequence(offsets), kChunk) : 0;
  run_workers<Heads>(team, spans.size() * blocks, task, shape, most_heads, saved_chunks);
  if (!grads) return;

  team.run(ceil_div(tokens, kChunk), [&](int64_t band, int) {
    for (int64_t row = band * kChunk; row < std::min((band + 1) * kChunk, tokens); ++row) {
      const Matrix parts = projections.parts().at(0, row * 2 * columns);
      sum_parts(grads->b[row], parts, pieces, columns);
      sum_parts(grads->c[row], parts.at(0, columns), pieces, columns);
    }
  });
  const Matrix total{head_sums[0], 3};
  sum_parts(total[0], head_sums.parts(), spans.size(), 3 * shape.heads);
  for (int64_t head = 0; head < shape.heads; ++head) {
    grads->a[0][head] = total[head][0];
    if (grads->skip) grads->skip[0][head] = total[head][1];
    if (grads->dt_bias) grads->dt_bias[0][head] = total[head][2];
  }
}

}  // namespace unpad::train
