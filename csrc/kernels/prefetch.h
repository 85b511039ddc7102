// Software prefetching inside the matmul microkernels, to overlap memory latency with arithmetic.
//
// Cache lines are prefetched into L1, one or two between groups of multiplies. On a Skylake Xeon
// that read 10% faster than bursts into L2 with one row, and 25% faster with four rows.
#pragma once

#include <algorithm>

#include "kernels/streams.h"
#include "simd/simd.h"

namespace unpad::UNPAD_SIMD {

// How many bytes ahead in each stream a memory-bound microkernel prefetches.
constexpr int kPrefetchDistance = kStreams == 1 ? 5 << 10 : 768;

struct Prefetch {
  const uint8_t* next = nullptr;  // in the first stream
  int bytes = 0;                  // to prefetch per block of weights, in all streams together
};

// Prefetch policies. For each block, a microkernel calls start_block(), then advance(step) for
// steps 0 to 7 in each pass over the block.

// Issues a block's prefetches at once. Cheapest when many tiles split the prefetching.
class BurstPrefetcher {
 public:
  BurstPrefetcher(Prefetch prefetch, int64_t stream_stride)
      : next_(prefetch.next), bytes_(prefetch.bytes / kStreams), stream_stride_(stream_stride) {}

  __attribute__((always_inline)) void start_block() {
    for (int offset = 0; offset < bytes_; offset += 64) {
      for (int stream = 0; stream < kStreams; ++stream)
        __builtin_prefetch(next_ + offset + stream * stream_stride_);
    }
    next_ += bytes_;
  }
  void advance(int) {}

 private:
  const uint8_t* next_;
  const int64_t bytes_, stream_stride_;
};

// Spreads the prefetches over the steps, taking the streams in turn; several passes divide the
// streams, or a lone stream's lines. Their number suits kMaxBytes per block; with fewer bytes, some
// hit the same line twice.
template <int kMaxBytes, int kPasses>
class InterleavedPrefetcher {
 public:
  InterleavedPrefetcher(Prefetch prefetch, int64_t stream_stride)
      : next_(prefetch.next),
        bytes_(prefetch.bytes / kStreams),
        step_(ceil_div(bytes_, kLines * ceil_div(kPasses, kStreams))),
        stream_stride_(stream_stride) {}

  __attribute__((always_inline)) void start_block() { address_ = next_, next_ += bytes_; }
  __attribute__((always_inline)) void advance(int step) {
    for (int i = step * kPerPass / 8; i < (step + 1) * kPerPass / 8; ++i) {
      __builtin_prefetch(address_ + i % kPassStreams * stream_stride_);
      if ((i + 1) % kPassStreams == 0) address_ += step_;
    }
    if (kStreams > 1 && step == 7) address_ += kPassStreams * stream_stride_ - kLines * step_;
  }

 private:
  static constexpr int kLines = ceil_div(kMaxBytes, 64 * std::max(kStreams, kPasses));
  static constexpr int kPassStreams = ceil_div(kStreams, kPasses), kPerPass = kLines * kPassStreams;

  const uint8_t *next_, *address_ = nullptr;
  const int64_t bytes_, step_, stream_stride_;
};

// For a microkernel whose caller prefetches.
struct NoPrefetcher {
  NoPrefetcher(Prefetch, int64_t) {}
  void start_block() {}
  void advance(int) {}
};

// A microkernel prefetches only ahead of its position. This fetches a panel's first weights.
inline void prefetch_start(const Matrix& matrix, int panel) {
  BurstPrefetcher({stream_position(matrix, matrix.first_block(panel)), 2048}, matrix.stream_stride)
      .start_block();
}

// The prefetch of the first of `tiles` that share `bytes` per block, from `next` on.
inline Prefetch split_prefetch(const uint8_t* next, int bytes, int tiles) {
  return {next, int(round_up(ceil_div(bytes, tiles), kStreams))};
}

}  // namespace unpad::UNPAD_SIMD
