// Convolution and scans for inference. Each runs as one sequential recurrence whatever the chunk's
// length, so chunking changes no bit.
//
// Channels lie across lanes. A scan's state is [16 channels' group][state size][16], and a
// convolution's is [taps - 1][channels].
#pragma once

#include <algorithm>

#include "kernels/rows.h"

namespace unpad {

constexpr int kChannelGroup = 16;

// Cuts each of `lines` (sequences, or their heads) into tasks of whole groups of channels: as wide
// as `most`, or narrower where threads would otherwise have none.
struct ChannelTasks {
  struct Task {
    int line, first, end;
  };
  int width, channels, parts, count;

  ChannelTasks(int lines, int width, int most, int threads)
      : width(width), channels(round_up(most, kChannelGroup)) {
    while (channels > kChannelGroup && lines * ceil_div(width, channels) < threads)
      channels = round_up(channels / 2, kChannelGroup);
    parts = ceil_div(width, channels), count = lines * parts;
  }
  Task operator[](int task) const {
    const int first = task % parts * channels;
    return {task / parts, first, std::min(width, first + channels)};
  }
};

// One op's part of every slot, and which slots each sequence reads and writes.
struct Slots {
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
  Slots slots;
  Rows x, out;
  int taps;
  const float* weight;  // [tap][channel]
  const float* bias;    // optional
};

struct SelectiveScan {
  Slots slots;
  Rows x, dt, b, c, out;
  const float* rates;  // -exp(A_log), laid out as the state
  const float* skip;
};

struct Mamba2Scan {
  Slots slots;
  Rows x, dt, b, c, out;
  int groups;
  const float* rates;  // these three by head
  const float* skip;
  const float* dt_bias;
  float dt_low, dt_high;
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
