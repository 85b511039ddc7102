// Shared by the training kernels: scratch memory, task splitting, packing and a small GEMM.
//
// Kernels pack their operands into scratch matrices whose rows are zero-padded to whole vectors, so
// the inner loops have no tails.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels/train_ops.h"
#include "runtime/check.h"
#include "runtime/memory.h"
#include "simd/math.h"

namespace unpad::UNPAD_SIMD::training {

using train::Forest;
using train::Matrix;
using train::Segment;

// 2^x, exactly 1 at 0. A third cheaper than exp, where the scans would spend most of their time.
UNPAD_INLINE F32 exp2(F32 x) {
#ifdef UNPAD_TARGET_AVX512
  const F32 r = _mm512_maskz_reduce_ps(-1, x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  x = min(splat(128.0f), max(splat(-127.0f), x));
  const F32 magic = splat(12582912.0f + 127), shifted = x + magic;
  const F32 r = x - (shifted - magic);
#endif
  F32 poly = fma(splat(1.32647272e-3f), r, splat(9.67151264e-3f));
  poly = fma(poly, r, splat(5.55073374e-2f));
  poly = fma(poly, r, splat(2.40222421e-1f));
  poly = fma(poly, r, splat(6.93146978e-1f));
  poly = fma(poly, r, splat(1.0f));
#ifdef UNPAD_TARGET_AVX512
  return _mm512_maskz_scalef_ps(-1, poly, x - r);
#else
  return poly * (F32)((U32)shifted << 23);
#endif
}

// The derivative of silu at x, given sigmoid(x).
UNPAD_INLINE F32 silu_derivative(F32 x, F32 sigmoid) {
  return fma(x * sigmoid, 1.0f - sigmoid, sigmoid);
}

// Loads from an optional one-row matrix, or returns zeros if it is absent.
UNPAD_INLINE F32 load_optional(Matrix row, int64_t column, int64_t count) {
  return row ? load_partial(row[0] + column, count) : F32{};
}

UNPAD_INLINE void add_to(float* to, F32 x) { store(to, load(to) + x); }

UNPAD_INLINE void prefetch(const float* line) { __builtin_prefetch(line, 0, 2); }

// Swaps the lanes of `low` whose index has the bit Distance set with the lanes of `high` whose
// index has it clear: one stage of a transpose.
template <int Distance, int... Lane>
UNPAD_INLINE void swap_lanes(F32& low, F32& high, std::integer_sequence<int, Lane...>) {
  const F32 a = low, b = high;
  low = __builtin_shufflevector(a, b, (Lane & Distance ? kLanes + Lane - Distance : Lane)...);
  high = __builtin_shufflevector(a, b, (Lane & Distance ? kLanes + Lane : Lane + Distance)...);
}

// Lane i of the result is the horizontal sum of vectors[i]. Overwrites `vectors`.
template <int Distance = kLanes / 2>
UNPAD_INLINE F32 reduce_sum_each(F32* vectors) {
  if constexpr (Distance > 0) {
    UNPAD_UNROLL
    for (int i = 0; i < Distance; ++i) {
      F32 low = vectors[i], high = vectors[i + Distance];
      swap_lanes<Distance>(low, high, std::make_integer_sequence<int, kLanes>{});
      vectors[i] = low + high;
    }
    return reduce_sum_each<Distance / 2>(vectors);
  }
  return vectors[0];
}

// Zeroed floats in equal parts, one per thread or task. Untouched parts use no physical memory.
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

// A bump allocator of matrices whose rows are padded to whole vectors. Without memory it only adds
// up the sizes, so a kernel lists its buffers once for both sizing and allocation.
class ScratchAllocator {
 public:
  explicit ScratchAllocator(float* memory = nullptr) : memory_(memory) {}

  Matrix allocate(int64_t rows, int64_t columns) {
    const Matrix matrix{memory_ ? memory_ + used_ : nullptr, round_up(columns, kLanes)};
    used_ += round_up(rows * matrix.stride, 16);
    return matrix;
  }
  int64_t used() const { return used_; }

 private:
  float* const memory_;
  int64_t used_ = 0;
};

// Calls body(worker, task) for each task, with a Worker(allocator, arguments...) in thread scratch.
template <class Worker, class Body, class... Arguments>
void run_workers(const OmpPool& pool, int64_t tasks, const Body& body,
                 const Arguments&... arguments) {
  ScratchAllocator dry_run;
  [[maybe_unused]] const Worker measured(dry_run, arguments...);
  const Scratch scratch(pool.threads(), dry_run.used());
  pool.run(tasks, [&](int64_t task, int thread) {
    ScratchAllocator allocator(scratch[thread]);
    Worker worker(allocator, arguments...);
    body(worker, task);
  });
}

// Whole trees, the segments [first, end), with enough tokens to amortise a task's partial sums.
// group_sequences returns the longest group first, for load balance.
struct SequenceGroup {
  int64_t first, end, tokens;
};
std::vector<SequenceGroup> group_sequences(const Forest&);

// The most chunks, and the most segments, on a path from a root. No chunk spans two segments.
int64_t longest_path(const Forest&, int64_t chunk);
int64_t deepest_path(const Forest&);

// Calls enter(segment) before a segment's descendants and leave(segment) after them. A worker thus
// keeps what it holds for the current path in a stack, and uses no more memory than one sequence.
template <class Enter, class Leave>
void walk(const Forest& forest, SequenceGroup group, const Enter& enter, const Leave& leave) {
  for (int64_t s = group.first; s < group.end; ++s) {
    enter(forest.segments[s]);
    const int64_t next_parent = s + 1 < group.end ? forest.segments[s + 1].parent : -1;
    for (int64_t done = s; done != next_parent; done = forest.segments[done].parent)
      leave(forest.segments[done]);
  }
}

// Runs a scan's worker on a group. Given `sums` for the partial gradients, it runs backward.
template <class Worker, class Sums>
void scan_group(Worker& worker, const Forest& forest, SequenceGroup group, const Sums* sums) {
  if (!sums) {
    for (int64_t s = group.first; s < group.end; ++s) worker.forward(forest.segments[s]);
    return;
  }
  walk(
      forest, group, [&](const Segment& segment) { worker.save_states(segment); },
      [&](const Segment& segment) { worker.backward(segment, *sums); });
}

// Adds the gradient of a child's first state to that of its parent's last, which the first child
// overwrites. `count` is a whole number of vectors.
void pass_to_parent(const Segment& child, float* to, const float* from, int64_t count);

// to[i] = the sum of parts[p][i] over `count` parts, in order.
void sum_partials(float* to, Matrix parts, int64_t count, int64_t width);

// pack copies rows into scratch and zero-pads them to whole vectors; unpack copies them back.
void pack(Matrix to, Matrix from, int64_t rows, int64_t columns);
void unpack(Matrix to, Matrix from, int64_t rows, int64_t columns);

// to[c][r] = from[r][c]. With `pad`, the rows of `to` are zero-padded to whole vectors.
void transpose(Matrix to, Matrix from, int64_t rows, int64_t columns, bool pad = true);

// The left operand of matmul. Its elements are broadcast, so it may have any strides.
struct LhsView {
  LhsView(Matrix matrix) : data(matrix.data), row_stride(matrix.stride), depth_stride(1) {}
  const float* data;
  int64_t row_stride, depth_stride;
};
inline LhsView transposed(LhsView lhs) {
  std::swap(lhs.row_stride, lhs.depth_stride);
  return lhs;
}

// Lets matmul skip work: the left operand is lower or upper triangular, or only the lower triangle
// of the result is needed.
enum class Triangle { kNone, kLowerLhs, kUpperLhs, kLowerResult };

struct MatmulShape {
  int64_t rows, columns, depth;
  Triangle triangle = Triangle::kNone;
};

// to = lhs * rhs + beta * addend. The rows of `to`, `rhs` and `addend` are padded to whole vectors.
void matmul(Matrix to, LhsView lhs, Matrix rhs, MatmulShape, Matrix addend = {}, float beta = 1);

}  // namespace unpad::UNPAD_SIMD::training
