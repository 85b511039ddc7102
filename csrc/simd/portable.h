// The fallback for any CPU, on the compiler's 128-bit vectors. simd.h describes the functions.
#pragma once

#define UNPAD_VECTOR_BYTES 16
#include "simd/types.h"

namespace unpad::portable {

constexpr int kRegisters = 16;
constexpr bool kSignedQuants = false;

UNPAD_INLINE F32 fma(F32 a, F32 b, F32 c) { return a * b + c; }
UNPAD_INLINE void fma_in_place(F32& c, F32 a, F32 b) { c = fma(a, b, c); }
UNPAD_INLINE F32 max(F32 a, F32 b) { return a > b ? a : b; }
UNPAD_INLINE F32 min(F32 a, F32 b) { return a < b ? a : b; }

// Adding 1.5 * 2^23 leaves the rounded value in the low bits of the mantissa.
UNPAD_INLINE I32 round_to_int(F32 x) { return (I32)((U32)(x + 12582912.0f) - 0x4b400000); }

UNPAD_INLINE uint32_t mask_ge(F32 a, F32 b) {
  const I32 bits = (a >= b) & I32{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
}

UNPAD_INLINE F32 load_half(const uint16_t* from) {
  const U32 half = {from[0], from[1], from[2], from[3]};
  const U32 magnitude = half & 0x7fff;
  const U32 normal = (magnitude << 13) + (112 << 23);
  const U32 subnormal = (U32)(__builtin_convertvector((I32)magnitude, F32) * 0x1p-24f);
  const U32 bits = magnitude < 0x400    ? subnormal
                   : magnitude < 0x7c00 ? normal
                                        : normal | 0x7f800000;
  return (F32)(bits | (half & 0x8000) << 16);
}

UNPAD_INLINE void store_half(uint16_t* to, F32 x) {
  const U32 magnitude = (U32)x & 0x7fffffff;
  const U32 normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const U32 subnormal = (U32)round_to_int((F32)magnitude * 0x1p24f);
  const U32 special = magnitude > 0x7f800000 ? U32{} + 0x7e00 : U32{} + 0x7c00;
  const U32 bits = magnitude < (113 << 23) ? subnormal : magnitude < (143 << 23) ? normal : special;
  const U32 half = bits | ((U32)x >> 16 & 0x8000);
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = half[lane];
}

UNPAD_INLINE void store_int16(int16_t* to, I32 x) {
  for (int lane = 0; lane < kLanes; ++lane) store(to + lane, int16_t(x[lane]));
}
UNPAD_INLINE void store_int8(int8_t* to, I32 x) {
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = x[lane];
}

UNPAD_INLINE I32 load_int8(const void* from) {
  const int8_t* bytes = (const int8_t*)from;
  return I32{bytes[0], bytes[1], bytes[2], bytes[3]};
}
UNPAD_INLINE U32 load_uint8(const void* from) { return (U32)load_int8(from) & 255; }
UNPAD_INLINE U16 load_uint8_words(const void* from) {
  typedef uint8_t Bytes __attribute__((vector_size(8)));
  return __builtin_convertvector(load<Bytes>(from), U16);
}
template <class Index>
UNPAD_INLINE U32 gather(const uint32_t* table, const Index* indices) {
  return U32{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
}
UNPAD_INLINE U32 lookup_bytes(const uint8_t* table, U32 indices) {
  U8 bytes = (U8)indices;
  for (int i = 0; i < 16; ++i) bytes[i] = table[bytes[i]];
  return (U32)bytes;
}
UNPAD_INLINE U32 high_nibbles(U32 bytes) { return bytes >> 4 & 0x0f0f0f0f; }

UNPAD_INLINE I16 madd_bytes(U32 unsigned_bytes, U32 signed_bytes) {
  const U16 left = (U16)unsigned_bytes, right = (U16)signed_bytes;
  return (I16)((left & 0xff) * (U16)((I16)(right << 8) >> 8) +
               (left >> 8) * (U16)((I16)right >> 8));
}
UNPAD_INLINE I32 madd_words(U32 a, U32 b) {
  const I32 even = ((I32)(a << 16) >> 16) * ((I32)(b << 16) >> 16);
  return (I32)((U32)even + (U32)(((I32)a >> 16) * ((I32)b >> 16)));
}
UNPAD_INLINE F32 splat_quad(const void* from) { return load(from); }

template <class Vector>
UNPAD_INLINE void keep_in_register(Vector&) {}

}  // namespace unpad::portable
