// Eight table lookups without a gather instruction, which is slow on AMD's processors, and on
// Intel's with the microcode against Downfall.
#pragma once

#include <immintrin.h>

#include "simd/types.h"

namespace unpad::UNPAD_SIMD {

// Each lane is blended from a load that is placed so that the entry falls in that lane.
template <class Index>
UNPAD_INLINE __m256i gather_eight(const uint32_t* table, const Index* indices) {
  const auto around = [&](int lane) __attribute__((always_inline)) {
    return _mm256_loadu_si256((const __m256i*)(table + indices[lane] - lane));
  };
  __m256i x = around(0);
  x = _mm256_blend_epi32(x, around(1), 1 << 1);
  x = _mm256_blend_epi32(x, around(2), 1 << 2);
  x = _mm256_blend_epi32(x, around(3), 1 << 3);
  x = _mm256_blend_epi32(x, around(4), 1 << 4);
  x = _mm256_blend_epi32(x, around(5), 1 << 5);
  x = _mm256_blend_epi32(x, around(6), 1 << 6);
  return _mm256_blend_epi32(x, around(7), 1 << 7);
}

}  // namespace unpad::UNPAD_SIMD
