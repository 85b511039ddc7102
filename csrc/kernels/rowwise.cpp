#include "kernels/rowwise.h"

#include <cmath>

#include "kernels/activations.h"

namespace unpad {
using namespace simd;

namespace {

constexpr int kChains = 4;

// The sum of term(each vector of x), in several chains, since one would wait for each add.
template <class Term>
float sum_of(const float* x, int size, const Term& term) {
  F32 sums[kChains]{};
  for (int i = 0; i < size; i += kChains * kLanes) {
    UNPAD_UNROLL
    for (int chain = 0; chain < kChains; ++chain) sums[chain] += term(load(x + i + chain * kLanes));
  }
  return reduce_sum(sums[0] + sums[1] + (sums[2] + sums[3]));
}

// Encoders have two of these in each layer, which no projection can fuse.
void layer_norm_of_whole_vectors(const Norm& norm, const float* x, int width, float* out) {
  const float mean = sum_of(x, width, [](F32 x) { return x; }) / width;
  const float squares = sum_of(x, width, [=](F32 x) { return (x - mean) * (x - mean); });
  const float scale = 1 / std::sqrt(squares / width + norm.eps);
  const float *weight = norm.weight, *bias = norm.bias;
  for (int i = 0; i < width; i += kLanes)
    store(out + i, fma((load(x + i) - mean) * scale, load(weight + i), load(bias + i)));
}

}  // namespace

template <>
void norm_row<kIsa>(const Norm& norm, const float* x, int width, float* out) {
  const int size = norm.group;
  if (norm.subtract_mean && norm.bias && size == width && width % (kChains * kLanes) == 0)
    return layer_norm_of_whole_vectors(norm, x, width, out);
  for (int start = 0; start < width; start += size) {
    const float* group = x + start;
    float mean = 0;
    if (norm.subtract_mean) {
      F32 sum{};
      for (int i = 0; i < size; i += kLanes) sum += load_partial(group + i, size - i);
      mean = reduce_sum(sum) / size;
    }
    F32 squares{};
    for (int i = 0; i < size; i += kLanes) {
      const F32 deviation = load_partial(group + i, size - i, mean) - mean;
      squares = fma(deviation, deviation, squares);
    }
    const float scale = 1 / std::sqrt(reduce_sum(squares) / size + norm.eps);
    for (int i = 0; i < size; i += kLanes) {
      F32 y = (load_partial(group + i, size - i) - mean) * scale;
      y *= load_partial(norm.weight + start + i, size - i);
      if (norm.bias) y += load_partial(norm.bias + start + i, size - i);
      store_partial(out + start + i, y, size - i);
    }
  }
}

template <>
void rotate_heads<kIsa>(const Rope& op, ThreadPool& pool) {
  const int width = op.out.width, count = op.angles.width / 2;
  const int step = op.interleaved ? 2 : 1, partner = op.interleaved ? 1 : count;
  for_each_row(pool, op.out.count, width, [&](int row, int) {
    std::memmove(op.out[row], op.x[row], width * sizeof(float));
    const float *cos = op.angles[row], *sin = cos + count;
    for (int start = op.start; start < width; start += op.head_size) {
      float* pair = op.out[row] + start;
      for (int i = 0; i < count; ++i, pair += step) {
        const float low = pair[0], high = pair[partner];
        pair[0] = low * cos[i] - high * sin[i], pair[partner] = high * cos[i] + low * sin[i];
      }
    }
  });
}

template <>
void elementwise<kIsa>(const Elementwise& op, ThreadPool& pool) {
  const int width = op.out.width;
  for_each_row(pool, op.out.count, width, [&](int row, int) {
    for (int i = 0; i < width; i += kLanes) {
      // An input of width 1 is broadcast.
      const F32 x = op.x.width == 1 ? splat(op.x[row][0]) : load_partial(op.x[row] + i, width - i);
      F32 y = activate(op.activation, x * op.factor);
      if (op.times.data) y *= load_partial(op.times[row] + i, width - i);
      if (op.plus.data) y += load_partial(op.plus[row] + i, width - i);
      store_partial(op.out[row] + i, y, width - i);
    }
  });
}

}  // namespace unpad
