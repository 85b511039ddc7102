#include "kernels/limits.h"

#include "simd/simd.h"

namespace unpad {
using namespace simd;

namespace {

template <class Vector>
UNPAD_INLINE void keep(Vector x) {
  volatile auto sink = x[0];
  (void)sink;
}

}  // namespace

template <>
void read_memory<kIsa>(const uint8_t* data, int64_t bytes, int streams, ThreadPool& pool) {
  constexpr int64_t kTaskBytes = 1 << 20, kAhead = 4096;
  pool.run(bytes / kTaskBytes, [&](int task, int) {
    const uint8_t* start = data + task * kTaskBytes;
    const int64_t length = kTaskBytes / streams;
    U32 sum{};
    for (int64_t at = 0; at < length; at += 64) {
      for (int stream = 0; stream < streams; ++stream) {
        const uint8_t* line = start + stream * length + at;
        __builtin_prefetch(line + kAhead, 0, 2);
        sum ^= load<U32>(line);
      }
    }
    keep(sum);
  });
}

template <>
double multiply_registers<kIsa>(bool int8, int64_t rounds, ThreadPool& pool) {
  constexpr int kChains = 12;
  pool.run(pool.threads(), [&](int task, int) {
    F32 sums[kChains], factor = splat(1e-3f + task);
    for (int chain = 0; chain < kChains; ++chain) sums[chain] = splat(chain);
    for (int64_t round = 0; round < rounds && !int8; ++round) {
      UNPAD_UNROLL
      for (F32& sum : sums) sum = fma(factor, factor, sum);
    }
    for (int64_t round = 0; round < rounds && int8; ++round) {
      UNPAD_UNROLL
      for (F32& sum : sums) {
        pin(factor);
        sum = (F32)((U16)sum + (U16)multiply_byte_pairs((U32)factor, (U32)factor));
        pin(sum);
      }
    }
    UNPAD_UNROLL
    for (F32 sum : sums) keep(sum);
  });
  return 2.0 * kLanes * (int8 ? 4 : 1) * kChains * rounds * pool.threads();
}

}  // namespace unpad
