// Mamba's selective scan. Channels map to lanes, so B and C are broadcast and the output needs no
// horizontal sum. A task is a block of channels of one sequence group. For each chunk of tokens, it
// keeps kStates state rows of one vector of channels in registers.
//
// Backward first runs the sequence forward, saving the state at the start of each chunk. Then it
// visits the chunks in reverse, recomputing each one with its decays in L1 before backpropagating.
#include "kernels/train_common.h"

namespace unpad::train {
using namespace simd;
using namespace simd::training;

namespace {

constexpr int64_t kWidth = 128, kChunk = 16;
constexpr int kStates = 4;
constexpr int kBcGrads = 2 * kStates;  // for each token, the gradients of these states' b, then c
static_assert(kChunk * kBcGrads % kLanes == 0);

// One chunk's intermediates for one vector of channels.
struct ChunkValues {
  F32 delta[kChunk], delta_x[kChunk], y[kChunk];  // delta_x = delta * x
  F32 dy[kChunk], ddelta_x[kChunk], dexponent[kChunk];
};

// One task's partial gradients. `parameters` has a row of dA per state, then dskip and ddt_bias.
// `dbc` has a row per kStates states, with kBcGrads floats per token.
struct PartialGrads {
  Matrix parameters, dbc;
};

class ScanWorker {
 public:
  ScanWorker(ScratchAllocator& allocator, const SelectiveScanShape& shape, int64_t depths,
             int64_t saved_chunks)
      : state_size_(shape.state),
        padded_state_size_(round_up(state_size_, kStates)),
        softplus_(shape.softplus),
        values_((ChunkValues*)allocator.allocate(kWidth / kLanes, sizeof(ChunkValues) / 4).data),
        decay_rates_(allocator.allocate(padded_state_size_, kWidth)),
        path_states_(allocator.allocate(depths * padded_state_size_, kWidth)),
        b_(allocator.allocate(kChunk, padded_state_size_)),
        c_(allocator.allocate(kChunk, padded_state_size_)),
        chunk_states_(allocator.allocate(saved_chunks * padded_state_size_, kWidth)) {}

  void select(const ScanTensors& in, const ScanTensors* grads, int64_t column, int64_t width) {
    const auto narrow = [&](ScanTensors all) {
      for (Matrix* part : {&all.x, &all.dt, &all.skip, &all.dt_bias, &all.gate, &all.y})
        *part = part->at(0, column);
      for (Matrix* part : {&all.initial, &all.final}) *part = part->at(0, column * state_size_);
      return all;
    };
    in_ = narrow(in);
    if (grads) grads_ = narrow(*grads);
    width_ = width;
    transpose(decay_rates_, in.a.at(column, 0), width, state_size_);
    for (int64_t n = 0; n < state_size_; ++n)
      for (int64_t at = 0; at < width; at += kLanes)
        store(decay_rates_[n] + at, load(decay_rates_[n] + at) * kLog2E);
  }

  void forward(const Segment& segment) {
    state_ = at_depth(segment.depth);
    if (segment.parent < 0) read_state(state_, in_.initial, segment.index);
    for (int64_t row = segment.start; row < segment.end; row += kChunk) {
      const int64_t count = std::min(kChunk, segment.end - row);
      const bool from_parent = row == segment.start && segment.parent >= 0;
      prepare(row, count);
      forward_chunk<true>(state_, at_depth(segment.depth - from_parent), row, count);
      write_outputs(row, count);
    }
    write_state(in_.final, segment.index);
  }

  // A parent also saves its final state, where each child finds it as the state before chunk 0.
  void save_states(const Segment& segment) {
    const int64_t chunks = ceil_div(segment.length(), kChunk);
    if (chunks && segment.parent < 0) read_state(saved(0), in_.initial, segment.index);
    for (int64_t chunk = 0; chunk + !segment.has_children < chunks; ++chunk) {
      const int64_t row = segment.start + chunk * kChunk;
      const int64_t count = std::min(kChunk, segment.end - row);
      prepare(row, count);
      forward_chunk<false>(saved(chunk + 1), saved(chunk), row, count);
    }
    saved_chunks_ += chunks;
  }

  void backward(const Segment& segment, PartialGrads sums) {
    const int64_t chunks = ceil_div(segment.length(), kChunk);
    saved_chunks_ -= chunks;
    state_ = at_depth(segment.depth);
    if (!segment.has_children) read_state(state_, grads_.final, segment.index);
    for (int64_t chunk = chunks - 1; chunk >= 0; --chunk) {
      const int64_t row = segment.start + chunk * kChunk;
      const int64_t count = std::min(kChunk, segment.end - row);
      prepare(row, count);
      prepare_gradients(row, count);
      for (int64_t n = 0; n < padded_state_size_; n += kStates)
        backward_chunk(saved(chunk), n, row, count, sums);
      write_gradients(row, count, sums.parameters);
    }
    write_state(grads_.initial, segment.index);
    if (segment.parent >= 0)
      pass_to_parent(segment, at_depth(segment.depth - 1)[0], state_[0],
                     padded_state_size_ * kWidth);
  }

 private:
  // A segment's running state, or in backward that state's gradient.
  Matrix at_depth(int64_t depth) const { return path_states_.at(depth * padded_state_size_, 0); }

  // The state before a chunk of the segment that follows the saved ones.
  Matrix saved(int64_t chunk) const {
    return chunk_states_.at((saved_chunks_ + chunk) * padded_state_size_, 0);
  }

  void read_state(Matrix to, Matrix states, int64_t sequence) const {
    std::fill_n(to[0], padded_state_size_ * kWidth, 0.0f);
    if (states) transpose(to, {states[sequence], state_size_}, width_, state_size_);
  }

  void write_state(Matrix states, int64_t sequence) const {
    if (states) transpose({states[sequence], state_size_}, state_, state_size_, width_, false);
  }

  // Calls body(values, token in the chunk, tensor row, first channel, channels remaining).
  template <class Body>
  UNPAD_INLINE void for_each(int64_t row, int64_t count, const Body& body) const {
    ChunkValues* const all_values = values_;
    for (int64_t at = 0, width = width_; at < width; at += kLanes) {
      ChunkValues& values = all_values[at / kLanes];
      if (width - at >= kLanes)
        for (int64_t t = 0; t < count; ++t) body(values, t, row + t, at, kLanes);
      else
        for (int64_t t = 0; t < count; ++t) body(values, t, row + t, at, width - at);
    }
  }

  void prepare(int64_t first, int64_t count) const {
    pack(b_, in_.b.at(first, 0), count, state_size_);
    pack(c_, in_.c.at(first, 0), count, state_size_);
    const ScanTensors in = in_;
    const bool use_softplus = softplus_;
    for_each(first, count, [&](ChunkValues& values, auto t, auto row, auto at, auto remaining) {
      const F32 dt =
          load_partial(in.dt[row] + at, remaining) + load_optional(in.dt_bias, at, remaining);
      const F32 delta = use_softplus ? softplus(dt) : dt;
      const F32 x = load_partial(in.x[row] + at, remaining);
      values.delta[t] = delta;
      values.delta_x[t] = delta * x;
      values.y[t] = load_optional(in.skip, at, remaining) * x;
    });
  }

  // Rows are too far apart for the hardware prefetcher, so each pass over a chunk prefetches the
  // next chunk of one tensor. An absent tensor is replaced by x.
  Matrix prefetch_target(Matrix tensor, int64_t row) const {
    return (tensor ? tensor : in_.x).at(row, 0);
  }

  template <bool Output>
  void forward_chunk(Matrix to, Matrix from, int64_t row, int64_t count) const {
    const Matrix tensors[] = {in_.x, in_.dt, Output ? in_.gate : in_.x, Output ? in_.y : in_.x};
    for (int64_t at = 0; at < width_; at += kLanes) {
      ChunkValues& values = values_[at / kLanes];
      for (int64_t n = 0; n < padded_state_size_; n += kStates) {
        const Matrix next = prefetch_target(tensors[n / kStates % 4], row + kChunk).at(0, at);
        const Matrix b = b_.at(0, n), c = c_.at(0, n);
        F32 state[kStates], rate[kStates];
        UNPAD_UNROLL
        for (int i = 0; i < kStates; ++i)
          state[i] = load(from[n + i] + at), rate[i] = load(decay_rates_[n + i] + at);
        for (int64_t t = 0; t < count; ++t) {
          prefetch(next[t]);
          F32 y = values.y[t];
          UNPAD_UNROLL
          for (int i = 0; i < kStates; ++i) {
            state[i] = fma(exp2(values.delta[t] * rate[i]), state[i], values.delta_x[t] * b[t][i]);
            if (Output) y = fma(state[i], splat(c[t][i]), y);
          }
          if (Output) values.y[t] = y;
        }
        UNPAD_UNROLL
        for (int i = 0; i < kStates; ++i) store(to[n + i] + at, state[i]);
      }
    }
  }

  void write_outputs(int64_t first, int64_t count) const {
    const ScanTensors in = in_;
    for_each(first, count, [&](ChunkValues& values, auto t, auto row, auto at, auto remaining) {
      const F32 y = values.y[t];
      store_partial(in.y[row] + at,
                    in.gate ? y * silu(load_partial(in.gate[row] + at, remaining)) : y, remaining);
    });
  }

  void prepare_gradients(int64_t first, int64_t count) const {
    const Matrix gate = in_.gate, upstream = grads_.y;
    for_each(first, count, [&](ChunkValues& values, auto t, auto row, auto at, auto remaining) {
      const F32 dy = load_partial(upstream[row] + at, remaining);
      values.dy[t] = gate ? dy * silu(load_partial(gate[row] + at, remaining)) : dy;
      values.ddelta_x[t] = values.dexponent[t] = F32{};
    });
  }

  // Backpropagates states [n, n + kStates) through one chunk.
  void backward_chunk(Matrix start, int64_t n, int64_t row, int64_t count,
                      PartialGrads sums) const {
    F32 dbc[kChunk][kBcGrads] = {}, decays[kChunk][kStates], decayed[kChunk][kStates];
    const Matrix inputs[] = {in_.x, in_.dt, in_.gate, grads_.y};
    const Matrix outputs[] = {grads_.x, grads_.dt, grads_.gate, grads_.x};
    const Matrix b = b_.at(0, n), c = c_.at(0, n);
    for (int64_t at = 0; at < width_; at += kLanes) {
      ChunkValues& values = values_[at / kLanes];
      const Matrix next = prefetch_target(inputs[n / kStates % 4], row - kChunk).at(0, at);
      const Matrix written = prefetch_target(outputs[n / kStates % 4], row).at(0, at);
      F32 state[kStates], rate[kStates], drate[kStates] = {};
      UNPAD_UNROLL
      for (int i = 0; i < kStates; ++i)
        state[i] = load(start[n + i] + at), rate[i] = load(decay_rates_[n + i] + at);
      for (int64_t t = 0; t < count; ++t) {
        prefetch(next[t]);
        const F32 delta = values.delta[t], delta_x = values.delta_x[t], dy = values.dy[t];
        F32 y = values.y[t];
        UNPAD_UNROLL
        for (int i = 0; i < kStates; ++i) {
          decays[t][i] = exp2(delta * rate[i]);
          decayed[t][i] = decays[t][i] * state[i];
          state[i] = fma(delta_x, splat(b[t][i]), decayed[t][i]);
          y = fma(state[i], splat(c[t][i]), y);
          dbc[t][kStates + i] = fma(dy, state[i], dbc[t][kStates + i]);
        }
        values.y[t] = y;
      }

      F32 dstate[kStates];
      UNPAD_UNROLL
      for (int i = 0; i < kStates; ++i) dstate[i] = load(state_[n + i] + at);
      for (int64_t t = count - 1; t >= 0; --t) {
        prefetch(written[t]);
        const F32 delta = values.delta[t], delta_x = values.delta_x[t], dy = values.dy[t];
        F32 ddelta_x = values.ddelta_x[t], dexponent = values.dexponent[t];
        UNPAD_UNROLL
        for (int i = 0; i < kStates; ++i) {
          dstate[i] = fma(dy, splat(c[t][i]), dstate[i]);
          ddelta_x = fma(dstate[i], splat(b[t][i]), ddelta_x);
          dbc[t][i] = fma(dstate[i], delta_x, dbc[t][i]);
          const F32 dlog_decay = dstate[i] * decayed[t][i];
          dexponent = fma(dlog_decay, rate[i], dexponent);
          drate[i] = fma(dlog_decay, delta, drate[i]);
          dstate[i] *= decays[t][i];
        }
        values.ddelta_x[t] = ddelta_x, values.dexponent[t] = dexponent;
      }
      UNPAD_UNROLL
      for (int i = 0; i < kStates; ++i) {
        store(state_[n + i] + at, dstate[i]);
        add_to(sums.parameters[n + i] + at, drate[i]);
      }
    }
    float* const to = sums.dbc[n / kStates] + row * kBcGrads;
    for (int64_t at = 0; at < count * kBcGrads; at += kLanes)
      store_partial(to + at, reduce_sum_each((F32*)dbc + at), count * kBcGrads - at);
  }

  void write_gradients(int64_t first, int64_t count, Matrix parameters) const {
    const ScanTensors in = in_, grads = grads_;
    const bool use_softplus = softplus_;
    F32 chunk_sums[2][kWidth / kLanes] = {};
    for_each(first, count, [&](ChunkValues& values, auto t, auto row, auto at, auto remaining) {
      const F32 x = load_partial(in.x[row] + at, remaining), dy = values.dy[t];
      const F32 dx =
          fma(values.ddelta_x[t], values.delta[t], dy * load_optional(in.skip, at, remaining));
      F32 ddt = fma(values.ddelta_x[t], x, values.dexponent[t] * kLn2);
      if (use_softplus)
        ddt *= sigmoid(load_partial(in.dt[row] + at, remaining) +
                       load_optional(in.dt_bias, at, remaining));
      if (in.gate) {
        const F32 gate = load_partial(in.gate[row] + at, remaining);
        const F32 dsilu = load_partial(grads.y[row] + at, remaining) * values.y[t];
        store_partial(grads.gate[row] + at, dsilu * silu_derivative(gate, sigmoid(gate)),
                      remaining);
      }
      store_partial(grads.x[row] + at, dx, remaining);
      store_partial(grads.dt[row] + at, ddt, remaining);
      chunk_sums[0][at / kLanes] += dy * x;
      chunk_sums[1][at / kLanes] += ddt;
    });
    for (int part = 0; part < 2; ++part)
      for (int64_t at = 0; at < width_; at += kLanes)
        add_to(parameters[padded_state_size_ + part] + at, chunk_sums[part][at / kLanes]);
  }

  const int64_t state_size_, padded_state_size_;  // the padding states stay zero
  const bool softplus_;
  ChunkValues* const values_;
  const Matrix decay_rates_, path_states_, b_, c_, chunk_states_;  // decay_rates_ = A / ln 2
  Matrix state_;
  ScanTensors in_, grads_;
  int64_t width_ = 0, saved_chunks_ = 0;
};

}  // namespace

template <>
void selective_scan<kIsa>(const SelectiveScanShape& shape, const Forest& forest,
                          const ScanTensors& in, const ScanTensors* grads, const OmpPool& pool) {
  const std::vector<SequenceGroup> sequence_groups = group_sequences(forest);
  const int64_t blocks = ceil_div(shape.channels, kWidth), tasks = sequence_groups.size() * blocks;
  const int64_t tokens = forest.tokens, padded = round_up(shape.state, kStates);
  const int64_t passes = padded / kStates;
  const Scratch parameters(grads ? tasks : 0, (padded + 2) * kWidth);
  const Scratch dbc(grads ? blocks * passes : 0, tokens * kBcGrads);
  const auto width = [&](int64_t block) {
    return std::min(kWidth, shape.channels - block * kWidth);
  };

  const auto task = [&](ScanWorker& worker, int64_t index) {
    worker.select(in, grads, index % blocks * kWidth, width(index % blocks));
    PartialGrads sums;
    if (grads) sums = {{parameters[index], kWidth}, dbc.parts().at(index % blocks * passes, 0)};
    scan_group(worker, forest, sequence_groups[index / blocks], grads ? &sums : nullptr);
  };
  const int64_t saved_chunks = grads ? longest_path(forest, kChunk) : 0;
  run_workers<ScanWorker>(pool, tasks, task, shape, deepest_path(forest), saved_chunks);
  if (!grads) return;

  pool.run(blocks, [&](int64_t block, int) {
    const Matrix total{parameters[block], kWidth};
    const int64_t column = block * kWidth;
    sum_partials(total[0], {total[0], blocks * parameters.parts().stride}, sequence_groups.size(),
                 (padded + 2) * kWidth);
    transpose(grads->a.at(column, 0), total, shape.state, width(block), false);
    if (grads->skip) unpack(grads->skip.at(0, column), total.at(padded, 0), 1, width(block));
    if (grads->dt_bias)
      unpack(grads->dt_bias.at(0, column), total.at(padded + 1, 0), 1, width(block));
  });
  pool.run(passes, [&](int64_t pass, int) {
    const Matrix total{dbc[pass], kBcGrads};
    const int64_t n = pass * kStates, count = std::min<int64_t>(kStates, shape.state - n);
    sum_partials(total[0], {total[0], passes * dbc.parts().stride}, blocks, tokens * kBcGrads);
    for (int64_t row = 0; row < tokens; ++row) {
      for (int64_t i = 0; i < count; ++i)
        grads->b[row][n + i] = total[row][i], grads->c[row][n + i] = total[row][kStates + i];
    }
  });
}

}  // namespace unpad::train
