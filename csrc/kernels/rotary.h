#pragma once

#include "kernels/matrix.h"
#include "simd/simd.h"

namespace unpad::UNPAD_SIMD {

// Copies one head, applies RoPE if `angles` ([cos..., sin...] per row) is given, and zero-fills
// `out` to a multiple of 32.
inline void read_head(const float* x, int size, const Rows& angles, int row, float* out) {
  for (int i = 0; i < round_up(size, kPanel); i += kLanes)
    store(out + i, load_partial(x + i, size - i));
  const int half = angles.width / 2;
  for (int i = 0; i < half; i += kLanes) {
    const int remaining = half - i;
    const F32 cos = load_partial(angles[row] + i, remaining), low = load_partial(x + i, remaining);
    const F32 sin = load_partial(angles[row] + half + i, remaining);
    const F32 high = load_partial(x + half + i, remaining);
    store_partial(out + i, low * cos - high * sin, remaining);
    store_partial(out + half + i, high * cos + low * sin, remaining);
  }
}

}  // namespace unpad::UNPAD_SIMD
