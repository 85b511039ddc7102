// What the training kernels share: scratch memory, the division of work, and small matrix steps.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels/train_ops.h"
#include "runtime/check.h"
#include "runtime/memory.h"
#include "simd/math.h"

namespace unpad::UNPAD_SIMD::training {

using train::Matrix;
using train::Offsets;

constexpr float kLog2E = 1.44269504f, kLn2 = 0.693147181f;

// 2^x, exactly 1 at 0. A third cheaper than exp: the scans spend most of their time here.
UNPAD_INLINE F32 exp2(F32 x) {
#ifdef UNPAD_TARGET_AVX512
  const F32 r = _mm512_maskz_reduce_ps(-1, x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  x = min(splat(128.0f), max(splat(-127.0f), x));
  const F32 magic = splat(12582912.0f + 127), shifted = x + magic;
  const F32 r = x - (shifted - magic);
#endif
  F32 series = fma(splat(1.32647272e-3f), r, splat(9.67151264e-3f));
  series = fma(series, r, splat(5.55073374e-2f));
  series = fma(series, r, splat(2.40222421e-1f));
  series = fma(series, r, splat(6.93146978e-1f));
  series = fma(series, r, splat(1.0f));
#ifdef UNPAD_TARGET_AVX512
  return _mm512_maskz_scalef_ps(-1, series, x - r);
#else
  return series * (F32)((U32)shifted << 23);
#endif
}

// The derivative of silu at x, given sigmoid(x).
UNPAD_INLINE F32 silu_slope(F32 x, F32 sigmoid) {
  return fma(x * sigmoid, 1.0f - sigmoid, sigmoid);
}

// Lanes of an optional row; zeros without it.
UNPAD_INLINE F32 load_optional(Matrix row, int64_t column, int64_t count) {
  return row ? load_first(row[0] + column, count) : F32{};
}

UNPAD_INLINE void add_to(float* to, F32 x) { store(to, load(to) + x); }

UNPAD_INLINE void prefetch(const float* line) { __builtin_prefetch(line, 0, 2); }

// Swaps the lanes of `low` that have the bit Distance with the lanes of `high` that lack it.
template <int Distance, int... Lane>
UNPAD_INLINE void swap_lanes(F32& low, F32& high, std::integer_sequence<int, Lane...>) {
  const F32 a = low, b = high;
  low = __builtin_shufflevector(a, b, (Lane & Distance ? kLanes + Lane - Distance : Lane)...);
  high = __builtin_shufflevector(a, b, (Lane & Distance ? kLanes + Lane : Lane + Distance)...);
}

// Lane i is the sum of the lanes of vectors[i], which are overwritten.
template <int Distance = kLanes / 2>
UNPAD_INLINE F32 sum_each(F32* vectors) {
  if constexpr (Distance > 0) {
    UNPAD_UNROLL
    for (int i = 0; i < Distance; ++i) {
      F32 low = vectors[i], high = vectors[i + Distance];
      swap_lanes<Distance>(low, high, std::make_integer_sequence<int, kLanes>{});
      vectors[i] = low + high;
    }
    return sum_each<Distance / 2>(vectors);
  }
  return vectors[0];
}

// Zeroed floats in equal parts, one for each thread or task. Untouched parts cost nothing.
class Scratch {
 public:
  Scratch(int64_t parts, int64_t floats)
      : stride_(round_up(floats, 16)), memory_(bytes(parts, stride_)) {}

  float* operator[](int64_t part) const { return (float*)memory_.data() + part * stride_; }
  Matrix parts() const { return {(*this)[0], stride_}; }

 private:
  static int64_t bytes(int64_t parts, int64_t floats) {
    require(4.0 * parts * floats < 0x1p46, "the shapes need too much scratch memory");
    return 4 * parts * floats;
  }

  const int64_t stride_;
  const Memory memory_;
};

// Cuts a thread's scratch into matrices whose rows hold whole vectors. Without a base it only
// measures, so a kernel lists its buffers once.
class Carver {
 public:
  explicit Carver(float* base = nullptr) : base_(base) {}

  Matrix take(int64_t rows, int64_t columns) {
    const Matrix matrix{base_ ? base_ + used_ : nullptr, round_up(columns, kLanes)};
    used_ += round_up(rows * matrix.stride, 16);
    return matrix;
  }
  int64_t used() const { return used_; }

 private:
  float* const base_;
  int64_t used_ = 0;
};

// Calls body(Worker&, task) for each task. A Worker is built from a Carver and the arguments.
template <class Worker, class Body, class... Arguments>
void run_workers(const Team& team, int64_t tasks, const Body& body, const Arguments&... arguments) {
  Carver measure;
  [[maybe_unused]] const Worker measured(measure, arguments...);
  const Scratch scratch(team.threads(), measure.used());
  team.run(tasks, [&](int64_t task, int thread) {
    Carver carver(scratch[thread]);
    Worker worker(carver, arguments...);
    body(worker, task);
  });
}

// Runs of whole sequences, long enough to be worth a task's partial sums. The longest come first.
struct Span {
  int64_t first, end, tokens;
};
std::vector<Span> spans_of(const Offsets& offsets);
int64_t longest_sequence(const Offsets& offsets);

// to[i] = the sum of parts[p][i] over `count` parts, in order.
void sum_parts(float* to, Matrix parts, int64_t count, int64_t width);

// Copies rows into scratch, with zeros to the end of their last vector; and back.
void pack(Matrix to, Matrix from, int64_t rows, int64_t columns);
void unpack(Matrix to, Matrix from, int64_t rows, int64_t columns);

// to[c][r] = from[r][c]. With `pad`, rows of `to` get zeros to the end of their last vector.
void transpose(Matrix to, Matrix from, int64_t rows, int64_t columns, bool pad = true);

// The left side of a product. Its elements are broadcast, so any strides will do.
struct Left {
  Left(Matrix matrix) : data(matrix.data), row_stride(matrix.stride), depth_stride(1) {}
  const float* data;
  int64_t row_stride, depth_stride;
};
inline Left transposed(Left left) {
  std::swap(left.row_stride, left.depth_stride);
  return left;
}

// A square side that is zero above or below its diagonal, or a result whose lower half is enough.
enum class Triangle { kNone, kLowerLeft, kUpperLeft, kLowerResult };

struct Product {
  int64_t rows, columns, depth;
  Triangle triangle = Triangle::kNone;
};

// to = left * right + keep * base. Rows of `to`, `right` and `base` hold whole vectors.
void multiply(Matrix to, Left left, Matrix right, Product, Matrix base = {}, float keep = 1);

}  // namespace unpad::UNPAD_SIMD::training
