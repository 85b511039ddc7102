// Vectorised elementary functions, with a relative error of about 2e-7. NaN propagates.
#pragma once

#include "simd/simd.h"

namespace unpad::UNPAD_SIMD {

constexpr float kLog2E = 1.44269504f, kLn2 = 0.693147181f;

// results[i] = result(i). Vectors take each step of a function together, since one long dependency
// chain after another would fill the CPU's scheduler.
template <int kCount, class Result>
UNPAD_INLINE void in_step(F32 (&results)[kCount], const Result& result) {
  UNPAD_UNROLL
  for (int i = 0; i < kCount; ++i) {
    F32 value = result(i);
    if constexpr (kCount > 1) keep_in_register(value);
    results[i] = value;
  }
}

// exp of each x <= 88. Exactly 1 at 0, and exactly 0 below -87.7.
template <int kCount>
UNPAD_INLINE void exp_below_88(F32 (&x)[kCount]) {
  F32 shifted[kCount], n[kCount], poly[kCount];
  // x = n ln 2 + r. Adding `magic` leaves n + 127, the exponent field of 2^n, in the mantissa.
  const F32 magic = splat(12582912.0f + 127);
  in_step(x, [&](int i) { return max(splat(-88.0f), x[i]); });
  in_step(shifted, [&](int i) { return fma(x[i], splat(kLog2E), magic); });
  in_step(n, [&](int i) { return shifted[i] - magic; });
  in_step(x, [&](int i) { return fma(n[i], splat(-0.693145752f), x[i]); });
  in_step(x, [&](int i) { return fma(n[i], splat(-1.42860677e-6f), x[i]); });
  in_step(poly, [&](int i) { return fma(splat(8.29031505e-3f), x[i], splat(4.18978221e-2f)); });
  UNPAD_UNROLL
  for (float term : {1.66676521e-1f, 4.99991506e-1f, 9.99999702e-1f, 1.0f})
    in_step(poly, [&](int i) { return fma(poly[i], x[i], splat(term)); });
  in_step(x, [&](int i) { return poly[i] * (F32)((U32)shifted[i] << 23); });
}

// Within 3e-6 of 2^x, for each x <= 0 whose result is rounded to 16 bits. Exactly 1 at 0. It is at
// least 2^-100, since some CPUs are slow with subnormals.
template <int kCount>
UNPAD_INLINE void exp2_rough(F32 (&x)[kCount]) {
  in_step(x, [&](int i) { return max(splat(-100.0f), x[i]); });
#ifdef UNPAD_TARGET_AVX512
  F32 fraction[kCount], poly[kCount];
  in_step(fraction, [&](int i) {
    return _mm512_maskz_reduce_ps(-1, x[i], _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  });
  in_step(poly,
          [&](int i) { return fma(splat(0.0134266829f), fraction[i], splat(0.0522424765f)); });
  UNPAD_UNROLL
  for (float term : {0.241280198f, 0.693044841f, 1.0f})
    in_step(poly, [&](int i) { return fma(poly[i], fraction[i], splat(term)); });
  in_step(x, [&](int i) { return _mm512_maskz_scalef_ps(-1, poly[i], x[i]); });
#else
  in_step(x, [&](int i) { return x[i] * kLn2; });
  exp_below_88(x);
#endif
}

UNPAD_INLINE F32 exp_below_88(F32 x) {
  F32 one[] = {x};
  exp_below_88(one);
  return one[0];
}

UNPAD_INLINE F32 exp(F32 x) { return exp_below_88(min(splat(88.0f), x)); }

UNPAD_INLINE F32 sigmoid(F32 x) { return 1.0f / (1.0f + exp(-x)); }
UNPAD_INLINE F32 silu(F32 x) { return x / (1.0f + exp(-x)); }

// log(1 + e^x), as max(x, 0) + log(1 + t) with t = e^-|x| and log(1 + t) = 2 atanh(t / (2 + t)).
UNPAD_INLINE F32 softplus(F32 x) {
  const F32 t = exp(-abs(x));
  const F32 s = t / (2.0f + t), square = s * s;
  F32 poly = splat(2.0f / 13);
  for (float term : {2.0f / 11, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f})
    poly = fma(poly, square, splat(term));
  return fma(poly, s, max(F32{}, x));
}

UNPAD_INLINE F32 gelu_tanh(F32 x) {
  return x * sigmoid(x * fma(x * x, splat(0.0713548163f), splat(1.59576912f)));
}

// Uses Abramowitz and Stegun's formula 7.1.26 for erfc, whose absolute error is 1.5e-7.
UNPAD_INLINE F32 gelu(F32 x) {
  const F32 t = 1.0f / fma(abs(x), splat(0.3275911f * 0.70710678f), splat(1.0f));
  F32 poly = splat(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
    poly = fma(poly, t, splat(term));
  const F32 tail = 0.5f * poly * t * exp(-0.5f * x * x);
  return x * (x < 0 ? tail : 1.0f - tail);
}

// Within 2.2e-4 of gelu, far less than the error of int8 products, for a third of the work. The
// polynomial is a minimax fit of the normal distribution's CDF, which reaches 0 and 1 at -4 and 4.
UNPAD_INLINE F32 gelu_rough(F32 x) {
  const F32 clamped = max(splat(-4), min(splat(4), x)), square = clamped * clamped;
  F32 poly = splat(2.36806225e-8f);
  UNPAD_UNROLL
  for (float term : {-1.65262647e-6f, 4.9237224e-5f, -8.29199875e-4f, 8.86552859e-3f,
                     -6.48466215e-2f, 0.398172141f})
    poly = fma(poly, square, splat(term));
  return x * fma(poly, clamped, splat(0.5f));
}

}  // namespace unpad::UNPAD_SIMD
