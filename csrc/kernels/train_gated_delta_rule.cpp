// Gated DeltaNet as small matrix products, in chunks that never cross a boundary. With q and k
// normalised, S the state [key size, value size] before the chunk, D[t, s] the decay from token s
// to token t, and `from_start` and `to_end` the decays from and to the chunk's edges:
//
//   e[t] = v[t] - from_start[t] (k[t] S) - sum over s < t of D[t, s] (k[t] . k[s]) u[s]
//   u[t] = sigmoid(beta[t]) e[t]
//   y    = from_start (q S) + (D q k^T) u
//   S'   = from_start[last] S + k^T (to_end u)
//
// A sequence's first chunk has no S and its last needs no S'. A task is one key head, with the
// value heads that share its q k^T and k k^T, in a span of sequences. Backward first runs a
// sequence forward, noting the state at each chunk's start, then takes the chunks in reverse.
#include <cmath>

#include "kernels/train_parts.h"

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
  alignas(64) float step[kChunk], slope[kChunk];  // slope = d step / d dt
  alignas(64) float write[kChunk], from_start[kChunk];
};

class KeyHead {
 public:
  KeyHead(Carver& carver, const GatedDeltaRuleShape& shape, int64_t saved_chunks)
      : shape_(shape),
        keys_(shape.key_size),
        values_(shape.value_size),
        served_(shape.heads / shape.key_heads),
        q_scale_(1 / std::sqrt(float(keys_))) {
    for (Matrix* m : {&q_, &k_, &dq_, &dk_, &key_part_}) *m = carver.take(kChunk, keys_);
    for (Matrix* m : {&error_, &u_, &dy_, &du_, &dv_, &result_}) *m = carver.take(kChunk, values_);
    for (Matrix* m : {&qk_, &kk_, &dqk_, &dkk_, &decay_, &mix_, &undo_, &dmix_, &dundo_})
      *m = carver.take(kChunk, kChunk);
    kt_ = carver.take(keys_, kChunk);
    ut_ = carver.take(values_, kChunk);
    flipped_ = carver.take(values_, keys_);
    slots_ = carver.take((1 + saved_chunks) * served_ * keys_, values_);
  }

  void select(const DeltaTensors& in, const DeltaTensors* grads, int64_t key_head) {
    in_ = in;
    if (grads) grads_ = *grads;
    key_head_ = key_head;
  }

  void forward(int64_t sequence, int64_t first, int64_t end) {
    read_states(0, in_.initial, sequence, first == end);
    for (row_ = first; row_ < end; row_ += kChunk) {
      load_chunk(end);
      for (int64_t i = 0; i < served_; ++i) {
        const Matrix before = row_ > first || in_.initial ? slot(0, i) : Matrix{};
        solve(head(i), before);
        write_outputs(head(i), before);
        if (row_ + kChunk < end || in_.final) advance(slot(0, i), before);
      }
    }
    write_states(in_.final, sequence);
  }

  // Slot 0 holds the state's gradient, and slot 1 + i the state before chunk i. `sums` has a row
  // of the gradients of a and dt_bias for each head.
  void backward(int64_t sequence, int64_t first, int64_t end, Matrix sums) {
    const int64_t chunks = ceil_div(end - first, kChunk);
    const auto before = [&](int64_t chunk, int64_t i) {
      return chunk || in_.initial ? slot(1 + chunk, i) : Matrix{};
    };
    if (chunks) read_states(1, in_.initial, sequence, false);
    for (int64_t chunk = 0; chunk + 1 < chunks; ++chunk) {
      row_ = first + chunk * kChunk;
      load_chunk(end);
      for (int64_t i = 0; i < served_; ++i) {
        solve(head(i), before(chunk, i));
        advance(slot(2 + chunk, i), before(chunk, i));
      }
    }
    read_states(0, grads_.final, sequence, first == end);
    for (int64_t chunk = chunks - 1; chunk >= 0; --chunk) {
      row_ = first + chunk * kChunk;
      load_chunk(end);
      for (Matrix m : {dqk_, dkk_, dq_, dk_}) std::fill_n(m[0], count_ * m.stride, 0.0f);
      for (int64_t i = 0; i < served_; ++i) {
        solve(head(i), before(chunk, i));
        retreat(i, before(chunk, i), chunk + 1 < chunks || grads_.final, sums[head(i)]);
      }
      write_key_gradients();
    }
    write_states(grads_.initial, sequence);
  }

 private:
  int64_t head(int64_t i) const {
    return shape_.tiled ? key_head_ + i * shape_.key_heads : key_head_ * served_ + i;
  }

  Matrix slot(int64_t index, int64_t i) const {
    return slots_.at((index * served_ + i) * keys_, 0);
  }

  Matrix stored(Matrix states, int64_t sequence, int64_t i) const {
    return {states[sequence] + head(i) * keys_ * values_, values_};
  }

  // A state of zeros is written out only for an empty sequence, where nothing else would set it.
  void read_states(int64_t index, Matrix states, int64_t sequence, bool empty) const {
    for (int64_t i = 0; i < served_; ++i) {
      if (states)
        pack(slot(index, i), stored(states, sequence, i), keys_, values_);
      else if (empty)
        std::fill_n(slot(index, i)[0], keys_ * slots_.stride, 0.0f);
    }
  }

  void write_states(Matrix states, int64_t sequence) const {
    for (int64_t i = 0; states && i < served_; ++i)
      unpack(stored(states, sequence, i), slot(0, i), keys_, values_);
  }

  void normalise(Matrix to, Matrix from, float* factors, float scale) const {
    pack(to, from.at(row_, key_head_ * keys_), count_, keys_);
    for (int64_t t = 0; t < count_; ++t) {
      factors[t] = scale / std::sqrt(dot(to[t], to[t], keys_) + kNormEps);
      scale_row(to[t], to[t], factors[t], keys_);
    }
  }

  void load_chunk(int64_t end) {
    count_ = std::min(kChunk, end - row_);
    normalise(q_, in_.q, q_factors_, q_scale_);
    normalise(k_, in_.k, k_factors_, 1);
    transpose(kt_, k_, count_, keys_);
    multiply(qk_, q_, kt_, {count_, count_, keys_, Triangle::kLowerResult});
    multiply(kk_, k_, kt_, {count_, count_, keys_, Triangle::kLowerResult});
  }

  // Each decay sums its own logarithms: a difference of running sums would lose the low bits.
  void load_gates(int64_t head) {
    const float bias = in_.dt_bias ? in_.dt_bias[0][head] : 0;
    for (int64_t t = 0; t < count_; ++t) {
      gates_.step[t] = in_.dt[row_ + t][head] + bias;
      gates_.write[t] = in_.beta[row_ + t][head];
    }
    for (int64_t at = 0; at < count_; at += kLanes) {
      store(gates_.slope + at, sigmoid(load(gates_.step + at)));
      store(gates_.step + at, softplus(load(gates_.step + at)));
      store(gates_.write + at, sigmoid(load(gates_.write + at)));
    }
    F32 logs[kChunk / kLanes] = {};
    float total = 0;
    for (int t = 0; t < count_; ++t) {
      const float log = gates_.step[t] * in_.a[0][head];
      gates_.from_start[t] = total += log;
      for (int at = 0; at < kChunk; at += kLanes) {
        const I32 s = lane_indices() + at;
        F32& sum = logs[at / kLanes];
        sum = s < t ? sum + log : F32{};
        const F32 decay = s <= t ? exp(sum) : F32{};
        store(decay_[t] + at, decay);
        store(mix_[t] + at, s <= t ? decay * load(qk_[t] + at) : F32{});
        store(undo_[t] + at, s < t ? -decay * load(kk_[t] + at) : F32{});
      }
    }
    for (int64_t at = 0; at < count_; at += kLanes)
      store(gates_.from_start + at, exp(load(gates_.from_start + at)));
  }

  const float* to_end() const { return decay_[count_ - 1]; }
  float whole() const { return gates_.from_start[count_ - 1]; }

  void scale_rows(Matrix to, Matrix from, const float* factors) const {
    for (int64_t t = 0; t < count_; ++t) scale_row(to[t], from[t], factors[t], values_);
  }

  // Finds e and u, a token at a time.
  void solve(int64_t head, Matrix before) {
    load_gates(head);
    pack(error_, in_.v.at(row_, head * values_), count_, values_);
    if (before) multiply(result_, k_, before, {count_, values_, keys_});
    for (int64_t t = 0; t < count_; ++t) {
      if (before) add_row(error_[t], result_[t], -gates_.from_start[t], values_);
      multiply(error_.at(t, 0), undo_.at(t, 0), u_, {1, values_, t}, error_.at(t, 0));
      scale_row(u_[t], error_[t], gates_.write[t], values_);
    }
  }

  void write_outputs(int64_t head, Matrix before) const {
    if (before) {
      multiply(result_, q_, before, {count_, values_, keys_});
      scale_rows(result_, result_, gates_.from_start);
    }
    multiply(result_, mix_, u_, {count_, values_, count_, Triangle::kLowerLeft},
             before ? result_ : Matrix{});
    unpack(in_.y.at(row_, head * values_), result_, count_, values_);
  }

  void advance(Matrix after, Matrix before) const {
    scale_rows(result_, u_, to_end());
    multiply(after, kt_, result_, {keys_, values_, count_}, before, whole());
  }

  // Adds factors * (left flipped_) to the gradient of q or k, and its part along x to `along`.
  void through_state(Matrix dx, Matrix x, Matrix left, const float* factors, float sign,
                     float* along) const {
    multiply(key_part_, left, flipped_, {count_, keys_, values_});
    for (int64_t t = 0; t < count_; ++t) {
      add_row(dx[t], key_part_[t], sign * factors[t], keys_);
      along[t] += sign * factors[t] * dot(key_part_[t], x[t], keys_);
    }
  }

  // One head's gradients in a chunk. Its state's gradient moves to the chunk's start.
  void retreat(int64_t i, Matrix before, bool followed, float* sums) {
    const int64_t column = head(i) * values_;
    const Matrix dstate = slot(0, i);
    pack(dy_, grads_.y.at(row_, column), count_, values_);
    if (followed) {
      multiply(du_, k_, dstate, {count_, values_, keys_});
      scale_rows(du_, du_, to_end());
    }
    multiply(du_, transposed(mix_), dy_, {count_, values_, count_, Triangle::kUpperLeft},
             followed ? du_ : Matrix{});
    for (int64_t t = count_ - 1; t >= 0; --t) {
      multiply(du_.at(t, 0), transposed(undo_.at(t + 1, t)), dv_.at(t + 1, 0),
               {1, values_, count_ - 1 - t}, du_.at(t, 0));
      scale_row(dv_[t], du_[t], gates_.write[t], values_);
      grads_.beta[row_ + t][head(i)] = dot(dv_[t], error_[t], values_) * (1 - gates_.write[t]);
    }
    unpack(grads_.v.at(row_, column), dv_, count_, values_);

    // The gradients of the logarithms of from_start and to_end.
    alignas(64) float dstart[kChunk] = {}, dend[kChunk] = {};
    if (before) {
      transpose(flipped_, before, keys_, values_);
      through_state(dq_, q_, dy_, gates_.from_start, 1, dstart);
      through_state(dk_, k_, dv_, gates_.from_start, -1, dstart);
      if (followed)
        dstart[count_ - 1] += whole() * dot(before[0], dstate[0], keys_ * slots_.stride);
    }
    if (followed) {
      transpose(flipped_, dstate, keys_, values_);
      through_state(dk_, k_, u_, to_end(), 1, dend);
    }
    transpose(ut_, u_, count_, values_);
    multiply(dmix_, dy_, ut_, {count_, count_, values_, Triangle::kLowerResult});
    multiply(dundo_, dv_, ut_, {count_, count_, values_, Triangle::kLowerResult});
    through_decays(head(i), dstart, dend, sums);

    if (!before) return;
    scale_rows(dy_, dy_, gates_.from_start);
    for (int64_t t = 0; t < count_; ++t) scale_row(dv_[t], dv_[t], -gates_.from_start[t], values_);
    multiply(dstate, transposed(q_), dy_, {keys_, values_, count_}, followed ? dstate : Matrix{},
             whole());
    multiply(dstate, kt_, dv_, {keys_, values_, count_}, dstate);
  }

  // Token t's decay takes part in every path from a token before t to t or a later one.
  void through_decays(int64_t head, const float* dstart, float* paths, float* sums) const {
    float from_state = 0;
    for (int t = count_ - 1; t >= 0; --t) {
      F32 crossing{};
      for (int at = 0; at <= t; at += kLanes) {
        const I32 s = lane_indices() + at;
        const F32 dmix = s <= t ? load(dmix_[t] + at) : F32{};
        const F32 dundo = s < t ? load(dundo_[t] + at) : F32{};
        add_to(dqk_[t] + at, dmix * load(decay_[t] + at));
        add_to(dkk_[t] + at, -dundo * load(decay_[t] + at));
        add_to(paths + at, fma(dmix, load(mix_[t] + at), dundo * load(undo_[t] + at)));
        crossing += s < t ? load(paths + at) : F32{};
      }
      from_state += dstart[t];
      const float dlog = reduce_sum(crossing) + from_state;
      sums[0] += dlog * gates_.step[t];
      sums[1] += grads_.dt[row_ + t][head] = dlog * in_.a[0][head] * gates_.slope[t];
    }
  }

  void write_key_gradients() const {
    const Product lower{count_, keys_, count_, Triangle::kLowerLeft};
    const Product upper{count_, keys_, count_, Triangle::kUpperLeft};
    multiply(dq_, dqk_, k_, lower, dq_);
    multiply(dk_, transposed(dqk_), q_, upper, dk_);
    multiply(dk_, dkk_, k_, lower, dk_);
    multiply(dk_, transposed(dkk_), k_, upper, dk_);
    through_norm(grads_.q, dq_, q_, q_factors_, q_scale_);
    through_norm(grads_.k, dk_, k_, k_factors_, 1);
  }

  void through_norm(Matrix to, Matrix dx, Matrix x, const float* factors, float scale) const {
    for (int64_t t = 0; t < count_; ++t) {
      add_row(dx[t], x[t], -dot(dx[t], x[t], keys_) / (scale * scale), keys_);
      scale_row(dx[t], dx[t], factors[t], keys_);
    }
    unpack(to.at(row_, key_head_ * keys_), dx, count_, keys_);
  }

  const GatedDeltaRuleShape& shape_;
  const int64_t keys_, values_, served_;
  const float q_scale_;
  DeltaTensors in_, grads_;
  int64_t key_head_ = 0, row_ = 0, count_ = 0;
  Gates gates_ = {};
  float q_factors_[kChunk], k_factors_[kChunk];
  Matrix q_, k_, dq_, dk_, key_part_, kt_, ut_, flipped_, slots_;
  Matrix error_, u_, dy_, du_, dv_, result_;
  // mix = D q k^T, and undo = -D k k^T below the diagonal.
  Matrix qk_, kk_, dqk_, dkk_, decay_, mix_, undo_, dmix_, dundo_;
};

}  // namespace

template <>
void gated_delta_rule<kIsa>(const GatedDeltaRuleShape& shape, const Offsets& offsets,
                            const DeltaTensors& in, const DeltaTensors* grads, const Team& team) {
  const std::vector<Span> spans = spans_of(offsets);
  const Scratch sums(grads ? spans.size() : 0, 2 * shape.heads);
  const auto task = [&](KeyHead& head, int64_t index) {
    head.select(in, grads, index % shape.key_heads);
    const int64_t span = index / shape.key_heads;
    for (int64_t s = spans[span].first; s < spans[span].end; ++s) {
      if (grads)
        head.backward(s, offsets[s], offsets[s + 1], {sums[span], 2});
      else
        head.forward(s, offsets[s], offsets[s + 1]);
    }
  };
  const int64_t saved_chunks = grads ? ceil_div(longest_sequence(offsets), kChunk) : 0;
  run_workers<KeyHead>(team, spans.size() * shape.key_heads, task, shape, saved_chunks);
  if (!grads) return;

  const Matrix total{sums[0], 2};
  sum_parts(total[0], sums.parts(), spans.size(), 2 * shape.heads);
  for (int64_t head = 0; head < shape.heads; ++head) {
    grads->a[0][head] = total[head][0];
    if (grads->dt_bias) grads->dt_bias[0][head] = total[head][1];
  }
}

}  // namespace unpad::train
