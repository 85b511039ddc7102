// Vectorised elementary functions, with a relative error of about 2e-7. NaN propagates.
#pragma once

#include "simd/simd.h"

namespace unpad::UNPAD_SIMD {

// exp for x <= 88. Exactly 1 at 0, and exactly 0 below -87.7.
UNPAD_INLINE F32 exp_below_88(F32 x) {
  x = max(splat(-88.0f), x);
  // x = n ln 2 + r. Adding `magic` leaves n + 127, the exponent field of 2^n, in the mantissa.
  const F32 magic = splat(12582912.0f + 127);
  const F32 shifted = fma(x, splat(1.44269504f), magic);
  const F32 n = shifted - magic;
  const F32 r = fma(n, splat(-1.42860677e-6f), fma(n, splat(-0.693145752f), x));
  F32 poly = fma(splat(8.29031505e-3f), r, splat(4.18978221e-2f));
  poly = fma(poly, r, splat(1.66676521e-1f));
  poly = fma(poly, r, splat(4.99991506e-1f));
  poly = fma(poly, r, splat(9.99999702e-1f));
  return fma(poly, r, splat(1.0f)) * (F32)((U32)shifted << 23);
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

}  // namespace unpad::UNPAD_SIMD
