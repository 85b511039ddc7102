// AVX2 with FMA and F16C, with or without AVX-VNNI. simd.h describes the functions.
#pragma once

#include <immintrin.h>

#define UNPAD_VECTOR_BYTES 32
#include "simd/types.h"
#include "simd/x86_gather.h"

namespace unpad::UNPAD_SIMD {

constexpr int kRegisters = 16;
constexpr bool kSignedQuants = false;

UNPAD_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
UNPAD_INLINE void fma_in_place(F32& c, F32 a, F32 b) {
  F32 sum = c;  // an array element as the operand would keep the whole array in memory
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  c = sum;
}
UNPAD_INLINE F32 max(F32 a, F32 b) { return _mm256_max_ps(a, b); }
UNPAD_INLINE F32 min(F32 a, F32 b) { return _mm256_min_ps(a, b); }
UNPAD_INLINE I32 round_to_int(F32 x) { return (I32)_mm256_cvtps_epi32(x); }
UNPAD_INLINE uint32_t mask_ge(F32 a, F32 b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ));
}

UNPAD_INLINE F32 load_half(const uint16_t* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from));
}
UNPAD_INLINE void store_half(uint16_t* to, F32 x) {
  _mm_storeu_si128((__m128i*)to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
UNPAD_INLINE void store_int16(int16_t* to, I32 x) {
  _mm_storeu_si128((__m128i*)to, _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x),
                                                 _mm256_extracti128_si256((__m256i)x, 1)));
}
UNPAD_INLINE void store_int8(int8_t* to, I32 x) {
  const __m128i words =
      _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
  _mm_storel_epi64((__m128i*)to, _mm_packs_epi16(words, words));
}

UNPAD_INLINE I32 load_int8(const void* from) {
  return (I32)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from));
}
UNPAD_INLINE U32 load_uint8(const void* from) {
  return (U32)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from));
}
UNPAD_INLINE U16 load_uint8_words(const void* from) {
  return (U16)_mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i*)from));
}
template <class Index>
UNPAD_INLINE U32 gather(const uint32_t* table, const Index* indices) {
  return (U32)gather_eight(table, indices);
}
UNPAD_INLINE U32 lookup_bytes(const uint8_t* table, U32 indices) {
  const __m256i repeated = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)table));
  return (U32)_mm256_shuffle_epi8(repeated, (__m256i)indices);
}
UNPAD_INLINE U32 high_nibbles(U32 bytes) { return bytes >> 4 & 0x0f0f0f0f; }

UNPAD_INLINE I16 madd_bytes(U32 unsigned_bytes, U32 signed_bytes) {
  return (I16)_mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes);
}
UNPAD_INLINE I32 madd_words(U32 a, U32 b) { return (I32)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

#ifdef UNPAD_TARGET_AVX_VNNI
#define UNPAD_SUMS_IN_INT32
UNPAD_INLINE I32 dot_accumulate(I32 sum, U32 quants, const int8_t* activations, int quad) {
  return (I32)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)quants,
                                      (__m256i)splat_u32(activations + 4 * quad));
}
#else
UNPAD_INLINE F32 splat_quad(const void* from) {
  return (F32)_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)from));
}
#endif

template <class Vector>
UNPAD_INLINE void keep_in_register(Vector& x) {
  asm volatile("" : "+x"(x));
}

}  // namespace unpad::UNPAD_SIMD
