#include "kernels/rowwise.h"

#include <cmath>

#include "kernels/functions.h"

namespace unpad {
using namespace simd;

template <>
void norm_row<kIsa>(const Norm& norm, const float* x, int width, float* out) {
  const int size = norm.group;
  for (int start = 0; start < width; start += size) {
    const float* group = x + start;
    float mean = 0;
    if (norm.centred) {
      F32 sum{};
      for (int i = 0; i < size; i += kLanes) sum += load_first(group + i, size - i);
      mean = reduce_sum(sum) / size;
    }
    F32 squares{};
    for (int i = 0; i < size; i += kLanes) {
      const F32 deviation = load_first(group + i, size - i, mean) - mean;
      squares = fma(deviation, deviation, squares);
    }
    const float scale = 1 / std::sqrt(reduce_sum(squares) / size + norm.eps);
    for (int i = 0; i < size; i += kLanes) {
      F32 y = (load_first(group + i, size - i) - mean) * scale;
      y *= load_first(norm.weight + start + i, size - i);
      if (norm.bias) y += load_first(norm.bias + start + i, size - i);
      store_first(out + start + i, y, size - i);
    }
  }
}

template <>
void elementwise<kIsa>(const Elementwise& op, ThreadPool& pool) {
  const int width = op.out.width;
  for_each_row(pool, op.out.count, width, [&](int row, int) {
    for (int i = 0; i < width; i += kLanes) {
      // One column stands for the whole row.
      const F32 x = op.x.width == 1 ? splat(op.x[row][0]) : load_first(op.x[row] + i, width - i);
      F32 y = apply(op.function, x * op.factor);
      if (op.times.data) y *= load_first(op.times[row] + i, width - i);
      if (op.plus.data) y += load_first(op.plus[row] + i, width - i);
      store_first(op.out[row] + i, y, width - i);
    }
  });
}

}  // namespace unpad
