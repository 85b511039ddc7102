// Software prefetching inside the matmul microkernels, to overlap memory latency with arithmetic.
//
// Cache lines are prefetched into L1, one or two between groups of multiplies. On a Skylake Xeon
// that read 10% faster than bursts into L2 with one row, and 25% faster with four rows.
#pragma once

#include <cstdint>

#include "runtime/check.h"

namespace unpad {

// How many bytes ahead a memory-bound microkernel prefetches.
constexpr int kPrefetchDistance = 5 << 10;

struct Prefetch {
  const uint8_t* next = nullptr;
  int bytes = 0;  // to prefetch per block of weights
};

// Three prefetch policies. For each block, a microkernel calls start_block(), then advance(step)
// for steps 0 to 7 in each pass over the block.

// Issues a block's prefetches at once. Cheapest when many tiles split the prefetching.
class BurstPrefetcher {
 public:
  explicit BurstPrefetcher(Prefetch prefetch) : prefetch_(prefetch) {}

  __attribute__((always_inline)) void start_block() {
    for (int offset = 0; offset < prefetch_.bytes; offset += 64)
      __builtin_prefetch(prefetch_.next + offset);
    prefetch_.next += prefetch_.bytes;
  }
  void advance(int) {}

 private:
  Prefetch prefetch_;
};

// Spreads the prefetches over the steps. Their number suits kMaxBytes per block; with fewer bytes,
// some hit the same cache line twice.
template <int kMaxBytes, int kPasses>
class InterleavedPrefetcher {
 public:
  explicit InterleavedPrefetcher(Prefetch prefetch)
      : prefetch_(prefetch), stride_(ceil_div(prefetch.bytes, kPerPass * kPasses)) {}

  __attribute__((always_inline)) void start_block() {
    address_ = prefetch_.next, prefetch_.next += prefetch_.bytes;
  }
  __attribute__((always_inline)) void advance(int step) {
    for (int i = step * kPerPass / 8; i < (step + 1) * kPerPass / 8; ++i, address_ += stride_)
      __builtin_prefetch(address_);
  }

 private:
  static constexpr int kPerPass = ceil_div(kMaxBytes, 64 * kPasses);

  Prefetch prefetch_;
  const int64_t stride_;
  const uint8_t* address_ = nullptr;
};

// Prefetches exactly kBytes per block, in one pass, alternating between two 4 KiB pages. The
// hardware prefetcher stays within a page, so two pages keep more requests in flight.
template <int kBytes>
class TwoPagePrefetcher {
 public:
  explicit TwoPagePrefetcher(Prefetch prefetch) {
    const uintptr_t start = uintptr_t(prefetch.next) + kPage / 4;
    address_ = start - start % (2 * kPage) + start % (2 * kPage) / 2;
  }

  void start_block() {}
  __attribute__((always_inline)) void advance(int step) {
    for (int i = step * kPairs / 8; i < (step + 1) * kPairs / 8; ++i) {
      __builtin_prefetch(reinterpret_cast<const void*>(address_));
      __builtin_prefetch(reinterpret_cast<const void*>(address_ + kPage));
      address_ += (i + 1) * kBytes / 2 / kPairs - i * kBytes / 2 / kPairs;
      address_ += address_ & kPage;
    }
  }

 private:
  static constexpr int kPage = 4096, kPairs = ceil_div(kBytes, 128);

  uintptr_t address_;
};

}  // namespace unpad
