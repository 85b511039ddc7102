// Attention over paged keys and values. Visibility comes from positions: there is no mask.
//
// For each layer and head, a page holds the keys as [dimension][32 tokens], then the values as
// [32 dimensions' chunk][32 tokens][32]. Both are a matrix's strips, so scores and mixing are the
// same product as a projection's, and any number of queries can pass over a page together.
#pragma once

#include <algorithm>

#include "kernels/matrix.h"

namespace unpad {

constexpr int kPageTokens = 32;
constexpr int kMaxHeadSize = 1024;
// Keys are taken in spans that start at multiples of this, and the spans are merged in order, so
// neither grouping queries nor splitting keys between threads changes a bit.
constexpr int kSpanPages = 8;
constexpr int kSpan = kSpanPages * kPageTokens;

// A Q8_0 chunk of keys or values starts with a float scale for each token.
enum class CacheType { kFloat32, kFloat16, kQ8_0 };

// One layer's part of every page of a pool.
struct Cache {
  uint8_t* data;
  int64_t page_stride;
  int heads;
  int head_size;
  int window;  // 0 for none
  CacheType type;

  int chunks() const { return ceil_div(head_size, kStrip); }
  int64_t chunk_bytes() const {
    return kPageTokens * (type == CacheType::kQ8_0      ? kStrip + 4
                          : type == CacheType::kFloat16 ? 2 * kStrip
                                                        : 4 * kStrip);
  }
  int64_t key_bytes() const {
    return type == CacheType::kQ8_0 ? chunks() * chunk_bytes() : head_size * chunk_bytes() / kStrip;
  }
  int64_t head_bytes() const { return key_bytes() + chunks() * chunk_bytes(); }
  uint8_t* keys(int64_t page, int head) const {
    return data + page * page_stride + head * head_bytes();
  }
  int first_visible(int position) const { return window ? std::max(0, position - window + 1) : 0; }
};

// Each row's position, and where its sequence's pages are listed.
struct Places {
  const int32_t* positions;
  const int32_t* sequences;
  const int32_t* page_offsets;
  const int32_t* all_pages;

  const int32_t* pages(int row) const { return all_pages + page_offsets[sequences[row]]; }
};

struct CacheWrite {
  Cache cache;
  Places places;
  Rows keys, values;
  Rows angles;  // optional
};

struct Attention {
  Cache cache;
  Places places;
  Rows queries, out;
  Rows angles;  // optional
  float scale;
  const float* slopes;  // optional; ALiBi's, by query head
  bool share_pages;     // lets sequences that begin with the same page pass over it together
  uint8_t* shared;      // attention_shared_bytes
};

constexpr int kBlockQueries = 48;
// Spans' results that can wait to be merged. Fixed, so that no buffer grows with the context.
constexpr int kWaitingResults = 1024;

inline int block_rows(int group) { return std::max(1, kBlockQueries / group); }

inline int64_t attention_scratch_bytes(const Cache& cache, int group) {
  return int64_t{block_rows(group)} * group * (kSpan + 3 * cache.chunks() * kStrip + 32) * 4;
}

inline int64_t attention_shared_bytes(const Cache& cache, int rows) {
  return int64_t{kWaitingResults} * (cache.chunks() * kStrip + 16) * 4 + (rows + 1) * 4;
}

template <Isa>
void write_cache(const CacheWrite& op, const Workspace& workspace);

template <Isa>
void attend(const Attention& op, const Workspace& workspace);

}  // namespace unpad
