// Attention of a block of queries over one partition of the keys.
#pragma once

#include "kernels/attention_bf16.h"
#include "kernels/attention_latent.h"
#include "kernels/attention_prefetch.h"
#include "kernels/attention_softmax.h"
#include "kernels/attention_tile.h"
#include "kernels/float_microkernel.h"
#include "kernels/matmul.h"
#include "kernels/rotary.h"
#include "simd/math.h"

namespace unpad::UNPAD_SIMD {
namespace {

template <bool kKeys>
struct Q8Weights {
  static constexpr int kBlockBytes = kPageTokens * (kPanel + 4);
  static UNPAD_INLINE F32 at(const uint8_t* block, int64_t pair, int odd, int vector) {
    const int64_t input = 2 * pair + odd;
    const float* scales = (const float*)block;
    const F32 quants =
        to_float(load_int8(block + 4 * kPageTokens + input * kPanel + vector * kLanes));
    return quants * (kKeys ? load(scales + vector * kLanes) : splat(scales[input]));
  }
};

// Consecutive queries that attend to the same physical page.
struct QueryGroup {
  const uint8_t* keys;
  int page, first_query, end_query;
  int depth;  // valid tokens in the page; the rest may be another request's, or NaN
};

// The queries of some consecutive rows that share one KV head.
class QueryBlock {
 public:
  QueryBlock(const Attention& op, int first_row, int end_row, int head, float* scratch)
      : op_(op),
        cache_(op.cache),
        last_visible_(op.last_visible() + first_row),
        first_row_(first_row),
        rows_(end_row - first_row),
        kv_head_(head),
        gqa_ratio_(op.queries.width / (cache_.heads * cache_.head_size)),
        query_count_(rows_ * gqa_ratio_),
        key_bytes_(cache_.key_bytes()),
        head_keys_(cache_.keys(0, head)),
        scores_(scratch),
        queries_{scratch + query_count_ * kPartitionTokens, query_count_, cache_.chunks()} {
    for (int row = 0; row < rows_; ++row) {
      const int first = cache_.first_visible(position(row));
      first_key_ = std::min(first_key_, first);
      last_key_ = std::max(last_key_, last_visible_[row]);
      first_common_page_ = std::max(first_common_page_, first / kPageTokens);
      last_common_page_ = std::min(last_common_page_, last_visible_[row] / kPageTokens);
      if (op.row_pages.sequences[first_row + row] != op.row_pages.sequences[first_row])
        last_common_page_ = -1, one_sequence_ = false;
    }
  }

  int first_partition() const { return first_key_ / kPartitionTokens; }
  int end_partition() const { return last_key_ / kPartitionTokens + 1; }
  SoftmaxAccumulator accumulator(float* memory) const {
    return {memory, query_count_, cache_.value_chunks()};
  }
  SoftmaxAccumulator scratch_accumulator(int index) const {
    const int64_t start = cache_.chunks() * query_count_ * kPanel;
    return accumulator(queries_.values + start +
                       index * SoftmaxAccumulator::floats(query_count_, cache_.value_chunks()));
  }

  // Rows are far apart, which no hardware prefetcher foresees.
  void prefetch_queries() const {
    const int size = gqa_ratio_ * cache_.head_size;
    for (int row = first_row_; row < first_row_ + rows_; ++row) {
      for (int i = 0; i < size; i += 16)
        __builtin_prefetch(op_.queries[row] + kv_head_ * size + i, 0, 2);
    }
  }

  void load_queries() const {
    for (int query = 0; query < query_count_; ++query) {
      const int row = first_row_ + query / gqa_ratio_;
      float rotated[kMaxHeadSize];
      read_key(cache_, op_.queries[row] + head_of(query) * cache_.head_size, op_.angles, row,
               rotated);
      if (is_int16()) {
        quantise_query(rotated, query, 0, cache_.value_chunks());
        if (cache_.latent) quantise_query(rotated, query, cache_.value_chunks(), cache_.chunks());
        continue;
      }
      const int padded = cache_.chunks() * kPanel;
      for (int i = 0; i < padded; i += kLanes) {
        const F32 scaled = load(rotated + i) * op_.scale;
        if (is_bf16())
          store_bf16((uint16_t*)queries_.chunk(i / (2 * kBlock), query) + i % (2 * kBlock), scaled);
        else
          store(queries_.chunk(i / kPanel, query) + i % kPanel, scaled);
      }
    }
  }

  // The result of queries [first, end) before any key. A sink is a score whose value is zero.
  void start(const SoftmaxAccumulator& sum, int first, int end) const {
    for (int index = 0; index < sum.chunks; ++index)
      std::fill(sum.chunk(index, first), sum.chunk(index, end), 0.0f);
    for (int query = first; query < end; ++query) {
      sum.row_max(query) = op_.sinks ? op_.sinks[head_of(query)] : -kInfinity;
      sum.row_sum(query) = op_.sinks ? 1 : 0;
    }
  }

  // Computes one partition's partial result. The last two are what this thread will probably run
  // next; they are used only for prefetching.
  void attend_partition(int partition, const SoftmaxAccumulator& out, const QueryBlock& next,
                        int next_partition) const {
    const auto [begin, end] = pages_of(partition);
    if (op_.attend_tile && begin < end && one_sequence_)
      return attend_tiles(partition, out, next.first_keys(next_partition));
    QueryGroup groups[kPartitionPages * kBlockQueries];
    int count = 0;
    for (int page = begin; page < end; ++page) count += find_query_groups(page, groups + count);
    // The first product overwrites the output if it has every query.
    const bool overwrite =
        cache_.latent && count && groups->first_query == 0 && groups->end_query == query_count_;
    out.clear_totals();
    if (!overwrite) out.clear_values();
    if (!count) return;

    KVPrefetcher prefetcher(cache_, query_count_, count);
    for (int index = 0; index < count; ++index) prefetcher.add(groups[index].keys);
    for (int index = 0; index < count && !cache_.latent; ++index)
      prefetcher.add(groups[index].keys + key_bytes_);
    next.add_first_blocks(next_partition, prefetcher, groups[count - 1].keys);

    for (int index = 0; index < count; ++index)
      multiply_keys(groups[index], prefetcher.next_streams());
    is_int16() ? softmax<true>(partition, out, prefetcher)
               : softmax<false>(partition, out, prefetcher);
    for (int index = 0; index < count;) {
      if (cache_.latent)
        index += multiply_latents(groups + index, count - index, out, index || !overwrite);
      else
        multiply_values(groups[index++], prefetcher.next_streams(), out);
    }
  }

  void write_output(const SoftmaxAccumulator& accumulator, int first, int end) const {
    for (int query = first; query < end; ++query) {
      const int size = cache_.value_size();
      float* out = op_.out[first_row_ + query / gqa_ratio_] + head_of(query) * size;
      const float inverse = 1 / accumulator.row_sum(query);
      for (int i = 0; i < size; i += kLanes) {
        const F32 sum = load(accumulator.chunk(i / kPanel, query) + i % kPanel);
        store_partial(out + i, sum * inverse, size - i);
      }
    }
  }

 private:
  int position(int row) const { return op_.row_pages.positions[first_row_ + row]; }
  int head_of(int query) const { return kv_head_ * gqa_ratio_ + query % gqa_ratio_; }
  float* scores(int page, int query) const {
    return scores_ + (unsigned(page) % kPartitionPages * query_count_ + query) * kPageTokens;
  }

  bool is_int16() const { return cache_.type == KVCacheType::kInt16; }
  bool is_bf16() const { return cache_.type == KVCacheType::kBfloat16; }
  // A part of an int16 query fills only half of its chunks, so its scale can be last.
  float& query_scale(int query, int end_chunk) const {
    return queries_.chunk(end_chunk - 1, query)[kPanel - 1];
  }

  void quantise_query(const float* x, int query, int first_chunk, int end_chunk) const {
    const int size = (end_chunk - first_chunk) * kPanel;
    x += first_chunk * kPanel;
    const float scale = int16_scale(x, size, INT16_MAX, kMaxInt16Norm);
    for (int i = 0; i < size; i += 2 * kBlock)
      quantise_to_int16(x + i, std::min(2 * kBlock, size - i), scale,
                        queries_.chunk(first_chunk + i / (2 * kBlock), query));
    query_scale(query, end_chunk) = scale * op_.scale;
  }

  // Only a latent cache has it.
  float* spare_scratch() const { return scratch_accumulator(2).values; }

  // Null if no token of the page is visible to the row.
  const uint8_t* keys(int row, int page) const {
    const int first = cache_.first_visible(position(row));
    if (page > last_visible_[row] / kPageTokens || page < first / kPageTokens) return nullptr;
    return head_keys_ + op_.row_pages.pages(first_row_ + row)[page] * cache_.page_stride;
  }

  // The keys of a partition that a row sees, counted from its start. None if first > last.
  int first_in(int partition, int row) const {
    return std::max(0, cache_.first_visible(position(row)) - partition * kPartitionTokens);
  }
  int last_in(int partition, int row) const {
    return std::min(kPartitionTokens - 1, last_visible_[row] - partition * kPartitionTokens);
  }

  std::pair<int, int> pages_of(int partition) const {
    return {std::max(partition * kPartitionPages, first_key_ / kPageTokens),
            std::min((partition + 1) * kPartitionPages, last_key_ / kPageTokens + 1)};
  }

  // The first blocks of K and V that a partition reads. `spare` stands in for any that it lacks.
  void add_first_blocks(int partition, KVPrefetcher& prefetcher, const uint8_t* spare) const {
    const auto [begin, end] = pages_of(partition);
    for (int page = begin; page < begin + KVPrefetcher::kFollowing; ++page) {
      const bool is_value = page >= end && !cache_.latent;
      const uint8_t* block = begin < end ? keys(0, is_value ? begin + page - end : page) : nullptr;
      prefetcher.add(block ? block + is_value * key_bytes_ : spare);
    }
  }

  // What a partition reads first, or any valid address.
  const uint8_t* first_keys(int partition) const {
    const auto [begin, end] = pages_of(partition);
    const uint8_t* const first = begin < end ? keys(0, begin) : nullptr;
    return first ? first : head_keys_;
  }

  // The block's rows must be of one sequence.
  void attend_tiles(int partition, const SoftmaxAccumulator& out, const uint8_t* next_keys) const {
    const auto [begin, end] = pages_of(partition);
    const int32_t* const pages = op_.row_pages.pages(first_row_);
    AttentionTile tile{.cache = cache_,
                       .scores = scores_,
                       .out = out.values,
                       .block_queries = query_count_,
                       .queries = queries_.values};
    for (int page = begin; page < end; ++page)
      tile.pages[page % kPartitionPages] = head_keys_ + pages[page] * cache_.page_stride;
    const Tiling tiling(query_count_, AttentionTile::kMaxQueries);
    for (int index = 0, row = 0, head = 0; index < tiling.tiles; ++index) {
      tile.first_query = tiling.start(index), tile.count = tiling.size(index);
      for (int i = 0; i < tile.count; ++i) {
        tile.first_keys[i] = first_in(partition, row), tile.last_keys[i] = last_in(partition, row);
        if (++head == gqa_ratio_) head = 0, ++row;
      }
      tile.next_keys = index + 1 < tiling.tiles ? tile.pages[begin % kPartitionPages] : next_keys;
      op_.attend_tile(tile);
    }
  }

  // Returns the number of groups written.
  int find_query_groups(int page, QueryGroup* groups) const {
    if (first_common_page_ <= page && page <= last_common_page_) {
      const int depth = std::min(kPageTokens, last_key_ + 1 - page * kPageTokens);
      *groups = {keys(0, page), page, 0, query_count_, depth};
      return 1;
    }
    int count = 0;
    for (int first = 0, last = 0; first < rows_; first = ++last) {
      const uint8_t* shared = keys(first, page);
      if (!shared) continue;
      int newest = last_visible_[first];
      while (last + 1 < rows_ && keys(last + 1, page) == shared)
        newest = std::max(newest, last_visible_[++last]);
      const int depth = std::min(kPageTokens, newest + 1 - page * kPageTokens);
      groups[count++] = {shared, page, first * gqa_ratio_, (last + 1) * gqa_ratio_, depth};
    }
    return count;
  }

  void multiply_keys(const QueryGroup& group, PrefetchStreams streams) const {
    if (cache_.is_paired()) {
      const PairProduct product{.x = queries_.chunk(0, group.first_query),
                                .x_block_stride = query_count_ * kPanel,
                                .rows = group.end_query - group.first_query,
                                .weights = group.keys,
                                .pairs = cache_.key_pairs(),
                                .panels = 1,
                                .acc = scores(group.page, group.first_query),
                                .prefetch = streams};
      return cache_.latent ? multiply_both_parts(group, product) : op_.pair_matmul(product);
    }
    matmul<true>(group, streams, [&](int query) {
      return FloatTile{queries_.chunk(0, query), query_count_ * kPanel,     group.keys,
                       cache_.key_size(),        scores(group.page, query), false};
    });
  }

  // A latent int16 key's parts have a scale each, so their products are added as floats.
  void multiply_both_parts(const QueryGroup& group, const PairProduct& whole) const {
    const int chunks = cache_.value_chunks(), all_chunks = cache_.chunks();
    PairProduct latent = whole, rest = whole;
    latent.pairs = chunks * kPanel / 2;
    rest.x = queries_.chunk(chunks, group.first_query), rest.acc = spare_scratch();
    rest.weights += latent.pairs * kQuadBytes, rest.pairs -= latent.pairs, rest.prefetch.bytes = 0;
    op_.pair_matmul(latent), op_.pair_matmul(rest);
    const uint8_t* const scales = group.keys + cache_.int16_scales_offset();
    for (int query = group.first_query; query < group.end_query; ++query) {
      const float latent_scale = query_scale(query, chunks),
                  rest_scale = query_scale(query, all_chunks);
      for (int i = 0; i < kPageTokens; i += kLanes, latent.acc += kLanes, rest.acc += kLanes) {
        const U32 words = load<U32>(scales + 4 * i);
        store(latent.acc, to_float(load<I32>(latent.acc)) * value_scales(words) * latent_scale +
                              to_float(load<I32>(rest.acc)) * key_scales(words) * rest_scale);
      }
    }
  }

  // Takes the first group, and those of the following pages that have the same queries. Returns
  // their number.
  int multiply_latents(const QueryGroup* groups, int available, const SoftmaxAccumulator& out,
                       bool accumulate) const {
    const int first = groups->first_query, end = groups->end_query;
    const int page_bytes = kPageTokens * kPanel * (is_int16() ? 2 : 4);
    int pages = 1;
    while (pages < std::min(available, kLatentValueBytes / page_bytes) &&
           groups[pages].first_query == first && groups[pages].end_query == end)
      ++pages;
    const auto values_of = is_int16()                             ? int16_values_of
                           : cache_.type == KVCacheType::kQ8_0    ? float_values_of<Q8Weights<true>>
                           : cache_.type == KVCacheType::kFloat16 ? float_values_of<F16Weights>
                                                                  : float_values_of<F32Weights>;
    uint8_t* const values = (uint8_t*)spare_scratch();
    for (int chunk = 0; chunk < out.chunks; ++chunk) {
      for (int page = 0; page < pages; ++page)
        values_of(groups[page].keys + chunk * cache_.chunk_bytes(), values + page * page_bytes);
      if (is_int16()) {
        op_.pair_matmul({.x = scores(groups->page, first),
                         .x_block_stride = query_count_ * kPageTokens,
                         .rows = end - first,
                         .weights = values,
                         .pairs = pages * kPageTokens / 2,
                         .panels = 1,
                         .acc = out.chunk(chunk, first),
                         .accumulate = accumulate,
                         .prefetch = {{values, values, values, values}},
                         .block_pairs = kPageTokens / 2});
        continue;
      }
      const int depth = (pages - 1) * kPageTokens + groups[pages - 1].depth;
      for (int query = first; query < end; query += kFloatTileRows) {
        const FloatTile tile{scores(groups->page, query),
                             query_count_ * kPageTokens,
                             values,
                             depth,
                             out.chunk(chunk, query),
                             accumulate};
        float_microkernel<F32Weights>(std::min(kFloatTileRows, end - query), tile, {values});
      }
    }
    return pages;
  }

  UNPAD_INLINE void multiply_values(const QueryGroup& group, PrefetchStreams streams,
                                    const SoftmaxAccumulator& out) const {
    const uint8_t* values = group.keys + key_bytes_;
    if (cache_.is_paired()) {
      const PairProduct product{.x = scores(group.page, group.first_query),
                                .rows = group.end_query - group.first_query,
                                .weights = values,
                                .pairs = std::min<int>(kPageTokens / 2, round_up(group.depth, 2)),
                                .panels = cache_.chunks(),
                                .panel_bytes = int(cache_.chunk_bytes()),
                                .acc = out.chunk(0, group.first_query),
                                .acc_panel_stride = query_count_ * kPanel,
                                .accumulate = true,
                                .prefetch = streams};
      if (is_bf16() && group.depth < kPageTokens)
        return multiply_partial_page(op_.pair_matmul, product, group.depth);
      return op_.pair_matmul(product);
    }
    for (int chunk = 0; chunk < cache_.chunks(); ++chunk, values += cache_.chunk_bytes()) {
      matmul<false>(group, streams, [&](int query) {
        return FloatTile{scores(group.page, query), 0,   values, group.depth,
                         out.chunk(chunk, query),   true};
      });
    }
  }

  template <bool kKeys, class MakeTile>
  void matmul(const QueryGroup& group, PrefetchStreams& streams, const MakeTile& make_tile) const {
    const int end = group.end_query, tiles = ceil_div(end - group.first_query, kFloatTileRows);
    const int chunk_bytes = streams.bytes / cache_.chunks();
    const int bytes = tiles == 1 ? chunk_bytes : (chunk_bytes + tiles - 1) / tiles;
    const int advance = bytes * (kKeys ? cache_.chunks() : 1) / 2;
    for (int query = group.first_query; query < end; query += kFloatTileRows) {
      const int queries = std::min(kFloatTileRows, end - query);
      const Prefetch prefetch{streams.next[0], bytes};
      FloatTile tile = make_tile(query);
      tile.prefetch_stride = streams.next[1] - streams.next[0];
      if (cache_.type == KVCacheType::kQ8_0)
        float_microkernel<Q8Weights<kKeys>>(queries, tile, prefetch);
      else if (cache_.type == KVCacheType::kFloat16)
        float_microkernel<F16Weights>(queries, tile, prefetch);
      else
        float_microkernel<F32Weights>(queries, tile, prefetch);
      streams.next[0] += advance, streams.next[1] += advance;
    }
  }

  // Takes kLanes queries at a time, whose scores stay in L1.
  template <bool kInt16>
  void softmax(int partition, const SoftmaxAccumulator& out, KVPrefetcher& prefetcher) const {
    const int start = partition * kPartitionTokens;
    const uint8_t* const scales = head_keys_ + cache_.int16_scales_offset();
    const uint32_t* page_scales[kBlockQueries][kPartitionPages];
    QueryScores batch[kLanes];
    int count = 0;
    for (int row = 0; row < rows_; ++row) {
      ScoreRow visible{.page_stride = query_count_ * kPageTokens,
                       .first = first_in(partition, row),
                       .last = last_in(partition, row),
                       .scales = page_scales[row]};
      if (visible.first > visible.last) continue;
      const int32_t* pages = op_.row_pages.pages(first_row_ + row) + partition * kPartitionPages;
      for (int page = visible.first_page(); kInt16 && page < visible.end_page(); ++page)
        page_scales[row][page] = (const uint32_t*)(scales + pages[page] * cache_.page_stride);
      for (int head = 0; head < gqa_ratio_; ++head) {
        const int query = row * gqa_ratio_ + head;
        visible.scores = scores(0, query);
        batch[count++] = {visible, query, kv_head_ * gqa_ratio_ + head, position(row) - start};
        if (count == kLanes) softmax_batch<kInt16>(batch, std::exchange(count, 0), out, prefetcher);
      }
    }
    if (count) softmax_batch<kInt16>(batch, count, out, prefetcher);
  }

  template <bool kInt16>
  __attribute__((noinline)) void softmax_batch(const QueryScores* batch, int count,
                                               const SoftmaxAccumulator& out,
                                               KVPrefetcher& prefetcher) const {
    F32 largest[kLanes];
    for (int i = 0; i < count; ++i) {
      const auto [row, query, head, position] = batch[i];
      if constexpr (!kInt16) prefetcher.softmax_step();
      if (kFusedSoftmax<kInt16> && !cache_.latent && !op_.slopes && !op_.bias.table) {
        largest[i] = row.dequantise_visible(query_scale(query, cache_.chunks()) * kLog2E);
        continue;
      }
      if (kInt16 && !cache_.latent) row.dequantise(query_scale(query, cache_.chunks()));
      if (op_.slopes) row.add_alibi(op_.slopes[head], position);
      if (op_.bias.table) row.add_bias(op_.bias, head, position);
      if (kFusedSoftmax<kInt16>) row.to_base_2();
      row.mask(-kInfinity);
      largest[i] = row.maximum();
    }
    scores_to_weights<kInt16>(batch, count, largest, out, [&] { prefetcher.softmax_step(); });
    if (!kInt16 && is_bf16()) {
      for (int i = 0; i < count; ++i)
        ScoreRow(batch[i].row).round_and_pair([](F32 weights) { return to_bf16(weights); });
    }
  }

  const Attention& op_;
  const KVCache cache_;
  const int32_t* const last_visible_;  // the position of the last key that each row sees
  const int first_row_, rows_, kv_head_, gqa_ratio_, query_count_, key_bytes_;
  const uint8_t* const head_keys_;    // in page 0
  float* const scores_;               // [page in the partition][query][32]
  const SoftmaxAccumulator queries_;  // scaled Q; uses only the [chunk][query][32] layout
  bool one_sequence_ = true;
  int first_key_ = INT32_MAX, last_key_ = 0;
  int first_common_page_ = 0, last_common_page_ = INT32_MAX;  // pages that every row sees
};

}  // namespace
}  // namespace unpad::UNPAD_SIMD
