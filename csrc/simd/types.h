// Vector types of the ISA being compiled. Arithmetic, comparisons and ?: work lane by lane, and
// casts between the types are bit casts.
#pragma once

#include <cstdint>
#include <cstring>

#include "runtime/isa.h"

#define UNPAD_INLINE inline __attribute__((always_inline))
#define UNPAD_UNROLL _Pragma("GCC unroll 32")
#define UNPAD_NO_UNROLL _Pragma("GCC unroll 1")
#define UNPAD_QUOTED(name) #name
#define UNPAD_NAME_OF(macro) UNPAD_QUOTED(macro)

namespace unpad::UNPAD_SIMD {

constexpr Isa kIsa = isa_named(UNPAD_NAME_OF(UNPAD_SIMD));
constexpr int kLanes = UNPAD_VECTOR_BYTES / 4;

typedef float F32 __attribute__((vector_size(UNPAD_VECTOR_BYTES)));
typedef int32_t I32 __attribute__((vector_size(UNPAD_VECTOR_BYTES)));
typedef uint32_t U32 __attribute__((vector_size(UNPAD_VECTOR_BYTES)));
typedef int16_t I16 __attribute__((vector_size(UNPAD_VECTOR_BYTES)));
typedef uint16_t U16 __attribute__((vector_size(UNPAD_VECTOR_BYTES)));
typedef uint8_t U8 __attribute__((vector_size(UNPAD_VECTOR_BYTES)));

template <class Vector = F32>
UNPAD_INLINE Vector load(const void* from) {
  Vector x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

template <class Vector>
UNPAD_INLINE void store(void* to, Vector x) {
  std::memcpy(to, &x, sizeof x);
}

UNPAD_INLINE U32 splat_u32(const void* from) {
#ifdef UNPAD_TARGET_AVX2
  // On a Zen 3, integer matmuls are up to 1% faster with the float form.
  return (U32)_mm256_broadcast_ss((const float*)from);
#else
  return U32{} + load<uint32_t>(from);
#endif
}

}  // namespace unpad::UNPAD_SIMD
