// Rounding to bf16, and the dot product of pairs of it.
#pragma once

#include "kernels/float_microkernel.h"

namespace unpad::UNPAD_SIMD {

// In the low half of each lane. Rounds to nearest even. A NaN is made quiet, since rounding could
// turn it into a number.
UNPAD_INLINE U32 to_bf16(F32 x) {
  const U32 bits = (U32)x, rounded = bits + 0x7fff + (bits >> 16 & 1);
  return (x == x ? rounded : bits | 0x400000) >> 16;
}

UNPAD_INLINE void store_bf16(uint16_t* to, F32 x) {
  typedef uint16_t Halves __attribute__((vector_size(sizeof(F32) / 2)));
  store(to, __builtin_convertvector(to_bf16(x), Halves));
}

// sum + each lane's 2 weights . the 2 activations in the word at `pair`.
UNPAD_INLINE F32 dot_bf16(F32 sum, U32 weights, const float* pair) {
#if defined(UNPAD_TARGET_AVX512_BF16)
  return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)splat_u32(pair));
#elif defined(UNPAD_TARGET_NEON_BF16)
  // A plain load and a lane index, since a broadcast would take a vector pipe.
  asm("bfdot %0.4s, %1.8h, %2.2h[0]" : "+w"(sum) : "w"(weights), "w"(*pair));
  return sum;
#else
  // No faster than F32. It lets any processor test what is built on the instruction.
  const U32 activations = splat_u32(pair);
  sum = fma(widen_bf16(weights, 0), widen_bf16(activations, 0), sum);
  return fma(widen_bf16(weights, 1), widen_bf16(activations, 1), sum);
#endif
}

}  // namespace unpad::UNPAD_SIMD
