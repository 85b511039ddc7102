// The SIMD wrapper that kernels are written against. Each ISA's header supplies:
//
//   kRegisters
//   kSignedQuants           whether the int8 multiply reads weights as s8 instead of u8
//   fma(a, b, c)            a * b + c
//   fma_in_place(c, a, b)   c = fma(a, b, c), in order and in c's register: GCC would spill
//   max(a, b), min(a, b)    b when either is NaN
//   round_to_int(x)         to nearest even, for |x| < 2^22
//   mask_ge(a, b)           a bit mask of the lanes where a >= b
//   load_half, store_half   IEEE binary16
//   load_int8, store_int8   one signed byte per lane
//   load_uint8              one unsigned byte per lane
//   load_uint8_words        one unsigned byte per 16-bit lane
//   store_int16             one int16 per lane
//   lookup_bytes            table[byte] for each byte, which must be below 16 (pshufb)
//   gather(table, indices)  table[indices[lane]]
//   high_nibbles            each byte shifted right by four
//   madd_bytes              quant x s8, adjacent pairs added; sums must fit int16 (pmaddubsw)
//   madd_words              s16 x s16, adjacent pairs added into int32 (pmaddwd)
//   keep_in_register(x)     stops the compiler from reordering the additions into x
//
// An ISA that defines UNPAD_SUMS_IN_INT32 supplies the first of these, and any other the second:
//
//   dot_accumulate(sum, quants, activations, quad)
//                           sum + each lane's 4 quants . activations[4 * quad, +4) (vpdpbusd)
//   splat_quad              four floats, repeated
//
// The build defines UNPAD_SIMD as the ISA's name, and UNPAD_TARGET_<NAME> for it and for its base.
// Kernels keep their helpers in an anonymous namespace, because every ISA compiles the same names.
#pragma once

#if defined(UNPAD_TARGET_AVX512)
#include "simd/avx512.h"
#elif defined(UNPAD_TARGET_AVX2)
#include "simd/avx2.h"
#elif defined(UNPAD_TARGET_NEON)
#include "simd/neon.h"
#else
#include "simd/portable.h"
#endif

#include <limits>
#include <type_traits>
#include <utility>

namespace unpad::UNPAD_SIMD {

// Whether dot_accumulate is a single instruction (VNNI or sdot).
constexpr bool kHasDot = kIsa != base_isa(kIsa);
// Whether there is an int8 matrix product (Arm's i8mm).
constexpr bool kHasMatrixDot = kIsa == Isa::kNeonI8mm;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

UNPAD_INLINE F32 splat(float value) { return value - F32{}; }

// Loads min(count, kLanes) floats. The other lanes get `fill`.
UNPAD_INLINE F32 load_partial(const float* from, int64_t count, float fill = 0) {
  if (count >= kLanes) [[likely]]
    return load(from);
  float lanes[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane < count ? from[lane] : fill;
  return load(lanes);
}

UNPAD_INLINE void store_partial(float* to, F32 x, int64_t count) {
  if (count >= kLanes) [[likely]]
    return store(to, x);
  float lanes[kLanes];
  store(lanes, x);
  for (int lane = 0; lane < count; ++lane) to[lane] = lanes[lane];
}

UNPAD_INLINE I32 lane_indices() {
  static constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<I32>(kIndices);
}

// Pinning an array's element itself would keep the whole array in memory.
UNPAD_INLINE U32 pinned(U32 x) {
  keep_in_register(x);
  return x;
}

// GCC would add into the product's register, and then move the sum back.
UNPAD_INLINE U32 add_in_place(U32 sum, U32 product) {
#ifdef UNPAD_TARGET_AVX2
  asm volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(product));
  return sum;
#else
  return pinned(sum + product);
#endif
}

// sum + madd_words(a, b), modulo 2^32.
UNPAD_INLINE U32 dot_words(U32 sum, U32 a, U32 b) {
#if defined(UNPAD_TARGET_AVX512_VNNI)
  return (U32)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#elif defined(UNPAD_TARGET_AVX_VNNI)
  return (U32)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
#else
  return sum + (U32)madd_words(a, b);
#endif
}

UNPAD_INLINE F32 to_float(I32 x) { return __builtin_convertvector(x, F32); }
UNPAD_INLINE F32 abs(F32 x) { return (F32)((U32)x & 0x7fffffff); }

// Lane i of the result is lane i ^ Distance.
template <int Distance, int... Lane>
UNPAD_INLINE F32 shuffle_xor(F32 x, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(x, x, (Lane ^ Distance)...);
}
template <int Distance>
UNPAD_INLINE F32 shuffle_xor(F32 x) {
  return shuffle_xor<Distance>(x, std::make_integer_sequence<int, kLanes>{});
}

// x & kMask. With only 16 registers, the mask stays in memory: GCC would spill an accumulator.
template <uint32_t kMask>
UNPAD_INLINE U32 and_constant(U32 x) {
#ifdef UNPAD_TARGET_AVX2
  static constexpr U32 kInMemory = {kMask, kMask, kMask, kMask, kMask, kMask, kMask, kMask};
  asm("vpand %2, %1, %0" : "=x"(x) : "x"(x), "m"(kInMemory));
  return x;
#else
  return x & kMask;
#endif
}

// The low nibbles, as indices for lookup_bytes. No byte may have its top bit set.
UNPAD_INLINE U32 index_nibbles(U32 bytes) {
#if defined(UNPAD_TARGET_AVX2) || defined(UNPAD_TARGET_AVX512)
  return bytes;  // pshufb ignores bits 4 to 6
#else
  return bytes & 0x0f0f0f0f;
#endif
}

// Interleaves the bytes of a and b within each 16-byte lane: its first 8 of each, or its last 8.
template <int kHalf, int... Byte>
UNPAD_INLINE U32 zip_bytes(U32 a, U32 b, std::integer_sequence<int, Byte...>) {
  return (U32)__builtin_shufflevector(
      (U8)a, (U8)b, (Byte / 16 * 16 + kHalf * 8 + Byte % 16 / 2 + Byte % 2 * int(sizeof a))...);
}
template <int kHalf>
UNPAD_INLINE U32 zip_bytes(U32 a, U32 b) {
  return zip_bytes<kHalf>(a, b, std::make_integer_sequence<int, sizeof a>{});
}

// The sum or maximum of all lanes, in every lane.
template <int Distance = kLanes / 2>
UNPAD_INLINE F32 broadcast_sum(F32 x) {
  if constexpr (Distance > 0) return broadcast_sum<Distance / 2>(x + shuffle_xor<Distance>(x));
  return x;
}
template <int Distance = kLanes / 2>
UNPAD_INLINE F32 broadcast_max(F32 x) {
  if constexpr (Distance > 0) return broadcast_max<Distance / 2>(max(x, shuffle_xor<Distance>(x)));
  return x;
}
UNPAD_INLINE float reduce_sum(F32 x) { return broadcast_sum(x)[0]; }
UNPAD_INLINE float reduce_max(F32 x) { return broadcast_max(x)[0]; }

// The first or the second kRun of every 2 * kRun lanes of a, then those of b.
template <int kRun, int kSecond, class Vector, int... Lane>
UNPAD_INLINE Vector alternate_runs(Vector a, Vector b, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(a, b, (Lane + (Lane / kRun + kSecond) * kRun)...);
}

// Lane i of the result combines all lanes of vector_of(i), in broadcast_sum's order. Far cheaper
// than a reduction for each.
template <int kCount = kLanes, class Combine, class VectorOf>
UNPAD_INLINE auto reduce_each(const Combine& combine, const VectorOf& vector_of, int first = 0) {
  if constexpr (kCount == 1) {
    return vector_of(first);
  } else {
    const auto a = reduce_each<kCount / 2>(combine, vector_of, first);
    const auto b = reduce_each<kCount / 2>(combine, vector_of, first + kCount / 2);
    constexpr std::make_integer_sequence<int, kLanes> lanes;
    return combine(alternate_runs<kLanes / kCount, 0>(a, b, lanes),
                   alternate_runs<kLanes / kCount, 1>(a, b, lanes));
  }
}
UNPAD_INLINE F32 sum_each(const F32* vectors) {
  return reduce_each([](F32 a, F32 b) { return a + b; }, [&](int i) { return vectors[i]; });
}
UNPAD_INLINE F32 max_each(const F32* vectors) {
  return reduce_each([](F32 a, F32 b) { return max(a, b); }, [&](int i) { return vectors[i]; });
}

// Turns a run-time count in [1, Max] into a constant: calls body(std::integral_constant<int,
// count>).
template <int Max, class Body>
UNPAD_INLINE void with_constant(int count, Body&& body) {
  if constexpr (Max > 1) {
    if (count < Max) return with_constant<Max - 1>(count, body);
  }
  body(std::integral_constant<int, Max>{});
}

}  // namespace unpad::UNPAD_SIMD

namespace unpad {
namespace simd = UNPAD_SIMD;
}
