// Depthwise causal convolution. Channels map to lanes. A task is a tile of rows and channels whose
// weights and accumulators stay in L1. Backward visits the rows last to first, and keeps the last
// `taps` pre-activation gradients in a circular buffer.
#include "kernels/train_common.h"

namespace unpad::train {
using namespace simd;
using namespace simd::training;

namespace {

constexpr int64_t kRows = 256, kWidth = 512;
constexpr int kUnrolledTaps = 4;

class ConvWorker {
 public:
  ConvWorker(ScratchAllocator& allocator, const ConvShape& shape, const Offsets& offsets)
      : taps_(shape.taps),
        silu_(shape.silu),
        offsets_(offsets),
        weights_(allocator.allocate(taps_ + 1, kWidth)),
        recent_dsums_(allocator.allocate(taps_, kWidth)) {}

  // Row `lag` of weights_ multiplies the input `lag` tokens earlier. The last row is the bias.
  void select(const ConvTensors& in, int64_t column, int64_t width) {
    column_ = column, width_ = width;
    std::fill_n(weights_[0], (taps_ + 1) * kWidth, 0.0f);
    for (int64_t at = 0; at < width; ++at) {
      for (int64_t lag = 0; lag < taps_; ++lag)
        weights_[lag][at] = in.weight[column + at][taps_ - 1 - lag];
      if (in.bias) weights_[taps_][at] = in.bias[0][column + at];
    }
  }

  void forward(const ConvTensors& in, int64_t first, int64_t end) const {
    for (int64_t row = first; row < end; ++row) {
      const Matrix x = in.x.at(row, column_), y = in.y.at(row, column_);
      with_taps(row + 1 - *(next_start(row) - 1), [&, *this](auto taps) {
        for (int64_t at = 0; at < width_; at += kLanes) {
          prefetch(x[2] + at);
          prefetch(y[2] + at);
          const F32 sum = convolve(x, at, taps);
          store_partial(y[0] + at, silu_ ? silu(sum) : sum, width_ - at);
        }
      });
    }
  }

  // `sums` accumulates the weight and bias gradients, in the layout of weights_.
  void backward(const ConvTensors& in, const ConvTensors& grads, int64_t first, int64_t end,
                Matrix sums) const {
    for (int64_t row = std::min(end + taps_ - 1, offsets_.back()) - 1; row >= first; --row) {
      const Matrix x = in.x.at(row, column_), dy = grads.y.at(row, column_);
      const Matrix dx = grads.x.at(row, column_);
      const int64_t* stop = next_start(row);
      const int64_t slot = row % taps_;
      const bool in_tile = row < end;
      with_taps(row + 1 - stop[-1], [&, *this](auto taps) {
        for (int64_t at = 0; at < width_; at += kLanes) {
          prefetch(x[-1 - taps_] + at);
          prefetch(dy[-2] + at);
          prefetch(dx[-2] + at);
          F32 dsum = load_partial(dy[0] + at, width_ - at);
          if (silu_) {
            const F32 sum = convolve(x, at, taps);
            dsum *= silu_derivative(sum, sigmoid(sum));
          }
          store(recent_dsums_[slot] + at, dsum);
          if (!in_tile) continue;
          add_to(sums[taps_] + at, dsum);
          for (int64_t lag = 0; lag < taps; ++lag)
            add_to(sums[lag] + at, dsum * load_partial(x[-lag] + at, width_ - at));
        }
      });
      if (!in_tile) continue;
      with_taps(*stop - row, [&, *this](auto taps) {
        for (int64_t at = 0; at < width_; at += kLanes) {
          F32 sum{};
          for (int64_t lag = 0; lag < taps; ++lag) {
            const int64_t later = slot + lag < taps_ ? slot + lag : slot + lag - taps_;
            sum = fma(load(weights_[lag] + at), load(recent_dsums_[later] + at), sum);
          }
          store_partial(dx[0] + at, sum, width_ - at);
        }
      });
    }
  }

 private:
  const int64_t* next_start(int64_t row) const {
    return std::upper_bound(offsets_.data(), &offsets_.back(), row);
  }

  // Calls body with the number of taps inside the sequence, as a constant in the common case of 4.
  template <class Body>
  UNPAD_INLINE void with_taps(int64_t available, const Body& body) const {
    const int64_t taps = std::min(available, taps_);
    if (taps == kUnrolledTaps) return body(std::integral_constant<int, kUnrolledTaps>{});
    body(taps);
  }

  UNPAD_INLINE F32 convolve(Matrix x, int64_t at, auto taps) const {
    F32 sum = load(weights_[taps_] + at);
    for (int64_t lag = 0; lag < taps; ++lag)
      sum = fma(load(weights_[lag] + at), load_partial(x[-lag] + at, width_ - at), sum);
    return sum;
  }

  const int64_t taps_;
  const bool silu_;
  const Offsets& offsets_;
  const Matrix weights_, recent_dsums_;
  int64_t column_ = 0, width_ = 0;
};

}  // namespace

template <>
void causal_conv<kIsa>(const ConvShape& shape, const Offsets& offsets, const ConvTensors& in,
                       const ConvTensors* grads, const OmpPool& pool) {
  const int64_t tokens = offsets.back(), row_blocks = ceil_div(tokens, kRows);
  const int64_t blocks = ceil_div(shape.channels, kWidth), block_sums = (shape.taps + 1) * kWidth;
  const Scratch sums(grads ? row_blocks + 1 : 0, blocks * block_sums);
  const auto task = [&](ConvWorker& worker, int64_t index) {
    const int64_t row_block = index / blocks, block = index % blocks;
    const int64_t first = row_block * kRows, end = std::min(first + kRows, tokens);
    worker.select(in, block * kWidth, std::min(kWidth, shape.channels - block * kWidth));
    if (!grads) return worker.forward(in, first, end);
    worker.backward(in, *grads, first, end, {sums[row_block] + block * block_sums, kWidth});
  };
  run_workers<ConvWorker>(pool, row_blocks * blocks, task, shape, offsets);
  if (!grads) return;

  sum_partials(sums[row_blocks], sums.parts(), row_blocks, blocks * block_sums);
  for (int64_t channel = 0; channel < shape.channels; ++channel) {
    const Matrix total{sums[row_blocks] + channel / kWidth * block_sums + channel % kWidth, kWidth};
    for (int64_t lag = 0; lag < shape.taps; ++lag)
      grads->weight[channel][shape.taps - 1 - lag] = *total[lag];
    if (grads->bias) grads->bias[0][channel] = *total[shape.taps];
  }
}

}  // namespace unpad::train
