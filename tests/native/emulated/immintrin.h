// Replaces the compiler's header: emulates AVX-512, its bf16 and both kinds of VNNI with SIMDe on
// AVX2.
#pragma once

#include_next <immintrin.h>

#define SIMDE_X86_AVX512F_ENABLE_NATIVE_ALIASES
#define SIMDE_X86_AVX512BW_ENABLE_NATIVE_ALIASES
#define SIMDE_X86_AVX512DQ_ENABLE_NATIVE_ALIASES
#define SIMDE_X86_AVX512VL_ENABLE_NATIVE_ALIASES
#define SIMDE_X86_AVX512VNNI_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// AVX-VNNI's dpbusd is AVX-512 VNNI's with a different encoding.
#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#undef _mm256_dpwssd_avx_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32

// SIMDe 0.7's alias takes the wrong arguments.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// Intrinsics that SIMDe 0.7 lacks, built from AVX2 halves. The kernels only ever pass a full mask.
namespace emulated {

template <class Whole, class Half>
Whole joined(Half low, Half high) {
  const Half halves[] = {low, high};
  return __builtin_bit_cast(Whole, halves);
}

template <class Half, class Whole>
Half half(Whole x, int index) {
  Half part;
  __builtin_memcpy(&part, (const char*)&x + index * sizeof part, sizeof part);
  return part;
}

inline __m512i cvtps_epi32(__m512 x) {
  return joined<__m512i>(_mm256_cvtps_epi32(half<__m256>(x, 0)),
                         _mm256_cvtps_epi32(half<__m256>(x, 1)));
}
inline __m512 cvtph_ps(__m256i x) {
  return joined<__m512>(_mm256_cvtph_ps(half<__m128i>(x, 0)), _mm256_cvtph_ps(half<__m128i>(x, 1)));
}
template <int kRounding>
__m256i cvtps_ph(__m512 x) {
  return joined<__m256i>(_mm256_cvtps_ph(half<__m256>(x, 0), kRounding),
                         _mm256_cvtps_ph(half<__m256>(x, 1), kRounding));
}
inline __m512i cvtepi8_epi32(__m128i x) {
  return joined<__m512i>(_mm256_cvtepi8_epi32(x), _mm256_cvtepi8_epi32(_mm_srli_si128(x, 8)));
}
inline __m128i cvtepi32_epi8(__m512i x) {
  return (__m128i) __builtin_convertvector((__v16si)x, __v16qi);
}
template <int kRounding>
__m512 reduce_ps(__m512 x) {
  const __m512 rest = x - joined<__m512>(_mm256_round_ps(half<__m256>(x, 0), kRounding),
                                         _mm256_round_ps(half<__m256>(x, 1), kRounding));
  return (x == x) & (rest != rest) ? __m512{} : rest;  // infinities leave 0
}
// As the manual defines it: the odd input first, and each step rounded.
inline __m512 dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  for (int lane = 0; lane < 16; ++lane) {
    for (int shift : {0, 16}) {
      const auto widened = [&](__m512bh x) {
        return __builtin_bit_cast(float, ((__v16su)x)[lane] << shift & 0xffff0000);
      };
      sum[lane] = __builtin_fmaf(widened(a), widened(b), sum[lane]);
    }
  }
  return sum;
}

}  // namespace emulated

#define _mm512_dpbf16_ps emulated::dpbf16_ps
#undef _mm512_maskz_cvtps_ph
#undef _mm512_maskz_reduce_ps
#define _mm512_maskz_cvtps_epi32(mask, x) emulated::cvtps_epi32(x)
#define _mm512_maskz_cvtph_ps(mask, x) emulated::cvtph_ps(x)
#define _mm512_maskz_cvtps_ph(mask, x, rounding) emulated::cvtps_ph<rounding>(x)
#define _mm512_maskz_cvtepi8_epi32(mask, x) emulated::cvtepi8_epi32(x)
#define _mm512_maskz_cvtepi32_epi8(mask, x) emulated::cvtepi32_epi8(x)
#define _mm512_maskz_reduce_ps(mask, x, rounding) emulated::reduce_ps<rounding>(x)
