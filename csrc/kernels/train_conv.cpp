// Depthwise causal convolution. Channels lie across lanes and rows are walked in memory order; a
// task is a tile of rows and channels whose taps and sums stay in the first-level cache. Backward
// walks down the rows and keeps the last few gradients before the activation in a ring.
#include "kernels/train_parts.h"

namespace unpad::train {
using namespace simd;
using namespace simd::training;

namespace {

constexpr int64_t kRows = 256, kWidth = 512;
constexpr int kUnrolledTaps = 4;

class Tile {
 public:
  Tile(Carver& carver, const ConvShape& shape, const Offsets& offsets)
      : taps_(shape.taps),
        silu_(shape.silu),
        offsets_(offsets),
        weights_(carver.take(taps_ + 1, kWidth)),
        ring_(carver.take(taps_, kWidth)) {}

  // Row `lag` of the weights meets the token that far back. The last row is the bias.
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
          store_first(y[0] + at, silu_ ? silu(sum) : sum, width_ - at);
        }
      });
    }
  }

  // `sums` is laid out like the weights.
  void backward(const ConvTensors& in, const ConvTensors& grads, int64_t first, int64_t end,
                Matrix sums) const {
    for (int64_t row = std::min(end + taps_ - 1, offsets_.back()) - 1; row >= first; --row) {
      const Matrix x = in.x.at(row, column_), dy = grads.y.at(row, column_);
      const Matrix dx = grads.x.at(row, column_);
      const int64_t* stop = next_start(row);
      const int64_t slot = row % taps_;
      const bool own = row < end;
      with_taps(row + 1 - stop[-1], [&, *this](auto taps) {
        for (int64_t at = 0; at < width_; at += kLanes) {
          prefetch(x[-1 - taps_] + at);
          prefetch(dy[-2] + at);
          prefetch(dx[-2] + at);
          F32 dsum = load_first(dy[0] + at, width_ - at);
          if (silu_) {
            const F32 sum = convolve(x, at, taps);
            dsum *= silu_slope(sum, sigmoid(sum));
          }
          store(ring_[slot] + at, dsum);
          if (!own) continue;
          add_to(sums[taps_] + at, dsum);
          for (int64_t lag = 0; lag < taps; ++lag)
            add_to(sums[lag] + at, dsum * load_first(x[-lag] + at, width_ - at));
        }
      });
      if (!own) continue;
      with_taps(*stop - row, [&, *this](auto taps) {
        for (int64_t at = 0; at < width_; at += kLanes) {
          F32 sum{};
          for (int64_t lag = 0; lag < taps; ++lag) {
            const int64_t later = slot + lag < taps_ ? slot + lag : slot + lag - taps_;
            sum = fma(load(weights_[lag] + at), load(ring_[later] + at), sum);
          }
          store_first(dx[0] + at, sum, width_ - at);
        }
      });
    }
  }

 private:
  const int64_t* next_start(int64_t row) const {
    return std::upper_bound(offsets_.data(), &offsets_.back(), row);
  }

  // Calls body with the number of taps that stay inside the sequence: a constant, when it is usual.
  template <class Body>
  UNPAD_INLINE void with_taps(int64_t reach, const Body& body) const {
    const int64_t taps = std::min(reach, taps_);
    if (taps == kUnrolledTaps) return body(std::integral_constant<int, kUnrolledTaps>{});
    body(taps);
  }

  UNPAD_INLINE F32 convolve(Matrix x, int64_t at, auto taps) const {
    F32 sum = load(weights_[taps_] + at);
    for (int64_t lag = 0; lag < taps; ++lag)
      sum = fma(load(weights_[lag] + at), load_first(x[-lag] + at, width_ - at), sum);
    return sum;
  }

  const int64_t taps_;
  const bool silu_;
  const Offsets& offsets_;
  const Matrix weights_, ring_;
  int64_t column_ = 0, width_ = 0;
};

}  // namespace

template <>
void causal_conv<kIsa>(const ConvShape& shape, const Offsets& offsets, const ConvTensors& in,
                       const ConvTensors* grads, const Team& team) {
  const int64_t tokens = offsets.back(), bands = ceil_div(tokens, kRows);
  const int64_t blocks = ceil_div(shape.channels, kWidth), block_sums = (shape.taps + 1) * kWidth;
  const Scratch sums(grads ? bands + 1 : 0, blocks * block_sums);
  const auto task = [&](Tile& tile, int64_t index) {
    const int64_t band = index / blocks, block = index % blocks;
    const int64_t first = band * kRows, end = std::min(first + kRows, tokens);
    tile.select(in, block * kWidth, std::min(kWidth, shape.channels - block * kWidth));
    if (!grads) return tile.forward(in, first, end);
    tile.backward(in, *grads, first, end, {sums[band] + block * block_sums, kWidth});
  };
  run_workers<Tile>(team, bands * blocks, task, shape, offsets);
  if (!grads) return;

  sum_parts(sums[bands], sums.parts(), bands, blocks * block_sums);
  for (int64_t channel = 0; channel < shape.channels; ++channel) {
    const Matrix total{sums[bands] + channel / kWidth * block_sums + channel % kWidth, kWidth};
    for (int64_t lag = 0; lag < shape.taps; ++lag)
      grads->weight[channel][shape.taps - 1 - lag] = *total[lag];
    if (grads->bias) grads->bias[0][channel] = *total[shape.taps];
  }
}

}  // namespace unpad::train
