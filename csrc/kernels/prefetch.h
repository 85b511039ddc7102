// Asking for memory from inside a product, so that waiting and work overlap.
//
// Lines go to the first-level cache, one or two between each bit of arithmetic. On a Skylake Xeon
// that read a tenth faster than bursts into the second level with one row, and a quarter with four.
#pragma once

#include <cstdint>

#include "runtime/check.h"

namespace unpad {

// How far ahead of itself a product reads when memory is the limit.
constexpr int kStreamAhead = 5 << 10;

struct Prefetch {
  const uint8_t* next = nullptr;
  int bytes = 0;  // per block of the product
};

// Three ways to fetch. A product calls start_block(), then advance(step) for steps 0 to 7 in each
// pass over the block.

// All of a block's share at once: the cheapest way where there are many tiles to share the work.
class FetchInBursts {
 public:
  explicit FetchInBursts(Prefetch prefetch) : prefetch_(prefetch) {}

  __attribute__((always_inline)) void start_block() {
    for (int at = 0; at < prefetch_.bytes; at += 64) __builtin_prefetch(prefetch_.next + at);
    prefetch_.next += prefetch_.bytes;
  }
  void advance(int) {}

 private:
  Prefetch prefetch_;
};

// Enough requests for kMostBytes a block. With fewer bytes, some ask for a line again.
template <int kMostBytes, int kPasses>
class FetchEvenly {
 public:
  explicit FetchEvenly(Prefetch prefetch)
      : prefetch_(prefetch), hop_(ceil_div(prefetch.bytes, kPerPass * kPasses)) {}

  __attribute__((always_inline)) void start_block() {
    at_ = prefetch_.next, prefetch_.next += prefetch_.bytes;
  }
  __attribute__((always_inline)) void advance(int step) {
    for (int i = step * kPerPass / 8; i < (step + 1) * kPerPass / 8; ++i, at_ += hop_)
      __builtin_prefetch(at_);
  }

 private:
  static constexpr int kPerPass = ceil_div(kMostBytes, 64 * kPasses);

  Prefetch prefetch_;
  const int64_t hop_;
  const uint8_t* at_ = nullptr;
};

// Exactly kBytes a block, in one pass, from two pages of 4 KiB in turn. The processor's own
// prefetcher works within a page, so two pages keep more requests under way.
template <int kBytes>
class FetchFromTwoPages {
 public:
  explicit FetchFromTwoPages(Prefetch prefetch) {
    const uintptr_t start = uintptr_t(prefetch.next) + kPage / 4;
    at_ = start - start % (2 * kPage) + start % (2 * kPage) / 2;
  }

  void start_block() {}
  __attribute__((always_inline)) void advance(int step) {
    for (int i = step * kPairs / 8; i < (step + 1) * kPairs / 8; ++i) {
      __builtin_prefetch(reinterpret_cast<const void*>(at_));
      __builtin_prefetch(reinterpret_cast<const void*>(at_ + kPage));
      at_ += (i + 1) * kBytes / 2 / kPairs - i * kBytes / 2 / kPairs;
      at_ += at_ & kPage;
    }
  }

 private:
  static constexpr int kPage = 4096, kPairs = ceil_div(kBytes, 128);

  uintptr_t at_;
};

}  // namespace unpad
