// Mamba's scan. Channels lie across lanes, so b and c are broadcast and the output needs no sum
// over lanes. A task is a block of channels in a span of sequences. It takes a chunk of tokens at
// a time, and runs a few states of one vector of channels through it in registers.
//
// Backward first runs a sequence forward, noting the state at each chunk's start. It then takes the
// chunks in reverse: recomputes one, with its decays in the first-level cache, and walks back.
#include "kernels/train_parts.h"

namespace unpad::train {
using namespace simd;
using namespace simd::training;

namespace {

constexpr int64_t kWidth = 128, kChunk = 16;
constexpr int kStates = 4;
constexpr int kSums = 2 * kStates;  // for each token, the gradients of these states' b, then c
static_assert(kChunk * kSums % kLanes == 0);

// A chunk's values for one vector of channels.
struct Column {
  F32 step[kChunk], input[kChunk], y[kChunk];  // input = step * x
  F32 dy[kChunk], dinput[kChunk], dexponent[kChunk];
};

// A task's share of the gradients. Rows of `parameters`: a, by state; then skip and dt_bias.
// `projections` has kSums floats for each token, in a row for each kStates states.
struct Sums {
  Matrix parameters, projections;
};

class Block {
 public:
  Block(Carver& carver, const SelectiveScanShape& shape, int64_t saved_chunks)
      : size_(shape.state),
        padded_(round_up(size_, kStates)),
        softplus_(shape.softplus),
        columns_((Column*)carver.take(kWidth / kLanes, sizeof(Column) / 4).data),
        rates_(carver.take(padded_, kWidth)),
        state_(carver.take(padded_, kWidth)),
        b_(carver.take(kChunk, padded_)),
        c_(carver.take(kChunk, padded_)),
        starts_(carver.take(saved_chunks * padded_, kWidth)) {}

  void select(const ScanTensors& in, const ScanTensors* grads, int64_t column, int64_t width) {
    const auto narrow = [&](ScanTensors all) {
      for (Matrix* part : {&all.x, &all.dt, &all.skip, &all.dt_bias, &all.gate, &all.y})
        *part = part->at(0, column);
      for (Matrix* part : {&all.initial, &all.final}) *part = part->at(0, column * size_);
      return all;
    };
    in_ = narrow(in);
    if (grads) grads_ = narrow(*grads);
    width_ = width;
    transpose(rates_, in.a.at(column, 0), width, size_);
    for (int64_t n = 0; n < size_; ++n)
      for (int64_t at = 0; at < width; at += kLanes)
        store(rates_[n] + at, load(rates_[n] + at) * kLog2E);
  }

  void forward(int64_t sequence, int64_t first, int64_t end) {
    read_state(state_, in_.initial, sequence);
    for (int64_t row = first; row < end; row += kChunk) {
      const int64_t count = std::min(kChunk, end - row);
      prepare(row, count);
      advance<true>(state_, state_, row, count);
      write_outputs(row, count);
    }
    write_state(in_.final, sequence);
  }

  void backward(int64_t sequence, int64_t first, int64_t end, Sums sums) {
    const int64_t chunks = ceil_div(end - first, kChunk);
    const auto start = [&](int64_t chunk) { return starts_.at(chunk * padded_, 0); };
    if (chunks) read_state(start(0), in_.initial, sequence);
    for (int64_t chunk = 0; chunk + 1 < chunks; ++chunk) {
      prepare(first + chunk * kChunk, kChunk);
      advance<false>(start(chunk + 1), start(chunk), first + chunk * kChunk, kChunk);
    }
    read_state(state_, grads_.final, sequence);  // from here on, the state's gradient
    for (int64_t chunk = chunks - 1; chunk >= 0; --chunk) {
      const int64_t row = first + chunk * kChunk, count = std::min(kChunk, end - row);
      prepare(row, count);
      prepare_gradients(row, count);
      for (int64_t n = 0; n < padded_; n += kStates) retreat(start(chunk), n, row, count, sums);
      write_gradients(row, count, sums.parameters);
    }
    write_state(grads_.initial, sequence);
  }

 private:
  void read_state(Matrix to, Matrix states, int64_t sequence) const {
    std::fill_n(to[0], padded_ * kWidth, 0.0f);
    if (states) transpose(to, {states[sequence], size_}, width_, size_);
  }

  void write_state(Matrix states, int64_t sequence) const {
    if (states) transpose({states[sequence], size_}, state_, size_, width_, false);
  }

  // Calls body(column, token, row of the tensors, first channel, channels left).
  template <class Body>
  UNPAD_INLINE void for_each(int64_t row, int64_t count, const Body& body) const {
    Column* const columns = columns_;
    for (int64_t at = 0, width = width_; at < width; at += kLanes) {
      Column& column = columns[at / kLanes];
      if (width - at >= kLanes)
        for (int64_t t = 0; t < count; ++t) body(column, t, row + t, at, kLanes);
      else
        for (int64_t t = 0; t < count; ++t) body(column, t, row + t, at, width - at);
    }
  }

  void prepare(int64_t first, int64_t count) const {
    pack(b_, in_.b.at(first, 0), count, size_);
    pack(c_, in_.c.at(first, 0), count, size_);
    const ScanTensors in = in_;
    const bool soft = softplus_;
    for_each(first, count, [&](Column& column, auto t, auto row, auto at, auto left) {
      const F32 dt = load_first(in.dt[row] + at, left) + load_optional(in.dt_bias, at, left);
      const F32 step = soft ? softplus(dt) : dt, x = load_first(in.x[row] + at, left);
      column.step[t] = step;
      column.input[t] = step * x;
      column.y[t] = load_optional(in.skip, at, left) * x;
    });
  }

  // Rows are too far apart for the hardware to prefetch, so each pass over a chunk fetches the
  // next chunk of one tensor while it computes.
  Matrix ahead(Matrix tensor, int64_t row) const { return (tensor ? tensor : in_.x).at(row, 0); }

  template <bool Output>
  void advance(Matrix to, Matrix from, int64_t row, int64_t count) const {
    const Matrix tensors[] = {in_.x, in_.dt, Output ? in_.gate : in_.x, Output ? in_.y : in_.x};
    for (int64_t at = 0; at < width_; at += kLanes) {
      Column& column = columns_[at / kLanes];
      for (int64_t n = 0; n < padded_; n += kStates) {
        const Matrix next = ahead(tensors[n / kStates % 4], row + kChunk).at(0, at);
        const Matrix b = b_.at(0, n), c = c_.at(0, n);
        F32 state[kStates], rate[kStates];
        UNPAD_UNROLL
        for (int i = 0; i < kStates; ++i)
          state[i] = load(from[n + i] + at), rate[i] = load(rates_[n + i] + at);
        for (int64_t t = 0; t < count; ++t) {
          prefetch(next[t]);
          F32 y = column.y[t];
          UNPAD_UNROLL
          for (int i = 0; i < kStates; ++i) {
            state[i] = fma(exp2(column.step[t] * rate[i]), state[i], column.input[t] * b[t][i]);
            if (Output) y = fma(state[i], splat(c[t][i]), y);
          }
          if (Output) column.y[t] = y;
        }
        UNPAD_UNROLL
        for (int i = 0; i < kStates; ++i) store(to[n + i] + at, state[i]);
      }
    }
  }

  void write_outputs(int64_t first, int64_t count) const {
    const ScanTensors in = in_;
    for_each(first, count, [&](Column& column, auto t, auto row, auto at, auto left) {
      const F32 y = column.y[t];
      store_first(in.y[row] + at, in.gate ? y * silu(load_first(in.gate[row] + at, left)) : y,
                  left);
    });
  }

  void prepare_gradients(int64_t first, int64_t count) const {
    const Matrix gate = in_.gate, upstream = grads_.y;
    for_each(first, count, [&](Column& column, auto t, auto row, auto at, auto left) {
      const F32 dy = load_first(upstream[row] + at, left);
      column.dy[t] = gate ? dy * silu(load_first(gate[row] + at, left)) : dy;
      column.dinput[t] = column.dexponent[t] = F32{};
    });
  }

  // Takes the gradient of states n to n + kStates back through the chunk.
  void retreat(Matrix start, int64_t n, int64_t row, int64_t count, Sums sums) const {
    F32 projections[kChunk][kSums] = {}, decays[kChunk][kStates], kept[kChunk][kStates];
    const Matrix inputs[] = {in_.x, in_.dt, in_.gate, grads_.y};
    const Matrix outputs[] = {grads_.x, grads_.dt, grads_.gate, grads_.x};
    const Matrix b = b_.at(0, n), c = c_.at(0, n);
    for (int64_t at = 0; at < width_; at += kLanes) {
      Column& column = columns_[at / kLanes];
      const Matrix next = ahead(inputs[n / kStates % 4], row - kChunk).at(0, at);
      const Matrix written = ahead(outputs[n / kStates % 4], row).at(0, at);
      F32 state[kStates], rate[kStates], drate[kStates] = {};
      UNPAD_UNROLL
      for (int i = 0; i < kStates; ++i)
        state[i] = load(start[n + i] + at), rate[i] = load(rates_[n + i] + at);
      for (int64_t t = 0; t < count; ++t) {
        prefetch(next[t]);
        const F32 step = column.step[t], input = column.input[t], dy = column.dy[t];
        F32 y = column.y[t];
        UNPAD_UNROLL
        for (int i = 0; i < kStates; ++i) {
          decays[t][i] = exp2(step * rate[i]);
          kept[t][i] = decays[t][i] * state[i];
          state[i] = fma(input, splat(b[t][i]), kept[t][i]);
          y = fma(state[i], splat(c[t][i]), y);
          projections[t][kStates + i] = fma(dy, state[i], projections[t][kStates + i]);
        }
        column.y[t] = y;
      }

      F32 dstate[kStates];
      UNPAD_UNROLL
      for (int i = 0; i < kStates; ++i) dstate[i] = load(state_[n + i] + at);
      for (int64_t t = count - 1; t >= 0; --t) {
        prefetch(written[t]);
        const F32 step = column.step[t], input = column.input[t], dy = column.dy[t];
        F32 dinput = column.dinput[t], dexponent = column.dexponent[t];
        UNPAD_UNROLL
        for (int i = 0; i < kStates; ++i) {
          dstate[i] = fma(dy, splat(c[t][i]), dstate[i]);
          dinput = fma(dstate[i], splat(b[t][i]), dinput);
          projections[t][i] = fma(dstate[i], input, projections[t][i]);
          const F32 dlog_decay = dstate[i] * kept[t][i];
          dexponent = fma(dlog_decay, rate[i], dexponent);
          drate[i] = fma(dlog_decay, step, drate[i]);
          dstate[i] *= decays[t][i];
        }
        column.dinput[t] = dinput, column.dexponent[t] = dexponent;
      }
      UNPAD_UNROLL
      for (int i = 0; i < kStates; ++i) {
        store(state_[n + i] + at, dstate[i]);
        add_to(sums.parameters[n + i] + at, drate[i]);
      }
    }
    float* const to = sums.projections[n / kStates] + row * kSums;
    for (int64_t at = 0; at < count * kSums; at += kLanes)
      store_first(to + at, sum_each((F32*)projections + at), count * kSums - at);
  }

  void write_gradients(int64_t first, int64_t count, Matrix parameters) const {
    const ScanTensors in = in_, grads = grads_;
    const bool soft = softplus_;
    F32 chunk_sums[2][kWidth / kLanes] = {};
    for_each(first, count, [&](Column& column, auto t, auto row, auto at, auto left) {
      const F32 x = load_first(in.x[row] + at, left), dy = column.dy[t];
      const F32 dx = fma(column.dinput[t], column.step[t], dy * load_optional(in.skip, at, left));
      F32 ddt = fma(column.dinput[t], x, column.dexponent[t] * kLn2);
      if (soft)
        ddt *= sigmoid(load_first(in.dt[row] + at, left) + load_optional(in.dt_bias, at, left));
      if (in.gate) {
        const F32 gate = load_first(in.gate[row] + at, left);
        const F32 dsilu = load_first(grads.y[row] + at, left) * column.y[t];
        store_first(grads.gate[row] + at, dsilu * silu_slope(gate, sigmoid(gate)), left);
      }
      store_first(grads.x[row] + at, dx, left);
      store_first(grads.dt[row] + at, ddt, left);
      chunk_sums[0][at / kLanes] += dy * x;
      chunk_sums[1][at / kLanes] += ddt;
    });
    for (int part = 0; part < 2; ++part)
      for (int64_t at = 0; at < width_; at += kLanes)
        add_to(parameters[padded_ + part] + at, chunk_sums[part][at / kLanes]);
  }

  const int64_t size_, padded_;  // states past the size are zeros throughout
  const bool softplus_;
  Column* const columns_;
  const Matrix rates_, state_, b_, c_, starts_;  // rates are a / ln 2
  ScanTensors in_, grads_;
  int64_t width_ = 0;
};

}  // namespace

template <>
void selective_scan<kIsa>(const SelectiveScanShape& shape, const Offsets& offsets,
                          const ScanTensors& in, const ScanTensors* grads, const Team& team) {
  const std::vector<Span> spans = spans_of(offsets);
  const int64_t blocks = ceil_div(shape.channels, kWidth), tasks = spans.size() * blocks;
  const int64_t tokens = offsets.back(), padded = round_up(shape.state, kStates);
  const int64_t passes = padded / kStates;
  const Scratch parameters(grads ? tasks : 0, (padded + 2) * kWidth);
  const Scratch projections(grads ? blocks * passes : 0, tokens * kSums);
  const auto width = [&](int64_t block) {
    return std::min(kWidth, shape.channels - block * kWidth);
  };

  const auto task = [&](Block& block, int64_t index) {
    const Span span = spans[index / blocks];
    block.select(in, grads, index % blocks * kWidth, width(index % blocks));
    for (int64_t s = span.first; s < span.end; ++s) {
      if (grads)
        block.backward(
            s, offsets[s], offsets[s + 1],
            {{parameters[index], kWidth}, projections.parts().at(index % blocks * passes, 0)});
      else
        block.forward(s, offsets[s], offsets[s + 1]);
    }
  };
  const int64_t saved_chunks = grads ? ceil_div(longest_sequence(offsets), kChunk) : 0;
  run_workers<Block>(team, tasks, task, shape, saved_chunks);
  if (!grads) return;

  team.run(blocks, [&](int64_t block, int) {
    const Matrix total{parameters[block], kWidth};
    const int64_t column = block * kWidth;
    sum_parts(total[0], {total[0], blocks * parameters.parts().stride}, spans.size(),
              (padded + 2) * kWidth);
    transpose(grads->a.at(column, 0), total, shape.state, width(block), false);
    if (grads->skip) unpack(grads->skip.at(0, column), total.at(padded, 0), 1, width(block));
    if (grads->dt_bias)
      unpack(grads->dt_bias.at(0, column), total.at(padded + 1, 0), 1, width(block));
  });
  team.run(passes, [&](int64_t pass, int) {
    const Matrix total{projections[pass], kSums};
    const int64_t n = pass * kStates, count = std::min<int64_t>(kStates, shape.state - n);
    sum_parts(total[0], {total[0], passes * projections.parts().stride}, blocks, tokens * kSums);
    for (int64_t row = 0; row < tokens; ++row) {
      for (int64_t i = 0; i < count; ++i)
        grads->b[row][n + i] = total[row][i], grads->c[row][n + i] = total[row][kStates + i];
    }
  });
}

}  // namespace unpad::train
