// Arm NEON, with or without the dot product and i8mm extensions. simd.h describes the functions.
#pragma once

#include <arm_neon.h>

#define UNPAD_VECTOR_BYTES 16
#include "simd/types.h"

namespace unpad::UNPAD_SIMD {

constexpr int kRegisters = 32;
// A u8 x s8 dot product needs the i8mm extension, which Apple's M1 and Graviton2 lack.
constexpr bool kSignedQuants = true;

UNPAD_INLINE F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
UNPAD_INLINE void fma_in_place(F32& c, F32 a, F32 b) { c = fma(a, b, c); }
// Neither FMAX nor FMAXNM gives b for a NaN on either side.
UNPAD_INLINE F32 max(F32 a, F32 b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
UNPAD_INLINE F32 min(F32 a, F32 b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
UNPAD_INLINE I32 round_to_int(F32 x) { return vcvtnq_s32_f32(x); }
UNPAD_INLINE uint32_t mask_ge(F32 a, F32 b) {
  return vaddvq_u32((U32)vcgeq_f32(a, b) & U32{1, 2, 4, 8});
}

UNPAD_INLINE F32 load_half(const uint16_t* from) {
  return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8((const uint8_t*)from)));
}
UNPAD_INLINE void store_half(uint16_t* to, F32 x) {
  vst1_u8((uint8_t*)to, vreinterpret_u8_f16(vcvt_f16_f32(x)));
}
UNPAD_INLINE void store_int16(int16_t* to, I32 x) { store(to, vmovn_s32(x)); }
UNPAD_INLINE void store_int8(int8_t* to, I32 x) {
  const int16x4_t words = vmovn_s32(x);
  const int32_t bytes = vreinterpret_s32_s8(vmovn_s16(vcombine_s16(words, words)))[0];
  std::memcpy(to, &bytes, sizeof bytes);
}

UNPAD_INLINE I32 load_int8(const void* from) {
  const int8x8_t bytes = vreinterpret_s8_u32(uint32x2_t{load<uint32_t>(from), 0});
  return vmovl_s16(vget_low_s16(vmovl_s8(bytes)));
}
UNPAD_INLINE U32 load_uint8(const void* from) { return (U32)load_int8(from) & 255; }
UNPAD_INLINE U16 load_uint8_words(const void* from) {
  return vmovl_u8(vld1_u8((const uint8_t*)from));
}
template <class Index>
UNPAD_INLINE U32 gather(const uint32_t* table, const Index* indices) {
  return U32{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
}
UNPAD_INLINE U32 lookup_bytes(const uint8_t* table, U32 indices) {
  return (U32)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
}
UNPAD_INLINE U32 high_nibbles(U32 bytes) { return (U32)vshrq_n_u8((uint8x16_t)bytes, 4); }

UNPAD_INLINE I16 madd_bytes(U32 quants, U32 activations) {
  const int8x16_t left = (int8x16_t)quants, right = (int8x16_t)activations;
  return vpaddq_s16(vmull_s8(vget_low_s8(left), vget_low_s8(right)), vmull_high_s8(left, right));
}
UNPAD_INLINE I32 madd_words(U32 a, U32 b) {
  const int16x8_t left = (int16x8_t)a, right = (int16x8_t)b;
  return vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)),
                    vmull_high_s16(left, right));
}

#ifdef UNPAD_TARGET_NEON_I8MM
// sum + a b^T, where a and b are 2 x 8 bytes and sum is 2 x 2.
UNPAD_INLINE I32 smmla(I32 sum, U32 a, U32 b) {
  asm volatile("smmla %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
}
#endif

#define UNPAD_SUMS_IN_INT32
#if defined(UNPAD_TARGET_NEON_DOT) || defined(UNPAD_TARGET_NEON_I8MM)
// Inline assembly, because GCC adds register copies around the intrinsic.
template <int kQuad>
UNPAD_INLINE I32 sdot_lane(I32 sum, U32 quants, U32 quads) {
  asm volatile("sdot %0.4s, %1.16b, %2.4b[%3]" : "+w"(sum) : "w"(quants), "w"(quads), "n"(kQuad));
  return sum;
}

// One load covers four quads. `quad` is a constant once the caller's loop is unrolled.
UNPAD_INLINE I32 dot_accumulate(I32 sum, U32 quants, const int8_t* activations, int quad) {
  const U32 quads = load<U32>(activations + quad / 4 * 16);
  return quad % 4 == 0   ? sdot_lane<0>(sum, quants, quads)
         : quad % 4 == 1 ? sdot_lane<1>(sum, quants, quads)
         : quad % 4 == 2 ? sdot_lane<2>(sum, quants, quads)
                         : sdot_lane<3>(sum, quants, quads);
}
#else
UNPAD_INLINE I32 dot_accumulate(I32 sum, U32 quants, const int8_t* activations, int quad) {
  return vpadalq_s16(sum, madd_bytes(quants, splat_u32(activations + 4 * quad)));
}
#endif

template <class Vector>
UNPAD_INLINE void keep_in_register(Vector& x) {
  asm volatile("" : "+w"(x));
}

}  // namespace unpad::UNPAD_SIMD
