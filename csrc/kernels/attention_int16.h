// The scales that keep attention's int16 products within int32. attention.h describes the layout.
#pragma once

#include "kernels/attention.h"
#include "simd/simd.h"

namespace unpad::UNPAD_SIMD {

// A query's or a key's Euclidean norm, so that their dot product is below 2^31 (Cauchy-Schwarz).
constexpr float kMaxInt16Norm = 46000;
// A value's magnitude, and the sum of the weights that one partition gives its values.
constexpr float kMaxInt16Value = 4095, kMaxInt16WeightSum = 520000;
constexpr float kSmallestScale = 1e-20f;

// The scale at which a zero-padded head fits both limits. Not finite if the head is not.
inline float int16_scale(const float* x, int size, float max_magnitude, float max_norm) {
  F32 amax{}, squares{};
  for (int i = 0; i < size; i += kLanes) {
    const F32 values = load(x + i);
    amax = max(abs(values), amax), squares = fma(values, values, squares);
  }
  const F32 for_magnitude = max(broadcast_max(amax) / max_magnitude, splat(kSmallestScale));
  return max(for_magnitude, splat(__builtin_sqrtf(reduce_sum(squares)) / max_norm))[0];
}

inline void quantise_to_int16(const float* x, int size, float scale, void* to) {
  const float inverse = 1 / scale;
  for (int i = 0; i < size; i += kLanes)
    store_int16((int16_t*)to + i, round_to_int(load(x + i) * inverse));
}

// A token's two scales share a word. Its low half is the values' scale as bf16. The whole word, as
// a float, is the key's. Both are rounded up.
inline uint32_t pack_scales(float key_scale, float value_scale) {
  const auto upper_half = [](float scale) {
    return scale < 1e38f ? (load<uint32_t>(&scale) >> 16) + 1 : 0x7fc0;
  };
  return upper_half(key_scale) << 16 | upper_half(value_scale);
}
UNPAD_INLINE F32 key_scales(U32 words) { return (F32)words; }
UNPAD_INLINE F32 value_scales(U32 words) { return (F32)(words << 16); }

}  // namespace unpad::UNPAD_SIMD
