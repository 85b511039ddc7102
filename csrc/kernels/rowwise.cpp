#include "kernels/rowwise.h"

#include <cmath>

#include "kernels/activations.h"

namespace unpad {
using namespace simd;

template <>
void norm_row<kIsa>(const Norm& norm, const float* x, int width, float* out) {
  const int size = norm.group;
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
