// Paged attention with an online softmax. The keys that a query sees (causal, full or in a sliding
// window) are computed from positions, so there is no mask tensor.
//
// For each layer and KV head, a page holds K as [head dimension][32 tokens], then V as
// [chunk of 32 dimensions][32 tokens][32]. Both have the layout of weight panels (matrix.h), so Q
// K^T and P V use the float GEMM microkernel, and one read of a page serves many queries.
//
// An int16 page holds K as [pair of dimensions][32 tokens][2], then a word of scales for each
// token, then V as [chunk][16 pairs of tokens t and t + 16][32][2]. Queries and softmax weights are
// rounded to int16 too, and both products are summed in int32 (attention_int16.h). A bf16 page
// is the same without the scales, and its products are summed in F32. It cannot be latent.
//
// A latent cache has no V: a value is the start of its key (attention_latent.h). That part of the
// key is padded to whole chunks. In int16 it has the value's scale, and the rest of the key has the
// key's, since the two parts differ in size by orders of magnitude.
#pragma once

#include <algorithm>

#include "kernels/pair_matmul.h"

namespace unpad {

constexpr int kPageTokens = 32;
constexpr int kMaxHeadSize = 1024;
// Keys are processed in partitions of fixed position and size, whose results are merged in order.
// So neither batching queries nor splitting the keys between threads affects the result.
constexpr int kPartitionPages = 8;
constexpr int kPartitionTokens = kPartitionPages * kPageTokens;

// A Q8_0 chunk of keys or values starts with a float scale for each token.
enum class KVCacheType { kFloat32, kFloat16, kQ8_0, kInt16, kBfloat16 };

// One layer's keys and values, within every page of a pool.
struct KVCache {
  uint8_t* data;
  int64_t page_stride;
  int heads;
  int head_size;
  int window;  // sliding window; 0 for none
  KVCacheType type;
  int latent = 0;

  int value_size() const { return latent ? latent : head_size; }
  int value_chunks() const { return ceil_div(value_size(), kPanel); }
  int key_size() const { return head_size + (-latent & (kPanel - 1)); }  // as stored
  int chunks() const { return ceil_div(key_size(), kPanel); }
  int64_t chunk_bytes() const {
    return kPageTokens * (type == KVCacheType::kQ8_0      ? kPanel + 4
                          : type == KVCacheType::kFloat32 ? 4 * kPanel
                                                          : 2 * kPanel);
  }
  bool is_paired() const { return type == KVCacheType::kInt16 || type == KVCacheType::kBfloat16; }
  int key_pairs() const { return round_up(key_size(), 4) / 2; }
  int64_t paired_key_bytes() const { return key_pairs() * kPageTokens * 4; }
  int64_t int16_scales_offset() const { return paired_key_bytes(); }
  int64_t key_bytes() const {
    if (type == KVCacheType::kInt16) return int16_scales_offset() + kPageTokens * 4;
    if (type == KVCacheType::kBfloat16) return paired_key_bytes();
    return type == KVCacheType::kQ8_0 ? chunks() * chunk_bytes()
                                      : key_size() * chunk_bytes() / kPanel;
  }
  int64_t head_bytes() const { return key_bytes() + (latent ? 0 : chunks() * chunk_bytes()); }
  uint8_t* keys(int64_t page, int head) const {
    return data + page * page_stride + head * head_bytes();
  }
  int first_visible(int position) const { return window ? std::max(0, position - window + 1) : 0; }
};

// Each row's position and its sequence's page table.
struct RowPages {
  const int32_t* positions;
  const int32_t* sequences;
  const int32_t* page_offsets;
  const int32_t* all_pages;

  const int32_t* pages(int row) const { return all_pages + page_offsets[sequences[row]]; }
};

struct KVCacheWrite {
  KVCache cache;
  RowPages row_pages;
  Rows keys, values;
  Rows angles;  // optional
};

// A term of each score, by the key's position minus the query's. Each head has one for every
// distance from -reach to reach, with a page's worth of the first and of the last on either side.
struct RelativeBias {
  const float* table = nullptr;
  int reach = 0;

  int64_t stride() const { return 2 * (reach + kPageTokens) + 1; }
  // The terms of a page of keys, whose first is at this distance.
  const float* page(int head, int distance) const {
    const int zero = reach + kPageTokens;
    return table + head * stride() + zero + std::clamp(distance, -zero, reach);
  }
};

struct AttentionTile;
using AttendTile = void (*)(const AttentionTile&);

struct Attention {
  KVCache cache;
  RowPages row_pages;
  Rows queries, out;
  Rows angles;  // optional
  float scale;
  const float* slopes;  // optional; ALiBi slope per query head
  bool share_pages;     // adjacent sequences with a shared prefix read its pages once
  uint8_t* shared;      // shared by all threads; attention_shared_bytes long
  // The last position of each row's sequence, source or picture. Null for causal attention.
  const int32_t* last_positions = nullptr;
  RelativeBias bias;             // optional
  const float* sinks = nullptr;  // optional; per query head
  // Set by choose_kernels.
  PairMatmul pair_matmul = nullptr;  // for a paired cache
  AttendTile attend_tile = nullptr;  // optional; attention_tile.h

  const int32_t* last_visible() const {
    return last_positions ? last_positions : row_pages.positions;
  }
};

// Only AVX-512 with VNNI has it.
template <Isa>
void attend_tile(const AttentionTile& tile);

// Sets the kernels that an extension of the base ISA may have. Call it last.
template <Isa kIsa>
void choose_kernels(Attention& op) {
  constexpr IsaRow row = isa_row(kIsa);
  op.pair_matmul = op.cache.type == KVCacheType::kBfloat16 ? bf16_pair_matmul<row.bf16>
                                                           : int16_matmul<row.quantised>;
  if constexpr (row.quantised == Isa::kAvx512Vnni) {
    if (op.cache.type == KVCacheType::kInt16 && !op.cache.latent && !op.slopes && !op.bias.table)
      op.attend_tile = attend_tile<row.quantised>;
  }
}

constexpr int kBlockQueries = 48;
// Capacity for partial results, one per query and partition, when the keys are split between
// threads. Fixed, so that no buffer grows with the context length.
constexpr int kMaxPartials = 1024;

// Room for a chunk of the values of several latent pages, in L1.
constexpr int kLatentValueBytes = 16 << 10;

inline int block_rows(int gqa_ratio) { return std::max(1, kBlockQueries / gqa_ratio); }

inline int64_t query_scratch_floats(const KVCache& cache) {
  return kPartitionTokens + 3 * cache.chunks() * kPanel + 32;
}

inline int64_t attention_scratch_bytes(const KVCache& cache, int gqa_ratio) {
  const int64_t queries = int64_t{block_rows(gqa_ratio)} * gqa_ratio;
  return queries * query_scratch_floats(cache) * 4 +
         (cache.latent ? std::max<int64_t>(kLatentValueBytes, queries * kPageTokens * 4) : 0);
}

inline int64_t attention_shared_bytes(const KVCache& cache, int rows) {
  return int64_t{kMaxPartials} * (cache.chunks() * kPanel + 16) * 4 + (rows + 1) * 4;
}

template <Isa>
void write_kv_cache(const KVCacheWrite& op, const Workspace& workspace);

template <Isa>
void attend(const Attention& op, const Workspace& workspace);

}  // namespace unpad
