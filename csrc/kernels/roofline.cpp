#include "kernels/roofline.h"

#include "kernels/bf16_dot.h"

namespace unpad {
using namespace simd;

namespace {

template <class Vector>
UNPAD_INLINE void do_not_optimise(Vector x) {
  volatile auto sink = x[0];
  (void)sink;
}

constexpr int kChains = 12;
constexpr bool kHasBf16Dot = kIsa == Isa::kAvx512Bf16 || kIsa == Isa::kNeonBf16;

// The ISA's fastest way to multiply bytes.
UNPAD_INLINE U16 multiply_add_bytes(U16 sum, U32 factor) {
#if defined(UNPAD_TARGET_NEON_I8MM)
  return (U16)smmla((I32)sum, factor, factor);
#elif defined(UNPAD_SUMS_IN_INT32)
  static constexpr int8_t kActivations[16] = {1, 2, 3, 4};
  if constexpr (kHasDot) return (U16)dot_accumulate((I32)sum, factor, kActivations, 0);
#endif
  return sum + (U16)madd_bytes((U32)sum, factor);
}

template <bool kInt8>
__attribute__((noinline)) void run_chains(int64_t rounds) {
  using Accumulator = std::conditional_t<kInt8, U16, F32>;
  Accumulator sums[kChains], all{};
  UNPAD_UNROLL
  for (int chain = 0; chain < kChains; ++chain) sums[chain] = (Accumulator)splat(chain);
  static constexpr float kFactor = 1e-3f;
  const F32 factor = splat(kFactor);
  for (int64_t round = 0; round < rounds; ++round) {
    UNPAD_UNROLL
    for (Accumulator& sum : sums) {
      if constexpr (kInt8)
        sum = multiply_add_bytes(sum, (U32)factor);
      else if constexpr (kHasBf16Dot)
        sum = dot_bf16(sum, (U32)factor, &kFactor);
      else
        sum = fma(factor, factor, sum);
    }
  }
  UNPAD_UNROLL
  for (Accumulator sum : sums) all += sum;
  do_not_optimise(all);
}

}  // namespace

template <>
void read_memory<kIsa>(const uint8_t* data, int64_t bytes, int streams, ThreadPool& pool) {
  constexpr int64_t kTaskBytes = 1 << 20, kBytesInFlight = 4096;
  pool.run(bytes / kTaskBytes, [&](int task, int) {
    const uint8_t* start = data + task * kTaskBytes;
    const int64_t length = kTaskBytes / streams;
    const int64_t distance = kBytesInFlight / streams;
    U32 sum{};
    for (int64_t at = 0; at < length; at += 64) {
      for (int stream = 0; stream < streams; ++stream) {
        const uint8_t* line = start + stream * length + at;
        __builtin_prefetch(line + distance);
        sum ^= load<U32>(line);
      }
    }
    do_not_optimise(sum);
  });
}

template <>
double peak_multiply_adds<kIsa>(bool int8, int64_t rounds, ThreadPool& pool) {
  pool.run(pool.threads(),
           [&](int, int) { int8 ? run_chains<true>(rounds) : run_chains<false>(rounds); });
  const int products = int8 ? 4 << kHasMatrixDot : 1 << kHasBf16Dot;
  return 2.0 * kLanes * products * kChains * rounds * pool.threads();
}

}  // namespace unpad
