// Depthwise causal convolution. Channels map to lanes. A task is a tile of rows and channels whose
// weights and accumulators stay in L1. Backward visits the rows last to first, and keeps the last
// `taps` pre-activation gradients in a circular buffer.
//
// In a forest, a child's first rows gather their earlier inputs from its ancestors. A second pass
// of backward adds those rows' gradients to the ancestors', child by child.
#include "kernels/train_common.h"

namespace unpad::train {
using namespace simd;
using namespace simd::training;

namespace {

constexpr int64_t kRows = 256, kWidth = 512;
constexpr int kUnrolledTaps = 4;

class ConvWorker {
 public:
  ConvWorker(ScratchAllocator& allocator, const ConvShape& shape, const Forest& forest)
      : taps_(shape.taps),
        silu_(shape.silu),
        forest_(forest),
        weights_(allocator.allocate(taps_ + 1, kWidth)),
        recent_dsums_(allocator.allocate(taps_, kWidth)),
        gathered_(allocator.allocate(taps_, kWidth)) {}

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
      const Segment& segment = segment_of(row);
      const Matrix x = inputs(in, segment, row), y = in.y.at(row, column_);
      with_taps(reach(segment, row), [&, *this](auto taps) {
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
    for (int64_t row = std::min(end + taps_ - 1, forest_.tokens) - 1; row >= first; --row) {
      const Segment& segment = segment_of(row);
      const Matrix x = inputs(in, segment, row), dy = grads.y.at(row, column_);
      const Matrix dx = grads.x.at(row, column_);
      const int64_t slot = row % taps_;
      const bool in_tile = row < end;
      with_taps(reach(segment, row), [&, *this](auto taps) {
        for (int64_t at = 0; at < width_; at += kLanes) {
          prefetch(x[-1 - taps_] + at);
          prefetch(dy[-2] + at);
          prefetch(dx[-2] + at);
          const F32 dsum = sum_gradient(x, dy, at, taps);
          store(recent_dsums_[slot] + at, dsum);
          if (!in_tile) continue;
          add_to(sums[taps_] + at, dsum);
          for (int64_t lag = 0; lag < taps; ++lag)
            add_to(sums[lag] + at, dsum * load_partial(x[-lag] + at, width_ - at));
        }
      });
      if (!in_tile) continue;
      with_taps(segment.end - row, [&, *this](auto taps) {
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

  void backward_to_ancestors(const ConvTensors& in, const ConvTensors& grads,
                             const Segment& child) const {
    for (int64_t row = child.start; row < std::min(child.start + taps_ - 1, child.end); ++row) {
      const Matrix x = inputs(in, child, row), dy = grads.y.at(row, column_);
      const int64_t taps = reach(child, row);
      for (int64_t at = 0; at < width_; at += kLanes)
        store(recent_dsums_[0] + at, sum_gradient(x, dy, at, taps));
      for (int64_t lag = row + 1 - child.start; lag < taps; ++lag) {
        float* const dx = grads.x[earlier_row(child, row, lag)] + column_;
        for (int64_t at = 0; at < width_; at += kLanes) {
          const F32 sum = fma(load(weights_[lag] + at), load(recent_dsums_[0] + at),
                              load_partial(dx + at, width_ - at));
          store_partial(dx + at, sum, width_ - at);
        }
      }
    }
  }

 private:
  const Segment& segment_of(int64_t row) const {
    return *std::partition_point(forest_.segments.begin(), forest_.segments.end(),
                                 [row](const Segment& segment) { return segment.end <= row; });
  }

  // The number of the row's taps that fall inside its sequence.
  int64_t reach(const Segment& segment, int64_t row) const {
    return std::min(segment.position + row + 1 - segment.start, taps_);
  }

  int64_t earlier_row(const Segment& segment, int64_t row, int64_t lag) const {
    const int64_t position = segment.position + row - segment.start - lag;
    const Segment* owner = &segment;
    while (owner->position > position) owner = &forest_.segments[owner->parent];
    return owner->start + position - owner->position;
  }

  // A matrix whose row -lag is the input `lag` tokens before `row`.
  Matrix inputs(const ConvTensors& in, const Segment& segment, int64_t row) const {
    const int64_t taps = reach(segment, row);
    if (row + 1 - taps >= segment.start) return in.x.at(row, column_);
    const Matrix x = gathered_.at(taps_ - 1, 0);
    for (int64_t lag = 0; lag < taps; ++lag)
      pack(x.at(-lag, 0), in.x.at(earlier_row(segment, row, lag), column_), 1, width_);
    return x;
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

  UNPAD_INLINE F32 sum_gradient(Matrix x, Matrix dy, int64_t at, auto taps) const {
    const F32 dsum = load_partial(dy[0] + at, width_ - at);
    if (!silu_) return dsum;
    const F32 sum = convolve(x, at, taps);
    return dsum * silu_derivative(sum, sigmoid(sum));
  }

  const int64_t taps_;
  const bool silu_;
  const Forest& forest_;
  const Matrix weights_, recent_dsums_, gathered_;
  int64_t column_ = 0, width_ = 0;
};

}  // namespace

template <>
void causal_conv<kIsa>(const ConvShape& shape, const Forest& forest, const ConvTensors& in,
                       const ConvTensors* grads, const OmpPool& pool) {
  const int64_t tokens = forest.tokens, row_blocks = ceil_div(tokens, kRows);
  const int64_t blocks = ceil_div(shape.channels, kWidth), block_sums = (shape.taps + 1) * kWidth;
  const Scratch sums(grads ? row_blocks + 1 : 0, blocks * block_sums);
  const auto select = [&](ConvWorker& worker, int64_t block) {
    worker.select(in, block * kWidth, std::min(kWidth, shape.channels - block * kWidth));
  };
  const auto task = [&](ConvWorker& worker, int64_t index) {
    const int64_t row_block = index / blocks, block = index % blocks;
    const int64_t first = row_block * kRows, end = std::min(first + kRows, tokens);
    select(worker, block);
    if (!grads) return worker.forward(in, first, end);
    worker.backward(in, *grads, first, end, {sums[row_block] + block * block_sums, kWidth});
  };
  run_workers<ConvWorker>(pool, row_blocks * blocks, task, shape, forest);
  if (!grads) return;

  const auto to_ancestors = [&](ConvWorker& worker, int64_t block) {
    select(worker, block);
    for (const Segment& segment : forest.segments)
      if (segment.parent >= 0) worker.backward_to_ancestors(in, *grads, segment);
  };
  if (deepest_path(forest) > 1) run_workers<ConvWorker>(pool, blocks, to_ancestors, shape, forest);

  sum_partials(sums[row_blocks], sums.parts(), row_blocks, blocks * block_sums);
  for (int64_t channel = 0; channel < shape.channels; ++channel) {
    const Matrix total{sums[row_blocks] + channel / kWidth * block_sums + channel % kWidth, kWidth};
    for (int64_t lag = 0; lag < shape.taps; ++lag)
      grads->weight[channel][shape.taps - 1 - lag] = *total[lag];
    if (grads->bias) grads->bias[0][channel] = *total[shape.taps];
  }
}

}  // namespace unpad::train
