#pragma once

#include "kernels/attention.h"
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

// A key or a query, with its columns where the cache has them.
inline void read_key(const KVCache& cache, const float* x, const Rows& angles, int row,
                     float* out) {
  if (!cache.latent) return read_head(x, cache.head_size, angles, row, out);
  read_head(x, cache.latent, {}, row, out);
  read_head(x + cache.latent, cache.head_size - cache.latent, {}, row,
            out + cache.value_chunks() * kPanel);
}

}  // namespace unpad::UNPAD_SIMD
