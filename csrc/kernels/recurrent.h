// Causal convolution and the Mamba scans, for inference. Prefill and decode run the same sequential
// recurrence, so the way a sequence is chunked does not affect the result.
//
// A scan's state is [group of 16 channels][state size][16], and a convolution's is
// [taps - 1][channels]. Channels map to lanes, so B and C are broadcast and no horizontal sum is
// needed.
#pragma once

#include <algorithm>

#include "kernels/rows.h"

namespace unpad {

constexpr int kChannelGroup = 16;

// Splits the channels of each item (a sequence, or one head of a sequence) into tasks. A task has
// whole channel groups: `max_channels`, or fewer if threads would otherwise be idle.
struct ChannelTasks {
  struct Task {
    int item, first, end;
  };
  int width, channels, parts, count;

  ChannelTasks(int items, int width, int max_channels, int threads)
      : width(width), channels(round_up(max_channels, kChannelGroup)) {
    while (channels > kChannelGroup && items * ceil_div(width, channels) < threads)
      channels = round_up(channels / 2, kChannelGroup);
    parts = ceil_div(width, channels), count = items * parts;
  }
  Task operator[](int task) const {
    const int first = task % parts * channels;
    return {task / parts, first, std::min(width, first + channels)};
  }
};

// One op's recurrent state within every slot, and the slots that each sequence reads and writes. A
// source of -1 means a zero state.
struct StateSlots {
  uint8_t* data;
  int64_t stride;
  int sequences;
  const int32_t* row_offsets;
  const int32_t* sources;
  const int32_t* targets;

  const float* source(int sequence) const {
    return sources[sequence] < 0 ? nullptr : (const float*)(data + sources[sequence] * stride);
  }
  float* target(int sequence) const { return (float*)(data + targets[sequence] * stride); }
};

struct Convolution {
  StateSlots slots;
  Rows x, out;
  int taps;
  const float* weight;  // [tap][channel]
  const float* bias;    // optional
  bool silu = true;
};

struct SelectiveScan {
  StateSlots slots;
  Rows x, dt, b, c, out;
  const float* decay_rates;  // -exp(A_log), laid out as the state
  const float* skip;
};

struct Mamba2Scan {
  StateSlots slots;
  Rows x, dt, b, c, out;
  int groups;
  const float* decay_rates;  // -exp(A_log); this and the next two are per head
  const float* skip;
  const float* dt_bias;
  float dt_min, dt_max;
};

inline int64_t scan_state_floats(int heads, int head_size, int state_size) {
  return heads * round_up(head_size, kChannelGroup) * state_size;
}

template <Isa>
void convolve(const Convolution& op, ThreadPool& pool);

template <Isa>
void selective_scan(const SelectiveScan& op, ThreadPool& pool);

template <Isa>
void mamba2_scan(const Mamba2Scan& op, ThreadPool& pool);

}  // namespace unpad
