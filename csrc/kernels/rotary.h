#pragma once

#include "kernels/matrix.h"
#include "simd/simd.h"

namespace unpad::UNPAD_SIMD {

// One head, rotated if there are angles, and padded with zeros to whole chunks.
inline void read_head(const float* x, int size, const Rows& angles, int row, float* out) {
  for (int i = 0; i < round_up(size, kStrip); i += kLanes)
    store(out + i, load_first(x + i, size - i));
  const int half = angles.width / 2;
  for (int i = 0; i < half; i += kLanes) {
    const int left = half - i;
    const F32 cos = load_first(angles[row] + i, left), low = load_first(x + i, left);
    const F32 sin = load_first(angles[row] + half + i, left), high = load_first(x + half + i, left);
    store_first(out + i, low * cos - high * sin, left);
    store_first(out + half + i, high * cos + low * sin, left);
  }
}

}  // namespace unpad::UNPAD_SIMD
