// RMSNorm of x * silu(gate), per group of columns. Forward reads each row once and saves nothing;
// backward recomputes the gated values.
#include <cmath>

#include "kernels/train_common.h"

namespace unpad::train {
using namespace simd;
using namespace simd::training;

namespace {

constexpr int64_t kRows = 64;

class NormWorker {
 public:
  NormWorker(ScratchAllocator& allocator, const NormShape& shape)
      : width_(shape.group),
        eps_(shape.eps),
        gated_(allocator.allocate(1, width_).data),
        sigmoids_(allocator.allocate(1, width_).data) {}

  // Each matrix of `in` points at the group's first column in the current row.
  void forward(const NormTensors in) const {
    const float scale = apply_gate(in);
    for (int64_t at = 0; at < width_; at += kLanes) {
      prefetch(in.x[1] + at);
      prefetch(in.gate[1] + at);
      const F32 weight = load_partial(in.weight[0] + at, width_ - at);
      store_partial(in.y[0] + at, load(gated_ + at) * scale * weight, width_ - at);
    }
  }

  // Adds to the weight's gradient.
  void backward(const NormTensors in, const NormTensors grads) const {
    const float scale = apply_gate(in);
    F32 dy_dot_normed{};
    for (int64_t at = 0; at < width_; at += kLanes) {
      const int64_t count = width_ - at;
      const F32 dweight = load_partial(grads.y[0] + at, count) * load(gated_ + at) * scale;
      dy_dot_normed = fma(dweight, load_partial(in.weight[0] + at, count), dy_dot_normed);
      store_partial(grads.weight[0] + at, load_partial(grads.weight[0] + at, count) + dweight,
                    count);
    }
    const F32 correction = broadcast_sum(dy_dot_normed) * (-scale / width_);
    for (int64_t at = 0; at < width_; at += kLanes) {
      prefetch(in.x[1] + at);
      prefetch(in.gate[1] + at);
      prefetch(grads.y[1] + at);
      const int64_t count = width_ - at;
      const F32 dy = load_partial(grads.y[0] + at, count) * load_partial(in.weight[0] + at, count);
      const F32 dgated = fma(load(gated_ + at), correction, dy) * scale;
      const F32 gate = load_partial(in.gate[0] + at, count), sigmoid_gate = load(sigmoids_ + at);
      const F32 x = load_partial(in.x[0] + at, count);
      store_partial(grads.x[0] + at, dgated * gate * sigmoid_gate, count);
      store_partial(grads.gate[0] + at, dgated * x * silu_derivative(gate, sigmoid_gate), count);
    }
  }

 private:
  // Returns the reciprocal of the root mean square.
  UNPAD_INLINE float apply_gate(const NormTensors& in) const {
    F32 squares{};
    for (int64_t at = 0; at < width_; at += kLanes) {
      const F32 gate = load_partial(in.gate[0] + at, width_ - at), sigmoid_gate = sigmoid(gate);
      const F32 gated = load_partial(in.x[0] + at, width_ - at) * gate * sigmoid_gate;
      store(sigmoids_ + at, sigmoid_gate);
      store(gated_ + at, gated);
      squares = fma(gated, gated, squares);
    }
    return 1 / std::sqrt(reduce_sum(squares) / width_ + eps_);
  }

  const int64_t width_;
  const float eps_;
  float *const gated_, *const sigmoids_;
};

NormTensors slice_at(const NormTensors& all, Matrix weight, int64_t row, int64_t column) {
  return {all.x.at(row, column), all.gate.at(row, column), weight.at(0, column),
          all.y.at(row, column)};
}

}  // namespace

template <>
void gated_norm<kIsa>(const NormShape& shape, const NormTensors& in, const NormTensors* grads,
                      const OmpPool& pool) {
  const int64_t row_blocks = ceil_div(shape.tokens, kRows);
  const Scratch sums(grads ? row_blocks : 0, shape.channels);
  const auto task = [&](NormWorker& worker, int64_t row_block) {
    for (int64_t row = row_block * kRows; row < std::min((row_block + 1) * kRows, shape.tokens);
         ++row) {
      for (int64_t column = 0; column < shape.channels; column += shape.group) {
        const NormTensors slice = slice_at(in, in.weight, row, column);
        if (grads)
          worker.backward(slice, slice_at(*grads, {sums[row_block]}, row, column));
        else
          worker.forward(slice);
      }
    }
  };
  run_workers<NormWorker>(pool, row_blocks, task, shape);
  if (grads) sum_partials(grads->weight[0], sums.parts(), row_blocks, shape.channels);
}

}  // namespace unpad::train
