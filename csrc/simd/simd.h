// The vector vocabulary of the kernels. An instruction set's header supplies:
//
//   kIsa, kRegisters
//   kSignedLevels           whether products read a weight's level as s8, not u8
//   fma(a, b, c)            a * b + c
//   max(a, b), min(a, b)    b when either is NaN
//   round_to_int(x)         to nearest even, for |x| < 2^22
//   lanes_at_least(a, b)    a bit for each lane where a >= b
//   load_half, store_half   IEEE binary16
//   load_int8, store_int8   a signed byte for each lane
//   look_up_bytes           each byte, below 16, replaced by that entry of a table
//   high_nibbles            each byte shifted right by four
//   multiply_byte_pairs     level x s8, adjacent products summed; the sums must fit 16 bits
//   widen_pairs             adjacent 16-bit lanes summed into 32 bits
//   zeros()                 where add_dot starts; never a copy of a register that is kept for it
//   add_dot(sum, levels, activations, quad)
//                           sum + each lane's four levels times that quad of the activations
//   pin(x)                  keeps x in a register, so that the compiler leaves a sum's order alone
//
// A kernel keeps its helpers in an anonymous namespace, since every set compiles the same names.
#pragma once

#if defined(UNPAD_TARGET_AVX512) || defined(UNPAD_TARGET_AVX512_VNNI)
#include "simd/avx512.h"
#elif defined(UNPAD_TARGET_AVX2) || defined(UNPAD_TARGET_AVX_VNNI)
#include "simd/avx2.h"
#elif defined(UNPAD_TARGET_NEON) || defined(UNPAD_TARGET_NEON_DOT)
#include "simd/neon.h"
#else
#include "simd/portable.h"
#endif

#include <limits>
#include <type_traits>
#include <utility>

namespace unpad::UNPAD_SIMD {

// add_dot is one instruction, which sums into 32 bits.
constexpr bool kHasDot = kIsa != base_of(kIsa);

constexpr float kInfinity = std::numeric_limits<float>::infinity();

UNPAD_INLINE F32 splat(float value) { return value - F32{}; }

// The first `count` floats, which may be more than a vector holds; other lanes get `fill`.
UNPAD_INLINE F32 load_first(const float* from, int64_t count, float fill = 0) {
  if (count >= kLanes) [[likely]]
    return load(from);
  float lanes[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane < count ? from[lane] : fill;
  return load(lanes);
}

UNPAD_INLINE void store_first(float* to, F32 x, int64_t count) {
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

UNPAD_INLINE F32 to_float(I32 x) { return __builtin_convertvector(x, F32); }
UNPAD_INLINE F32 abs(F32 x) { return (F32)((U32)x & 0x7fffffff); }

// Lane i of the result is lane i ^ Distance.
template <int Distance, int... Lane>
UNPAD_INLINE F32 exchange(F32 x, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(x, x, (Lane ^ Distance)...);
}
template <int Distance>
UNPAD_INLINE F32 exchange(F32 x) {
  return exchange<Distance>(x, std::make_integer_sequence<int, kLanes>{});
}

// The sum or maximum of all lanes, in every lane.
template <int Distance = kLanes / 2>
UNPAD_INLINE F32 spread_sum(F32 x) {
  if constexpr (Distance > 0) return spread_sum<Distance / 2>(x + exchange<Distance>(x));
  return x;
}
template <int Distance = kLanes / 2>
UNPAD_INLINE F32 spread_max(F32 x) {
  if constexpr (Distance > 0) return spread_max<Distance / 2>(max(x, exchange<Distance>(x)));
  return x;
}
UNPAD_INLINE float reduce_sum(F32 x) { return spread_sum(x)[0]; }
UNPAD_INLINE float reduce_max(F32 x) { return spread_max(x)[0]; }

// Calls body(std::integral_constant<int, count>) for a count in [1, Most].
template <int Most, class Body>
UNPAD_INLINE void with_constant(int count, Body&& body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(std::integral_constant<int, Most>{});
}

}  // namespace unpad::UNPAD_SIMD

namespace unpad {
namespace simd = UNPAD_SIMD;
}
