// What attention prefetches while it works on one partition of the keys.
//
// Pages are not contiguous, so hardware cannot read ahead. Each product prefetches a part of each
// of the next few blocks of K or V: the last part of the next, the one before of the block after
// that, and so on. Several streams read faster than one.
#pragma once

#include "kernels/attention.h"

namespace unpad::UNPAD_SIMD {

class KVPrefetcher {
 public:
  // How many blocks must be added after the partition's own.
  static constexpr int kFollowing = kPartitionPages;

  KVPrefetcher(const KVCache& cache, int queries, int groups)
      : paired_(cache.is_paired()),
        groups_(groups),
        own_(cache.latent ? groups : 2 * groups),
        bytes_(cache.chunks() * cache.chunk_bytes()),
        scales_offset_(cache.int16_scales_offset()),
        // With a few queries, memory is the limit and would idle during the softmax. So the softmax
        // prefetches the tail of each V and of each following block. With four streams, that is
        // slower.
        tail_(queries > 1 && queries <= 8 && !cache.latent && !paired_ ? bytes_ * 3 / 16 : 0),
        softmax_steps_(2 * queries),
        next_tail_(groups) {}

  // In order of use: each group's K, each group's V, then the next partition's first blocks.
  void add(const uint8_t* block) { blocks_[count_++] = block; }

  // For the next product. The pair microkernel takes four streams, and the float one two.
  PrefetchStreams next_streams() {
    const uint8_t* const* next = blocks_ + ++current_;
    if (!paired_) return {{next[0] + (bytes_ - tail_) / 2, next[1]}, bytes_ - tail_};
    if (current_ < groups_ || current_ >= own_)
      __builtin_prefetch(*next + scales_offset_), __builtin_prefetch(*next + scales_offset_ + 64);
    const int part = bytes_ / 4;
    return {{next[0] + 3 * part, next[1] + 2 * part, next[2] + part, next[3]}, bytes_};
  }

  // Called twice for each query.
  void softmax_step() {
    if (!tail_) return;
    const int tails = groups_ + std::min(groups_, kFollowing);
    for (++step_; (next_tail_ - groups_) * softmax_steps_ < tails * step_; ++next_tail_) {
      const uint8_t* end = blocks_[next_tail_] + bytes_;
      for (const uint8_t* line = end - tail_; line < end; line += 64)
        __builtin_prefetch(line, 0, 2);
    }
  }

 private:
  const bool paired_;
  const int groups_, own_, bytes_, scales_offset_, tail_, softmax_steps_;
  int next_tail_, count_ = 0, current_ = 0, step_ = 0;
  const uint8_t* blocks_[2 * kPartitionPages * kBlockQueries + kFollowing];
};

}  // namespace unpad::UNPAD_SIMD
