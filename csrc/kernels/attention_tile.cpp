#include "kernels/attention_tile.h"

#include "kernels/attention_softmax.h"

#ifdef UNPAD_TARGET_AVX512_VNNI
namespace unpad {
using namespace simd;

namespace {

constexpr int kPagePairs = kPageTokens / 2, kChunkBytes = kPagePairs * kQuadBytes;
static_assert(kPanel == 2 * kLanes && kPageTokens == kPanel);

// Adds an even number of pairs of each row of x, times as many of each of kChunks chunks. Meanwhile
// it prefetches as many bytes from `next` on.
template <int kRows, int kChunks>
UNPAD_INLINE void add_pairs(U32 (&sums)[kRows][2 * kChunks], const float* x, int pairs,
                            const uint8_t* weights, const uint8_t* next) {
  UNPAD_NO_UNROLL
  for (const float* const end = x + pairs; x != end; x += 2) {
    UNPAD_UNROLL
    for (int pair = 0; pair < 2; ++pair, weights += kQuadBytes, next += kChunks * kQuadBytes) {
      U32 vectors[2 * kChunks];
      UNPAD_UNROLL
      for (int v = 0; v < 2 * kChunks; ++v) {
        __builtin_prefetch(next + v * sizeof(U32));
        vectors[v] = pinned(load<U32>(weights + v / 2 * kChunkBytes + v % 2 * sizeof(U32)));
      }
      UNPAD_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const U32 both = splat_u32(x + r * kPanel + pair);
        UNPAD_UNROLL
        for (int v = 0; v < 2 * kChunks; ++v)
          sums[r][v] = pinned(dot_words(sums[r][v], both, vectors[v]));
      }
    }
  }
}

// The pages that some query sees, and those that every query sees whole.
struct TilePages {
  int first = kPartitionPages, end = 0, first_whole = 0, end_whole = kPartitionPages;

  explicit TilePages(const AttentionTile& tile) {
    for (int i = 0; i < tile.count; ++i) {
      const int oldest = tile.first_keys[i], newest = tile.last_keys[i];
      first_whole = std::max(first_whole, (oldest + kPageTokens - 1) / kPageTokens);
      end_whole = std::min(end_whole, (newest + 1) / kPageTokens);
      if (oldest > newest) continue;
      first = std::min(first, oldest / kPageTokens), end = std::max(end, newest / kPageTokens + 1);
    }
  }
  bool is_whole(int page) const { return first_whole <= page && page < end_whole; }
};

// Writes the scores, and each query's largest in the whole pages.
template <int kRows>
__attribute__((noinline)) void multiply_keys(const AttentionTile& tile, TilePages pages,
                                             F32* largest) {
  const int pairs = tile.cache.key_pairs(), block_floats = tile.block_queries * kPanel;
  const int64_t scales_offset = tile.cache.int16_scales_offset();
  const float* const queries = tile.queries + tile.first_query * kPanel;
  const float* const last_chunk = queries + (tile.cache.chunks() - 1) * block_floats;
  float query_scales[kRows];
  for (int r = 0; r < kRows; ++r) {
    query_scales[r] = last_chunk[r * kPanel + kPanel - 1] * kLog2E;
    largest[r] = splat(-kInfinity);
  }
  for (int page = pages.first; page < pages.end; ++page) {
    const uint8_t* const keys = tile.pages[page];
    const uint8_t* const next = page + 1 < pages.end
                                    ? tile.pages[page + 1]
                                    : tile.pages[pages.first] + tile.cache.key_bytes();
    __builtin_prefetch(keys + scales_offset), __builtin_prefetch(keys + scales_offset + 64);
    U32 sums[kRows][2] = {};
    for (int pair = 0; pair < pairs; pair += kPanel)
      add_pairs<kRows, 1>(sums, queries + pair / kPanel * block_floats,
                          std::min(kPanel, pairs - pair), keys + pair * kQuadBytes,
                          next + pair * kQuadBytes);
    const F32 scales[] = {key_scales(load<U32>(keys + scales_offset)),
                          key_scales(load<U32>(keys + scales_offset + sizeof(U32)))};
    float* const scores = tile.scores + page * kRows * kPageTokens;
    const bool whole = pages.is_whole(page);
    UNPAD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const F32 low = to_float((I32)sums[r][0]) * scales[0] * query_scales[r];
      const F32 high = to_float((I32)sums[r][1]) * scales[1] * query_scales[r];
      store(scores + r * kPageTokens, low), store(scores + r * kPageTokens + kLanes, high);
      if (whole) largest[r] = max(max(high, low), largest[r]);
    }
  }
}

void softmax(const AttentionTile& tile, TilePages pages, F32 (&largest)[kLanes],
             const SoftmaxAccumulator& out) {
  const uint32_t* scales[kPartitionPages];
  for (int page = pages.first; page < pages.end; ++page)
    scales[page] = (const uint32_t*)(tile.pages[page] + tile.cache.int16_scales_offset());
  QueryScores batch[kLanes];
  int count = 0;
  for (int i = 0; i < tile.count; ++i) {
    const int query = tile.first_query + i;
    const ScoreRow row{tile.scores + i * kPageTokens, tile.count * kPageTokens, tile.first_keys[i],
                       tile.last_keys[i], scales};
    if (row.first > row.last) {
      out.row_max(query) = -kInfinity, out.row_sum(query) = 0;
      continue;
    }
    largest[count] = largest[i];
    if (row.first != pages.first_whole * kPageTokens ||
        row.last != pages.end_whole * kPageTokens - 1)
      row.mask(-kInfinity), largest[count] = row.maximum();
    for (int page = pages.first; page < row.first_page(); ++page) row.clear(page);
    for (int page = row.end_page(); page < pages.end; ++page) row.clear(page);
    batch[count++] = {row, query};
  }
  scores_to_weights<true>(batch, count, largest, out, [] {});
}

// Writes chunks [chunk, +kChunks) of the output.
template <int kRows, int kChunks>
__attribute__((noinline)) void multiply_values(const AttentionTile& tile, TilePages pages,
                                               int chunk, const SoftmaxAccumulator& out) {
  const int64_t offset = tile.cache.key_bytes() + chunk * kChunkBytes;
  const uint8_t* const afterwards = chunk + kChunks < out.chunks
                                        ? tile.pages[pages.first] + offset + kChunks * kChunkBytes
                                        : tile.next_keys;
  U32 sums[kRows][2 * kChunks] = {};
  for (int page = pages.first; page < pages.end; ++page)
    add_pairs<kRows, kChunks>(sums, tile.scores + page * kRows * kPageTokens, kPagePairs,
                              tile.pages[page] + offset,
                              page + 1 < pages.end ? tile.pages[page + 1] + offset : afterwards);
  float* const to = out.chunk(chunk, tile.first_query);
  const int stride = out.queries * kPanel;
  UNPAD_UNROLL
  for (int r = 0; r < kRows; ++r) {
    UNPAD_UNROLL
    for (int v = 0; v < 2 * kChunks; ++v)
      store(to + v / 2 * stride + r * kPanel + v % 2 * kLanes, sums[r][v]);
  }
}

}  // namespace

template <>
void attend_tile<kIsa>(const AttentionTile& tile) {
  const SoftmaxAccumulator out{tile.out, tile.block_queries, tile.cache.chunks()};
  const TilePages pages(tile);
  F32 largest[kLanes];
  with_constant<AttentionTile::kMaxQueries>(
      tile.count, [&](auto rows) { multiply_keys<rows()>(tile, pages, largest); });
  softmax(tile, pages, largest, out);
  if (pages.first >= pages.end) return;
  with_constant<AttentionTile::kMaxQueries>(tile.count, [&](auto rows) {
    int chunk = 0;
    if constexpr (rows() <= 6) {
      for (; chunk + 2 <= out.chunks; chunk += 2)
        multiply_values<rows(), 2>(tile, pages, chunk, out);
    }
    for (; chunk < out.chunks; ++chunk) multiply_values<rows(), 1>(tile, pages, chunk, out);
  });
}

}  // namespace unpad
#endif
