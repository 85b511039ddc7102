#include "kernels/gated_delta_rule.h"

#include <algorithm>
#include <cmath>

#include "simd/math.h"

namespace unpad {
using namespace simd;

namespace {

constexpr int kVectors = kChannelGroup / kLanes;
constexpr int kRowsAtOnce = 32;

// What a row needs beside its vectors. Queries and keys are never normed: these factors are.
struct Factors {
  float decay, beta, key, query;
};

float inverse_length(const float* x, int size) {
  F32 squares{};
  for (int i = 0; i < size; i += kLanes) {
    const F32 part = load_first(x + i, size - i);
    squares = fma(part, part, squares);
  }
  return 1 / std::sqrt(reduce_sum(squares) + 1e-6f);
}

void prefetch(const float* x, int size) {
  for (int i = 0; i < size; i += 16) __builtin_prefetch(x + i, 0, 2);
}

// Some rows of one head.
struct Span {
  Rows q, k, v, out;
  Factors factors[kRowsAtOnce];
};

// Runs the rows over one group of columns. `ahead` is the state that will be wanted next.
void scan_group(const Span& span, int column, const float* from, float* to, const float* ahead) {
  const int size = span.k.width, rows = span.k.count, columns = span.v.width - column;
  F32 recalled[kVectors] = {};  // the state times the row's key
  for (int n = 0; n < size; ++n) {
    UNPAD_UNROLL
    for (int i = 0; i < kVectors; ++i)
      recalled[i] =
          fma(load(from + n * kChannelGroup + i * kLanes), splat(span.k[0][n]), recalled[i]);
  }
  for (int row = 0; row < rows; ++row, from = to) {
    const Factors& factors = span.factors[row];
    const F32 decay = splat(factors.decay);
    F32 change[kVectors], y[kVectors] = {};
    UNPAD_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const F32 value = load_first(span.v[row] + column + i * kLanes, columns - i * kLanes);
      change[i] =
          (value - recalled[i] * (factors.decay * factors.key)) * (factors.beta * factors.key);
      recalled[i] = F32{};
    }
    const float *q = span.q[row], *k = span.k[row], *next_k = k + span.k.stride;
    const auto update = [&](auto last) {
      _Pragma("GCC unroll 4") for (int n = 0; n < size; ++n) {
        if (last) __builtin_prefetch(ahead + n * kChannelGroup, 0, 2);
        UNPAD_UNROLL
        for (int i = 0; i < kVectors; ++i) {
          const int at = n * kChannelGroup + i * kLanes;
          const F32 state = fma(change[i], splat(k[n]), load(from + at) * decay);
          store(to + at, state);
          y[i] = fma(state, splat(q[n]), y[i]);
          if (!last) recalled[i] = fma(state, splat(next_k[n]), recalled[i]);
        }
      }
    };
    row + 1 < rows ? update(std::false_type{}) : update(std::true_type{});
    UNPAD_UNROLL
    for (int i = 0; i < kVectors; ++i)
      store_first(span.out[row] + column + i * kLanes, y[i] * factors.query, columns - i * kLanes);
  }
}

Rows head_of(const Rows& rows, int first, int count, int head, int size) {
  return {rows[first] + head * size, count, size, rows.stride};
}

}  // namespace

template <>
void gated_delta_rule<kIsa>(const GatedDeltaRule& op, ThreadPool& pool) {
  const int heads = op.a.width, size = op.v.width / heads, key_heads = op.k.width / op.key_size;
  const int64_t head_floats = scan_state_floats(1, size, op.key_size);
  const int64_t group_floats = int64_t{kChannelGroup} * op.key_size;
  const float query_scale = 1 / std::sqrt(float(op.key_size));
  const ChannelTasks tasks(op.slots.sequences * heads, size, size, pool.threads());
  pool.run(tasks.count, [&](int task, int) {
    const auto [line, first_column, end_column] = tasks[task];
    const int sequence = line / heads, head = line % heads;
    const int key_head = op.tiled ? head % key_heads : head / (heads / key_heads);
    const int64_t offset = head * head_floats + int64_t{first_column} * op.key_size;
    const int64_t floats = scan_state_floats(1, end_column - first_column, op.key_size);
    float* const to = op.slots.target(sequence) + offset;
    const float* from = op.slots.source(sequence);
    from = from ? from + offset : (std::fill_n(to, floats, 0.0f), to);
    const int stop = op.slots.row_offsets[sequence + 1];
    for (int first = op.slots.row_offsets[sequence]; first < stop;
         first += kRowsAtOnce, from = to) {
      const int rows = std::min(kRowsAtOnce, stop - first);
      Span span;
      span.q = head_of(op.q, first, rows, key_head, op.key_size);
      span.k = head_of(op.k, first, rows, key_head, op.key_size);
      span.v = head_of(op.v, first, rows, head, size);
      span.out = head_of(op.out, first, rows, head, size);
      for (int row = 0; row < rows; ++row) {
        if (first + row + 4 < stop)
          prefetch(span.q[row + 4], op.key_size), prefetch(span.k[row + 4], op.key_size);
        prefetch(span.v[row], size);
        const F32 step = softplus(splat(op.a[first + row][head] + op.dt_bias[head]));
        span.factors[row] = {exp(step * op.rates[head])[0],
                             sigmoid(splat(op.b[first + row][head]))[0],
                             inverse_length(span.k[row], op.key_size),
                             inverse_length(span.q[row], op.key_size) * query_scale};
      }
      for (int64_t column = first_column, at = 0; column < end_column;
           column += kChannelGroup, at += group_floats)
        scan_group(span, column, from + at, to + at, from + at + group_floats);
    }
  });
}

}  // namespace unpad
