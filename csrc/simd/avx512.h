// AVX-512 (F, BW, DQ, VL), with or without VNNI. simd.h describes the functions.
#pragma once

#include <immintrin.h>

#define UNPAD_VECTOR_BYTES 64
#include "simd/types.h"
#include "simd/x86_gather.h"

namespace unpad::UNPAD_SIMD {

constexpr int kRegisters = 32;
constexpr bool kSignedQuants = false;

UNPAD_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
UNPAD_INLINE void fma_in_place(F32& c, F32 a, F32 b) {
#ifdef __AVX512F__  // the tests also build this header over an emulation
  F32 sum = c;      // an array element as the operand would keep the whole array in memory
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  c = sum;
#else
  c = fma(a, b, c);
#endif
}
UNPAD_INLINE F32 max(F32 a, F32 b) { return _mm512_maskz_max_ps(-1, a, b); }
UNPAD_INLINE F32 min(F32 a, F32 b) { return _mm512_maskz_min_ps(-1, a, b); }
UNPAD_INLINE I32 round_to_int(F32 x) { return (I32)_mm512_maskz_cvtps_epi32(-1, x); }
UNPAD_INLINE uint32_t mask_ge(F32 a, F32 b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }

UNPAD_INLINE F32 load_half(const uint16_t* from) {
  return _mm512_maskz_cvtph_ps(-1, _mm256_loadu_si256((const __m256i*)from));
}
UNPAD_INLINE void store_half(uint16_t* to, F32 x) {
  _mm256_storeu_si256((__m256i*)to, _mm512_maskz_cvtps_ph(-1, x, _MM_FROUND_TO_NEAREST_INT));
}
UNPAD_INLINE void store_int16(int16_t* to, I32 x) {
  typedef int16_t Halves __attribute__((vector_size(32)));
  store(to, __builtin_convertvector(x, Halves));
}
UNPAD_INLINE void store_int8(int8_t* to, I32 x) {
  _mm_storeu_si128((__m128i*)to, _mm512_maskz_cvtepi32_epi8(-1, (__m512i)x));
}

UNPAD_INLINE I32 load_int8(const void* from) {
  return (I32)_mm512_maskz_cvtepi8_epi32(-1, _mm_loadu_si128((const __m128i*)from));
}
UNPAD_INLINE U32 load_uint8(const void* from) { return (U32)load_int8(from) & 255; }
UNPAD_INLINE U16 load_uint8_words(const void* from) {
  return (U16)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i*)from)) & 255;
}
template <class Index>
UNPAD_INLINE U32 gather(const uint32_t* table, const Index* indices) {
  return (U32)__builtin_shufflevector(gather_eight(table, indices),
                                      gather_eight(table, indices + 8), 0, 1, 2, 3, 4, 5, 6, 7);
}
UNPAD_INLINE U32 lookup_bytes(const uint8_t* table, U32 indices) {
  const __m512i repeated = _mm512_maskz_broadcast_i32x4(-1, _mm_loadu_si128((const __m128i*)table));
  return (U32)_mm512_shuffle_epi8(repeated, (__m512i)indices);
}
UNPAD_INLINE U32 high_nibbles(U32 bytes) { return bytes >> 4 & 0x0f0f0f0f; }

UNPAD_INLINE I16 madd_bytes(U32 unsigned_bytes, U32 signed_bytes) {
  return (I16)_mm512_maddubs_epi16((__m512i)unsigned_bytes, (__m512i)signed_bytes);
}
UNPAD_INLINE I32 madd_words(U32 a, U32 b) { return (I32)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

#ifdef UNPAD_TARGET_AVX512_VNNI
#define UNPAD_SUMS_IN_INT32
UNPAD_INLINE I32 dot_accumulate(I32 sum, U32 quants, const int8_t* activations, int quad) {
  return (I32)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)quants,
                                  (__m512i)splat_u32(activations + 4 * quad));
}
#else
UNPAD_INLINE F32 splat_quad(const void* from) {
  return (F32)_mm512_maskz_broadcast_i32x4(-1, _mm_loadu_si128((const __m128i*)from));
}
#endif

template <class Vector>
UNPAD_INLINE void keep_in_register([[maybe_unused]] Vector& x) {
#ifdef __AVX512F__
  asm volatile("" : "+v"(x));
#endif
}

}  // namespace unpad::UNPAD_SIMD
