#include "kernels/recurrent.h"

#include <algorithm>

#include "simd/math.h"

namespace unpad {
using namespace simd;

namespace {

constexpr int kConvolutionChannels = 256, kScanChannels = 128;

// Where a vector of channels starts in a scan's state.
int64_t state_offset(int channel, int state_size) {
  return int64_t{channel} / kChannelGroup * state_size * kChannelGroup + channel % kChannelGroup;
}

// The state before a sequence's first row: its source slot, or else its target slot, zeroed.
const float* initial_state(const StateSlots& slots, int sequence, int64_t offset, int64_t floats) {
  if (const float* source = slots.source(sequence)) return source;
  std::fill_n(slots.target(sequence) + offset, floats, 0.0f);
  return slots.target(sequence);
}

// A task reads a few columns of wide rows, a stride that the hardware prefetcher misses.
void prefetch_columns(const Rows& rows, int row, int first, int end) {
  for (int i = first; i < end; i += 16) __builtin_prefetch(rows[row + 2] + i);
}

}  // namespace

template <>
void convolve<kIsa>(const Convolution& op, ThreadPool& pool) {
  const int width = op.x.width, history_rows = op.taps - 1;
  const ChannelTasks tasks(op.slots.sequences, width, kConvolutionChannels, pool.threads());
  pool.run(tasks.count, [&](int task, int) {
    const int sequence = tasks[task].item, first = tasks[task].first, end = tasks[task].end;
    const int start = op.slots.row_offsets[sequence], stop = op.slots.row_offsets[sequence + 1];
    const float* history = op.slots.source(sequence);
    const auto input = [&](int row, int i) {
      if (row >= start) return load_partial(op.x[row] + i, end - i);
      return history ? load_partial(history + (row - start + history_rows) * width + i, end - i)
                     : F32{};
    };
    // In decode these come from memory, in runs too short for hardware to read ahead.
    for (int i = first; i < std::min(end + kConvolutionChannels, width); i += 16) {
      for (int tap = 0; tap < op.taps; ++tap) {
        __builtin_prefetch(op.weight + tap * width + i);
        if (history && tap < history_rows) __builtin_prefetch(history + tap * width + i);
      }
    }
    for (int row = start; row < stop; ++row) {
      prefetch_columns(op.x, row, first, end);
      for (int i = first; i < end; i += kLanes) {
        F32 sum = op.bias ? load_partial(op.bias + i, end - i) : F32{};
        for (int tap = 0; tap < op.taps; ++tap)
          sum = fma(load_partial(op.weight + tap * width + i, end - i),
                    input(row - history_rows + tap, i), sum);
        store_partial(op.out[row] + i, op.silu ? silu(sum) : sum, end - i);
      }
    }
    // Oldest row first, so that the source and target slots may be the same.
    for (int tap = 0; tap < history_rows; ++tap) {
      for (int i = first; i < end; i += kLanes)
        store_partial(op.slots.target(sequence) + tap * width + i,
                      input(stop - history_rows + tap, i), end - i);
    }
  });
}

template <>
void selective_scan<kIsa>(const SelectiveScan& op, ThreadPool& pool) {
  const int width = op.x.width, state_size = op.b.width;
  const ChannelTasks tasks(op.slots.sequences, width, kScanChannels, pool.threads());
  pool.run(tasks.count, [&](int task, int) {
    const int sequence = tasks[task].item, first = tasks[task].first, end = tasks[task].end;
    const float* from = initial_state(op.slots, sequence, state_offset(first, state_size),
                                      scan_state_floats(1, end - first, state_size));
    float* const to = op.slots.target(sequence);
    const int stop = op.slots.row_offsets[sequence + 1];
    for (int row = op.slots.row_offsets[sequence]; row < stop; ++row, from = to) {
      prefetch_columns(op.x, row, first, end);
      prefetch_columns(op.dt, row, first, end);
      // A separate loop: softplus has a long dependency chain, and here iterations overlap.
      F32 deltas[kScanChannels / kLanes];
      for (int i = first; i < end; i += kLanes)
        deltas[(i - first) / kLanes] = softplus(load_partial(op.dt[row] + i, end - i));
      const float *b = op.b[row], *c = op.c[row];
      for (int i = first; i < end; i += kLanes) {
        const F32 x = load_partial(op.x[row] + i, end - i), delta = deltas[(i - first) / kLanes];
        const F32 delta_x = delta * x;
        F32 y = load_partial(op.skip + i, end - i) * x;
        int64_t at = state_offset(i, state_size);
        for (int n = 0; n < state_size; ++n, at += kChannelGroup) {
          const F32 state =
              fma(exp(delta * load(op.decay_rates + at)), load(from + at), delta_x * b[n]);
          store(to + at, state);
          y = fma(state, splat(c[n]), y);
        }
        store_partial(op.out[row] + i, y, end - i);
      }
    }
  });
}

template <>
void mamba2_scan<kIsa>(const Mamba2Scan& op, ThreadPool& pool) {
  constexpr int kRowsAtOnce = 4;  // each pass over the state serves this many rows
  const int heads = op.dt.width, width = op.x.width / heads, state_size = op.b.width / op.groups;
  const int64_t head_floats = scan_state_floats(1, width, state_size);
  const ChannelTasks tasks(op.slots.sequences * heads, width, width, pool.threads());
  pool.run(tasks.count, [&](int task, int) {
    const int sequence = tasks[task].item / heads, head = tasks[task].item % heads;
    const int first = tasks[task].first, end = tasks[task].end;
    const int group_start = head / (heads / op.groups) * state_size;
    const float* from =
        initial_state(op.slots, sequence, head * head_floats + state_offset(first, state_size),
                      scan_state_floats(1, end - first, state_size));
    float* const to = op.slots.target(sequence);
    const int stop = op.slots.row_offsets[sequence + 1];
    for (int row = op.slots.row_offsets[sequence]; row < stop; row += kRowsAtOnce, from = to) {
      with_constant<kRowsAtOnce>(stop - row, [&](auto count) {
        constexpr int kRows = count();
        F32 deltas[kRows], decays[kRows];
        for (int r = 0; r < kRows; ++r) {
          prefetch_columns(op.x, row + r + 2, head * width + first, head * width + end);
          const F32 delta = softplus(splat(op.dt[row + r][head] + op.dt_bias[head]));
          deltas[r] = min(splat(op.dt_max), max(splat(op.dt_min), delta));
          decays[r] = exp(deltas[r] * op.decay_rates[head]);
        }
        for (int i = first; i < end; i += kLanes) {
          F32 delta_xs[kRows], ys[kRows];
          UNPAD_UNROLL
          for (int r = 0; r < kRows; ++r) {
            const F32 x = load_partial(op.x[row + r] + head * width + i, width - i);
            delta_xs[r] = deltas[r] * x, ys[r] = op.skip[head] * x;
          }
          const float *b = op.b[row] + group_start, *c = op.c[row] + group_start;
          const int64_t b_stride = op.b.stride, c_stride = op.c.stride;
          int64_t at = head * head_floats + state_offset(i, state_size);
          for (int n = 0; n < state_size; ++n, at += kChannelGroup) {
            if (kRows == 1) __builtin_prefetch(from + at + 1024, 0, 2);
            F32 state = load(from + at);
            UNPAD_UNROLL
            for (int r = 0; r < kRows; ++r) {
              state = fma(decays[r], state, delta_xs[r] * b[r * b_stride + n]);
              ys[r] = fma(state, splat(c[r * c_stride + n]), ys[r]);
            }
            store(to + at, state);
          }
          UNPAD_UNROLL
          for (int r = 0; r < kRows; ++r)
            store_partial(op.out[row + r] + head * width + i, ys[r], width - i);
        }
      });
    }
  });
}

}  // namespace unpad
