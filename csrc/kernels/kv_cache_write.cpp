// Writes keys and values into their pages. attention.h describes the layout.
#include "kernels/attention_int16.h"
#include "kernels/bf16_dot.h"
#include "kernels/rotary.h"

namespace unpad {
using namespace simd;

namespace {

// Converts 32 values of one token to the cache's type, and stores their scale for Q8_0. Returns the
// address of the chunk's first element.
template <class Element>
Element* convert_chunk(const float* x, uint8_t* chunk, int slot, Element* converted) {
  float inverse = 0;
  if constexpr (sizeof(Element) == 1) {
    F32 amax{}, not_finite{};
    for (int i = 0; i < kPanel; i += kLanes)
      amax = max(abs(load(x + i)), amax), not_finite += load(x + i) * 0.0f;
    const float scale = reduce_max(amax) / 127;
    inverse = scale > 1e-30f ? 1 / scale : 0;
    store(chunk + 4 * slot, scale + reduce_sum(not_finite));
    chunk += 4 * kPageTokens;
  }
  for (int i = 0; i < kPanel; i += kLanes) {
    if constexpr (sizeof(Element) == 1)
      store_int8(converted + i, round_to_int(load(x + i) * inverse));
    else if constexpr (sizeof(Element) == 2)
      store_half(converted + i, load(x + i));
    else
      store(converted + i, load(x + i));
  }
  return (Element*)chunk;
}

template <class Element>
void write_head(const KVCacheWrite& op, int row, int head) {
  const KVCache& cache = op.cache;
  const int size = cache.head_size, position = op.row_pages.positions[row];
  const int slot = position % kPageTokens;
  uint8_t* keys = cache.keys(op.row_pages.pages(row)[position / kPageTokens], head);
  uint8_t* values = keys + cache.key_bytes();
  float key[kMaxHeadSize], value[kMaxHeadSize];
  read_key(cache, op.keys[row] + head * size, op.angles, row, key);
  if (!cache.latent) read_head(op.values[row] + head * size, size, {}, row, value);
  for (int start = 0, stored = cache.key_size(); start < stored;
       start += kPanel, keys += cache.chunk_bytes(), values += cache.chunk_bytes()) {
    Element converted[kPanel];
    Element* to = convert_chunk(key + start, keys, slot, converted) + slot;
    for (int i = 0; i < std::min(kPanel, stored - start); ++i) to[i * kPageTokens] = converted[i];
    if (cache.latent) continue;
    to = convert_chunk(value + start, values, slot, converted) + slot * kPanel;
    std::memcpy(to, converted, sizeof converted);
  }
}

void store_paired_key(const KVCache& cache, uint8_t* keys, int slot, const int16_t* key) {
  for (int pair = 0, pairs = cache.key_pairs(); pair < pairs; ++pair)
    store(keys + (pair * kPageTokens + slot) * 4, load<uint32_t>(key + 2 * pair));
}

void store_int16_key(const KVCache& cache, uint8_t* keys, int slot, const int16_t* quants,
                     uint32_t scales) {
  store(keys + cache.int16_scales_offset() + 4 * slot, scales);
  store_paired_key(cache, keys, slot, quants);
}

void write_int16_latent(const KVCacheWrite& op, int row, int head) {
  const KVCache& cache = op.cache;
  const int position = op.row_pages.positions[row];
  const int latent = cache.value_chunks() * kPanel, rest = cache.chunks() * kPanel - latent;
  float key[kMaxHeadSize];
  read_key(cache, op.keys[row] + head * cache.head_size, {}, row, key);
  const uint32_t scales = pack_scales(int16_scale(key + latent, rest, INT16_MAX, kMaxInt16Norm),
                                      int16_scale(key, latent, kMaxInt16Value, kMaxInt16Norm));
  int16_t quants[kMaxHeadSize];
  quantise_to_int16(key, latent, value_scales(U32{} + scales)[0], quants);
  quantise_to_int16(key + latent, rest, key_scales(U32{} + scales)[0], quants + latent);
  uint8_t* keys = cache.keys(op.row_pages.pages(row)[position / kPageTokens], head);
  store_int16_key(cache, keys, position % kPageTokens, quants, scales);
}

// `round` turns a vector into 16 bits in each lane.
template <class Round>
void store_paired_value(const KVCache& cache, uint8_t* keys, int slot, const float* value,
                        const Round& round) {
  const int shift = slot / 16 * 16, padded = cache.chunks() * kPanel;
  uint32_t* to = (uint32_t*)(keys + cache.key_bytes()) + slot % 16 * kPanel;
  for (int start = 0; start < padded; start += kPanel, to += kPageTokens / 2 * kPanel) {
    for (int i = 0; i < kPanel; i += kLanes) {
      const U32 own = round(load(value + start + i));
      store(to + i, (load<U32>(to + i) & (0xffff0000 >> shift)) | own << shift);
    }
  }
}

void write_paired_head(const KVCacheWrite& op, int row, int head) {
  const KVCache& cache = op.cache;
  const int size = cache.head_size, padded = cache.chunks() * kPanel;
  const int position = op.row_pages.positions[row], slot = position % kPageTokens;
  uint8_t* keys = cache.keys(op.row_pages.pages(row)[position / kPageTokens], head);
  float key[kMaxHeadSize], value[kMaxHeadSize];
  read_head(op.keys[row] + head * size, size, op.angles, row, key);
  read_head(op.values[row] + head * size, size, {}, row, value);
  int16_t rounded[kMaxHeadSize];
  if (cache.type == KVCacheType::kBfloat16) {
    for (int i = 0; i < padded; i += kLanes) store_bf16((uint16_t*)rounded + i, load(key + i));
    store_paired_key(cache, keys, slot, rounded);
    return store_paired_value(cache, keys, slot, value, [](F32 x) { return to_bf16(x); });
  }
  const uint32_t scales = pack_scales(int16_scale(key, padded, INT16_MAX, kMaxInt16Norm),
                                      int16_scale(value, padded, kMaxInt16Value, 1e30f));
  quantise_to_int16(key, padded, key_scales(U32{} + scales)[0], rounded);
  store_int16_key(cache, keys, slot, rounded, scales);
  const float inverse = 1 / value_scales(U32{} + scales)[0];
  store_paired_value(cache, keys, slot, value,
                     [&](F32 x) { return (U32)round_to_int(x * inverse) & 0xffff; });
}

// The lines of a paired page that a token is written to.
void prefetch_slot(const KVCache& cache, const uint8_t* keys, int slot) {
  if (!cache.is_paired()) return;
  const int key_bytes = cache.key_bytes(), head_bytes = cache.head_bytes();
  for (int at = 4 * slot; at < key_bytes; at += kQuadBytes) __builtin_prefetch(keys + at, 1);
  for (int at = key_bytes + slot % 16 * kQuadBytes; at < head_bytes; at += 16 * kQuadBytes)
    __builtin_prefetch(keys + at, 1), __builtin_prefetch(keys + at + 64, 1);
}

}  // namespace

template <>
void write_kv_cache<kIsa>(const KVCacheWrite& op, const Workspace& workspace) {
  const auto write_paired = op.cache.latent ? write_int16_latent : write_paired_head;
  const auto write = op.cache.type == KVCacheType::kQ8_0      ? write_head<int8_t>
                     : op.cache.is_paired()                   ? write_paired
                     : op.cache.type == KVCacheType::kFloat16 ? write_head<uint16_t>
                                                              : write_head<float>;
  // One task writes about `task_rows` rows, and all of a page's, since its tokens share words.
  const int rows = op.keys.count, heads = op.cache.heads, size = op.cache.head_size;
  const int token_bytes = op.cache.head_bytes() / kPageTokens;
  const int32_t *positions = op.row_pages.positions, *sequences = op.row_pages.sequences;
  const int task_rows = std::min<int>(kPageTokens, ceil_div(rows, workspace.pool.threads()));
  const auto keys_of = [&](int row, int head) {
    return op.cache.keys(op.row_pages.pages(row)[positions[row] / kPageTokens], head);
  };
  const auto first_row = [&](int block) {
    int row = std::min(block * task_rows, rows);
    while (row % rows && positions[row] % kPageTokens && sequences[row] == sequences[row - 1])
      ++row;
    return row;
  };
  workspace.pool.run(ceil_div(rows, std::max(task_rows, 1)) * heads, [&](int task, int) {
    const int block = task / heads, head = task % heads;
    for (int row = first_row(block), end = first_row(block + 1); row < end; ++row) {
      // Rows are far apart, which no hardware prefetcher foresees. These are for the next task.
      for (int i = (head + 1) * size; i < (head + 2) * size; i += 16)
        __builtin_prefetch(op.keys[row] + i), __builtin_prefetch(op.values[row] + i);
      // The pages most likely come from memory. In decode, each row has another one. In prefill,
      // each of a page's tokens fetches its share of the next head.
      if (row + 1 < end && sequences[row + 1] != sequences[row]) {
        prefetch_slot(op.cache, keys_of(row + 1, head), positions[row + 1] % kPageTokens);
      } else if (head + 1 < heads) {
        const uint8_t* next = keys_of(row, head + 1) + positions[row] % kPageTokens * token_bytes;
        for (int i = 0; i < token_bytes; i += 64) __builtin_prefetch(next + i, 1);
      }
      write(op, row, head);
    }
  });
}

}  // namespace unpad
