// RMS norm of x * silu(gate), in groups of columns. A row is read once; backward recomputes it.
#include <cmath>

#include "kernels/train_parts.h"

namespace unpad::train {
using namespace simd;
using namespace simd::training;

namespace {

constexpr int64_t kRows = 64;

class Group {
 public:
  Group(Carver& carver, const NormShape& shape)
      : width_(shape.group),
        eps_(shape.eps),
        gated_(carver.take(1, width_).data),
        sigmoids_(carver.take(1, width_).data) {}

  // Each matrix starts at the group's first column in the row.
  void forward(const NormTensors in) const {
    const float scale = apply_gate(in);
    for (int64_t at = 0; at < width_; at += kLanes) {
      prefetch(in.x[1] + at);
      prefetch(in.gate[1] + at);
      const F32 weight = load_first(in.weight[0] + at, width_ - at);
      store_first(in.y[0] + at, load(gated_ + at) * scale * weight, width_ - at);
    }
  }

  // Adds to the weight's gradient.
  void backward(const NormTensors in, const NormTensors grads) const {
    const float scale = apply_gate(in);
    F32 along{};
    for (int64_t at = 0; at < width_; at += kLanes) {
      const int64_t count = width_ - at;
      const F32 dweight = load_first(grads.y[0] + at, count) * load(gated_ + at) * scale;
      along = fma(dweight, load_first(in.weight[0] + at, count), along);
      store_first(grads.weight[0] + at, load_first(grads.weight[0] + at, count) + dweight, count);
    }
    const F32 pull = spread_sum(along) * (-scale / width_);
    for (int64_t at = 0; at < width_; at += kLanes) {
      prefetch(in.x[1] + at);
      prefetch(in.gate[1] + at);
      prefetch(grads.y[1] + at);
      const int64_t count = width_ - at;
      const F32 dy = load_first(grads.y[0] + at, count) * load_first(in.weight[0] + at, count);
      const F32 dgated = fma(load(gated_ + at), pull, dy) * scale;
      const F32 gate = load_first(in.gate[0] + at, count), open = load(sigmoids_ + at);
      const F32 x = load_first(in.x[0] + at, count);
      store_first(grads.x[0] + at, dgated * gate * open, count);
      store_first(grads.gate[0] + at, dgated * x * silu_slope(gate, open), count);
    }
  }

 private:
  // Returns the reciprocal of the root mean square.
  UNPAD_INLINE float apply_gate(const NormTensors& in) const {
    F32 squares{};
    for (int64_t at = 0; at < width_; at += kLanes) {
      const F32 gate = load_first(in.gate[0] + at, width_ - at), open = sigmoid(gate);
      const F32 gated = load_first(in.x[0] + at, width_ - at) * gate * open;
      store(sigmoids_ + at, open);
      store(gated_ + at, gated);
      squares = fma(gated, gated, squares);
    }
    return 1 / std::sqrt(reduce_sum(squares) / width_ + eps_);
  }

  const int64_t width_;
  const float eps_;
  float *const gated_, *const sigmoids_;
};

NormTensors corner(const NormTensors& all, Matrix weight, int64_t row, int64_t column) {
  return {all.x.at(row, column), all.gate.at(row, column), weight.at(0, column),
          all.y.at(row, column)};
}

}  // namespace

template <>
void gated_norm<kIsa>(const NormShape& shape, const NormTensors& in, const NormTensors* grads,
                      const Team& team) {
  const int64_t bands = ceil_div(shape.tokens, kRows);
  const Scratch sums(grads ? bands : 0, shape.channels);
  const auto task = [&](Group& group, int64_t band) {
    for (int64_t row = band * kRows; row < std::min((band + 1) * kRows, shape.tokens); ++row) {
      for (int64_t column = 0; column < shape.channels; column += shape.group) {
        const NormTensors here = corner(in, in.weight, row, column);
        if (grads)
          group.backward(here, corner(*grads, {sums[band]}, row, column));
        else
          group.forward(here);
      }
    }
  };
  run_workers<Group>(team, bands, task, shape);
  if (grads) sum_parts(grads->weight[0], sums.parts(), bands, shape.channels);
}

}  // namespace unpad::train
