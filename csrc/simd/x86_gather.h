// Eight table lookups without a gather instruction, which is slow on AMD's processors, and on
// Intel's with the microcode against Downfall.
#pragma once

#include <immintrin.h>

#include "simd/types.h"

namespace unpad::UNPAD_SIMD {

template <class Index>
UNPAD_INLINE __m256i gather_eight(const uint32_t* table, const Index* indices) {
  const auto entry = [&](int lane) __attribute__((always_inline)) {
    return _mm256_set1_epi32(table[indices[lane]]);
  };
  __m256i x = entry(0);
  x = _mm256_blend_epi32(x, entry(1), 1 << 1);
  x = _mm256_blend_epi32(x, entry(2), 1 << 2);
  x = _mm256_blend_epi32(x, entry(3), 1 << 3);
  x = _mm256_blend_epi32(x, entry(4), 1 << 4);
  x = _mm256_blend_epi32(x, entry(5), 1 << 5);
  x = _mm256_blend_epi32(x, entry(6), 1 << 6);
  return _mm256_blend_epi32(x, entry(7), 1 << 7);
}

}  // namespace unpad::UNPAD_SIMD
