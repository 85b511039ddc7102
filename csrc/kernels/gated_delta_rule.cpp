#include "kernels/gated_delta_rule.h"

#include <algorithm>
#include <cmath>

#include "simd/math.h"

namespace unpad {
using namespace simd;

namespace {

constexpr int kVectors = kChannelGroup / kLanes;
constexpr int kRowsAtOnce = 32;

// One row's gates. q and k are not L2-normalised in memory; q_scale and k_scale are applied
// instead.
struct RowScalars {
  float decay, beta, k_scale, q_scale;
};

float inverse_l2_norm(const float* x, int size) {
  F32 squares{};
  for (int i = 0; i < size; i += kLanes) {
    const F32 part = load_partial(x + i, size - i);
    squares = fma(part, part, squares);
  }
  return 1 / std::sqrt(reduce_sum(squares) + 1e-6f);
}

void prefetch(const float* x, int size) {
  for (int i = 0; i < size; i += 16) __builtin_prefetch(x + i, 0, 2);
}

// Up to kRowsAtOnce rows of one head.
struct RowChunk {
  Rows q, k, v, out;
  RowScalars scalars[kRowsAtOnce];
};

// Runs the recurrence for one group of value columns, and prefetches `next_state`.
void scan_group(const RowChunk& chunk, int column, const float* from, float* to,
                const float* next_state) {
  const int size = chunk.k.width, rows = chunk.k.count, columns = chunk.v.width - column;
  F32 state_dot_k[kVectors] = {};
  for (int n = 0; n < size; ++n) {
    UNPAD_UNROLL
    for (int i = 0; i < kVectors; ++i)
      state_dot_k[i] =
          fma(load(from + n * kChannelGroup + i * kLanes), splat(chunk.k[0][n]), state_dot_k[i]);
  }
  for (int row = 0; row < rows; ++row, from = to) {
    const RowScalars& scalars = chunk.scalars[row];
    const F32 decay = splat(scalars.decay);
    F32 delta[kVectors], y[kVectors] = {};
    UNPAD_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const F32 value = load_partial(chunk.v[row] + column + i * kLanes, columns - i * kLanes);
      delta[i] = (value - state_dot_k[i] * (scalars.decay * scalars.k_scale)) *
                 (scalars.beta * scalars.k_scale);
      state_dot_k[i] = F32{};
    }
    const float *q = chunk.q[row], *k = chunk.k[row], *next_k = k + chunk.k.stride;
    const auto update = [&](auto last) {
      _Pragma("GCC unroll 4") for (int n = 0; n < size; ++n) {
        if (last) __builtin_prefetch(next_state + n * kChannelGroup, 0, 2);
        UNPAD_UNROLL
        for (int i = 0; i < kVectors; ++i) {
          const int at = n * kChannelGroup + i * kLanes;
          const F32 state = fma(delta[i], splat(k[n]), load(from + at) * decay);
          store(to + at, state);
          y[i] = fma(state, splat(q[n]), y[i]);
          if (!last) state_dot_k[i] = fma(state, splat(next_k[n]), state_dot_k[i]);
        }
      }
    };
    row + 1 < rows ? update(std::false_type{}) : update(std::true_type{});
    UNPAD_UNROLL
    for (int i = 0; i < kVectors; ++i)
      store_partial(chunk.out[row] + column + i * kLanes, y[i] * scalars.q_scale,
                    columns - i * kLanes);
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
    const auto [item, first_column, end_column] = tasks[task];
    const int sequence = item / heads, head = item % heads;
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
      RowChunk chunk;
      chunk.q = head_of(op.q, first, rows, key_head, op.key_size);
      chunk.k = head_of(op.k, first, rows, key_head, op.key_size);
      chunk.v = head_of(op.v, first, rows, head, size);
      chunk.out = head_of(op.out, first, rows, head, size);
      for (int row = 0; row < rows; ++row) {
        if (first + row + 4 < stop)
          prefetch(chunk.q[row + 4], op.key_size), prefetch(chunk.k[row + 4], op.key_size);
        prefetch(chunk.v[row], size);
        const F32 dt = softplus(splat(op.a[first + row][head] + op.dt_bias[head]));
        chunk.scalars[row] = {exp(dt * op.decay_rates[head])[0],
                              sigmoid(splat(op.b[first + row][head]))[0],
                              inverse_l2_norm(chunk.k[row], op.key_size),
                              inverse_l2_norm(chunk.q[row], op.key_size) * query_scale};
      }
      for (int64_t column = first_column, at = 0; column < end_column;
           column += kChannelGroup, at += group_floats)
        scan_group(chunk, column, from + at, to + at, from + at + group_floats);
    }
  });
}

}  // namespace unpad
