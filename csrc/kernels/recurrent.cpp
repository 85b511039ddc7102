#include "kernels/recurrent.h"

#include <algorithm>

#include "simd/math.h"

namespace unpad {
using namespace simd;

namespace {

constexpr int kConvolutionChannels = 256, kScanChannels = 128;

// Where a vector of channels starts in a scan's state.
int64_t state_offset(int channel, int size) {
  return int64_t{channel} / kChannelGroup * size * kChannelGroup + channel % kChannelGroup;
}

// The state before a sequence's first row: its source slot, or its target slot made zero.
const float* starting_state(const Slots& slots, int sequence, int64_t offset, int64_t floats) {
  if (const float* source = slots.source(sequence)) return source;
  std::fill_n(slots.target(sequence) + offset, floats, 0.0f);
  return slots.target(sequence);
}

// A task reads a narrow column of wide rows, which the processor does not see coming.
void prefetch_columns(const Rows& rows, int row, int first, int end) {
  for (int i = first; i < end; i += 16) __builtin_prefetch(rows[row + 2] + i);
}

}  // namespace

template <>
void convolve<kIsa>(const Convolution& op, ThreadPool& pool) {
  const int width = op.x.width, kept = op.taps - 1;
  const ChannelTasks tasks(op.slots.sequences, width, kConvolutionChannels, pool.threads());
  pool.run(tasks.count, [&](int task, int) {
    const int sequence = tasks[task].line, first = tasks[task].first, end = tasks[task].end;
    const int start = op.slots.row_offsets[sequence], stop = op.slots.row_offsets[sequence + 1];
    const float* history = op.slots.source(sequence);
    const auto input = [&](int row, int i) {
      if (row >= start) return load_first(op.x[row] + i, end - i);
      return history ? load_first(history + (row - start + kept) * width + i, end - i) : F32{};
    };
    for (int row = start; row < stop; ++row) {
      prefetch_columns(op.x, row, first, end);
      for (int i = first; i < end; i += kLanes) {
        F32 sum = op.bias ? load_first(op.bias + i, end - i) : F32{};
        for (int tap = 0; tap < op.taps; ++tap)
          sum = fma(load_first(op.weight + tap * width + i, end - i), input(row - kept + tap, i),
                    sum);
        store_first(op.out[row] + i, silu(sum), end - i);
      }
    }
    // Oldest first, so that a slot can be its own source.
    for (int tap = 0; tap < kept; ++tap) {
      for (int i = first; i < end; i += kLanes)
        store_first(op.slots.target(sequence) + tap * width + i, input(stop - kept + tap, i),
                    end - i);
    }
  });
}

template <>
void selective_scan<kIsa>(const SelectiveScan& op, ThreadPool& pool) {
  const int width = op.x.width, size = op.b.width;
  const ChannelTasks tasks(op.slots.sequences, width, kScanChannels, pool.threads());
  pool.run(tasks.count, [&](int task, int) {
    const int sequence = tasks[task].line, first = tasks[task].first, end = tasks[task].end;
    const float* from = starting_state(op.slots, sequence, state_offset(first, size),
                                       scan_state_floats(1, end - first, size));
    float* const to = op.slots.target(sequence);
    const int stop = op.slots.row_offsets[sequence + 1];
    for (int row = op.slots.row_offsets[sequence]; row < stop; ++row, from = to) {
      prefetch_columns(op.x, row, first, end);
      prefetch_columns(op.dt, row, first, end);
      // All the steps first: each is a long chain, and several can be under way at once.
      F32 steps[kScanChannels / kLanes];
      for (int i = first; i < end; i += kLanes)
        steps[(i - first) / kLanes] = softplus(load_first(op.dt[row] + i, end - i));
      const float *b = op.b[row], *c = op.c[row];
      for (int i = first; i < end; i += kLanes) {
        const F32 x = load_first(op.x[row] + i, end - i), step = steps[(i - first) / kLanes];
        const F32 inflow = step * x;
        F32 y = load_first(op.skip + i, end - i) * x;
        int64_t at = state_offset(i, size);
        for (int n = 0; n < size; ++n, at += kChannelGroup) {
          const F32 state = fma(exp(step * load(op.rates + at)), load(from + at), inflow * b[n]);
          store(to + at, state);
          y = fma(state, splat(c[n]), y);
        }
        store_first(op.out[row] + i, y, end - i);
      }
    }
  });
}

template <>
void mamba2_scan<kIsa>(const Mamba2Scan& op, ThreadPool& pool) {
  constexpr int kRowsAtOnce = 4;  // each pass over the state serves this many rows
  const int heads = op.dt.width, width = op.x.width / heads, size = op.b.width / op.groups;
  const int64_t head_floats = scan_state_floats(1, width, size);
  const ChannelTasks tasks(op.slots.sequences * heads, width, width, pool.threads());
  pool.run(tasks.count, [&](int task, int) {
    const int sequence = tasks[task].line / heads, head = tasks[task].line % heads;
    const int first = tasks[task].first, end = tasks[task].end;
    const int group_start = head / (heads / op.groups) * size;
    const float* from =
        starting_state(op.slots, sequence, head * head_floats + state_offset(first, size),
                       scan_state_floats(1, end - first, size));
    float* const to = op.slots.target(sequence);
    const int stop = op.slots.row_offsets[sequence + 1];
    for (int row = op.slots.row_offsets[sequence]; row < stop; row += kRowsAtOnce, from = to) {
      with_constant<kRowsAtOnce>(stop - row, [&](auto count) {
        constexpr int kRows = count();
        F32 steps[kRows], decays[kRows];
        for (int r = 0; r < kRows; ++r) {
          prefetch_columns(op.x, row + r + 2, head * width + first, head * width + end);
          const F32 step = softplus(splat(op.dt[row + r][head] + op.dt_bias[head]));
          steps[r] = min(splat(op.dt_high), max(splat(op.dt_low), step));
          decays[r] = exp(steps[r] * op.rates[head]);
        }
        for (int i = first; i < end; i += kLanes) {
          F32 inflows[kRows], ys[kRows];
          UNPAD_UNROLL
          for (int r = 0; r < kRows; ++r) {
            const F32 x = load_first(op.x[row + r] + head * width + i, width - i);
            inflows[r] = steps[r] * x, ys[r] = op.skip[head] * x;
          }
          const float *b = op.b[row] + group_start, *c = op.c[row] + group_start;
          const int64_t b_stride = op.b.stride, c_stride = op.c.stride;
          int64_t at = head * head_floats + state_offset(i, size);
          for (int n = 0; n < size; ++n, at += kChannelGroup) {
            if (kRows == 1) __builtin_prefetch(from + at + 1024, 0, 2);
            F32 state = load(from + at);
            UNPAD_UNROLL
            for (int r = 0; r < kRows; ++r) {
              state = fma(decays[r], state, inflows[r] * b[r * b_stride + n]);
              ys[r] = fma(state, splat(c[r * c_stride + n]), ys[r]);
            }
            store(to + at, state);
          }
          UNPAD_UNROLL
          for (int r = 0; r < kRows; ++r)
            store_first(op.out[row + r] + head * width + i, ys[r], width - i);
        }
      });
    }
  });
}

}  // namespace unpad
