#include "kernels/full_attention.h"

#include <algorithm>

#include "simd/math.h"

namespace unpad {
using namespace simd;

namespace {

constexpr int kTileRows = 4, kChunkKeys = 64, kTaskQueries = 256;
// Scores and their differences fit int32 (Cauchy-Schwarz), and so does a chunk's weighted sum.
constexpr float kMaxNorm = 32700, kMaxValue = 4095, kMaxWeight = 8190;

// One head of some rows.
struct HeadRows {
  const float* data;
  int64_t stride;
  int count, size;

  F32 at(int row, int i) const { return load_partial(data + row * stride + i, size - i); }

  // The scale at which each row's norm, or else its largest element, is within the limit. NaN if
  // an element is not finite.
  template <bool kByNorm>
  float scale(float limit) const {
    F32 largest{}, not_finite{};
    for (int row = 0; row < count; ++row) {
      F32 own{};
      for (int i = 0; i < size; i += kLanes) {
        const F32 x = at(row, i);
        own = kByNorm ? fma(x, x, own) : max(abs(x), own) + (x - x);
      }
      largest = max(own, largest), not_finite += own - own;
    }
    // Each lane's largest sum of squares bounds the norms without a horizontal sum for each row.
    const float bound = kByNorm ? __builtin_sqrtf(reduce_sum(largest)) : reduce_max(largest);
    return std::max(bound, 1e-15f) / limit + reduce_sum(not_finite);
  }

  void quantise(int row, float inverse, int padded, void* to) const {
    for (int i = 0; i < padded; i += kLanes)
      store_int16((int16_t*)to + i, round_to_int(at(row, i) * inverse));
  }
};

// One head of one sequence, in the shared buffer.
struct PackedHead {
  int length, padded;
  float* scales;  // of the keys, then of the values
  uint32_t *keys, *values;

  PackedHead(const FullAttention& op, int sequence, int head)
      : length(op.offsets[sequence + 1] - op.offsets[sequence]),
        padded(padded_head_size(op.head_size)) {
    const int64_t heads = op.keys.width / op.head_size;
    const int64_t rows_before = (op.offsets[sequence] + 4 * sequence) * heads + (length + 4) * head;
    scales = (float*)op.shared + rows_before * padded;
    keys = (uint32_t*)scales + padded;
    values = keys + round_up(length, kTileRows) * padded / 2;
  }

  void fill(const HeadRows& k, const HeadRows& v) const {
    scales[0] = k.scale<true>(kMaxNorm), scales[1] = v.scale<false>(kMaxValue);
    const float key_inverse = 1 / scales[0], value_inverse = 1 / scales[1];
    // A tile's spare rows repeat the last key, so that they change no maximum.
    for (int row = 0; row < round_up(length, kTileRows); ++row)
      k.quantise(std::min(row, length - 1), key_inverse, padded, keys + row * padded / 2);
    for (int row = 0; row < length; row += 2) {
      for (int i = 0; i < padded; i += kLanes) {
        const U32 even = (U32)round_to_int(v.at(row, i) * value_inverse);
        const U32 odd = (U32)round_to_int(v.at(std::min(row + 1, length - 1), i) * value_inverse);
        store(values + row / 2 * padded + i, (even & 0xffff) | odd << 16);
      }
    }
  }
};

// Row r's sums are those of the words a[r * row_stride + p * pair_stride] times b[p], over p.
template <int kVectors>
UNPAD_INLINE void multiply(const uint32_t* a, int64_t row_stride, int64_t pair_stride,
                           const U32 (*b)[kVectors], int pairs, U32 (&sums)[kTileRows][kVectors]) {
  UNPAD_UNROLL
  for (int i = 0; i < kTileRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = U32{};
#pragma GCC unroll 2
  for (int pair = 0; pair < pairs; ++pair, a += pair_stride) {
    const U32 columns[] = {pinned(b[pair][0]), pinned(b[pair][kVectors - 1])};
    UNPAD_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      const U32 word = splat_u32(a + r * row_stride);
      // Both multiplies before both adds is 8% faster on a Zen 3.
      U32 products[kVectors];
      UNPAD_UNROLL
      for (int v = 0; v < (kHasDot ? 0 : kVectors); ++v)
        products[v] = pinned((U32)madd_words(word, columns[v]));
      UNPAD_UNROLL
      for (int v = 0; v < kVectors; ++v)
        sums[r][v] = kHasDot ? pinned(dot_words(sums[r][v], word, columns[v]))
                             : add_in_place(sums[r][v], products[v]);
    }
  }
}

// kMaxWeight * 2^x for x <= 0, rounded. The polynomial's relative error, 8e-5, is that of rounding.
UNPAD_INLINE U32 weight_of(F32 x) {
  const F32 magic = splat(12582912.0f);  // adding it leaves the nearest integer in the mantissa
  x = max(x, splat(-20));
  const F32 shifted = x + magic, rest = x - (shifted - magic);
  F32 poly = splat(0.0551716f * kMaxWeight);
  UNPAD_UNROLL
  for (float term : {0.2426111f, 0.6932610f, 0.9999281f})
    poly = fma(poly, rest, splat(term * kMaxWeight));
  return (U32)round_to_int((F32)((U32)poly + ((U32)shifted << 23)));
}

// The online softmax of up to kVectors * kLanes queries.
template <int kVectors>
class QueryTile {
 public:
  QueryTile(const PackedHead& head, const HeadRows& q, float scale) : head_(head) {
    const float own_scale = q.scale<true>(kMaxNorm), inverse = 1 / own_scale;
    factor_ = own_scale * head.scales[0] * scale;
    for (int row = 0; row < kVectors * kLanes; ++row) {
      uint32_t words[kMaxFullHeadSize / 2];
      if (row < q.count) q.quantise(row, inverse, head.padded, words);
      for (int pair = 0; pair < head.padded / 2; ++pair)
        ((uint32_t*)queries_[pair])[row] = words[pair];
    }
    for (int v = 0; v < kVectors; ++v) {
      best_[v] = I32{} - (1 << 30), total_[v] = F32{};
      for (int i = 0; i < head.padded; ++i) out_[i][v] = F32{};
    }
  }

  void attend_chunk(int first, int count) {
    I32 scores[kChunkKeys][kVectors], best[kVectors];
    U32 weights[kChunkKeys / 2][kVectors], sums[kTileRows][kVectors];
    const int padded = head_.padded, pairs = ceil_div(count, 2);
    for (int v = 0; v < kVectors; ++v) best[v] = I32{} + INT32_MIN;
    for (int key = 0; key < count; key += kTileRows) {
      multiply(head_.keys + (first + key) * (padded / 2), padded / 2, 1, queries_, padded / 2,
               sums);
      UNPAD_UNROLL
      for (int i = 0; i < kTileRows * kVectors; ++i) {
        const int v = i % kVectors;
        const I32 score = scores[key + i / kVectors][v] = (I32)sums[i / kVectors][v];
        best[v] = score > best[v] ? score : best[v];
      }
    }

    // Weights are relative to the chunk's own best score, so that they use all their bits.
    const float factor = factor_ * 1.44269504f;
    U32 totals[kVectors]{};
    for (int pair = 0; pair < pairs; ++pair) {
      UNPAD_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const auto weight = [&](int key) {
          return weight_of(difference(scores[key][v], best[v]) * factor);
        };
        const U32 even = weight(2 * pair),
                  odd = 2 * pair + 1 < count ? weight(2 * pair + 1) : U32{};
        weights[pair][v] = even | odd << 16, totals[v] += even + odd;
      }
    }

    F32 earlier[kVectors], own[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      const I32 overall = best[v] > best_[v] ? best[v] : best_[v];
      earlier[v] = exp(difference(best_[v], overall) * factor_);
      own[v] = exp(difference(best[v], overall) * factor_);
      best_[v] = overall, total_[v] = fma(total_[v], earlier[v], to_float((I32)totals[v]) * own[v]);
    }
    for (int first_row = 0; first_row < padded; first_row += kTileRows) {
      multiply(head_.values + first / 2 * padded + first_row, 1, padded, weights, pairs, sums);
      UNPAD_UNROLL
      for (int i = 0; i < kTileRows * kVectors; ++i) {
        const int r = i / kVectors, v = i % kVectors;
        F32& out = out_[first_row + r][v];
        out = fma(to_float((I32)sums[r][v]), own[v], out * earlier[v]);
      }
    }
  }

  void write(const Rows& out) {
    for (int v = 0; v < kVectors; ++v) {
      const F32 factor = (head_.scales[1] + (factor_ - factor_)) / total_[v];  // NaN is kept
      for (int i = 0; i < out.width; ++i) out_[i][v] *= factor;
    }
    for (int row = 0; row < out.count; ++row) {
      float* const to = out[row];
      _Pragma("GCC unroll 8") for (int i = 0; i < out.width; ++i) to[i] =
          ((const float*)out_[i])[row];
    }
  }

 private:
  static F32 difference(I32 a, I32 b) { return to_float((I32)((U32)a - (U32)b)); }

  const PackedHead& head_;
  float factor_;  // from a sum of products to a score
  U32 queries_[kMaxFullHeadSize / 2][kVectors];
  F32 out_[kMaxFullHeadSize][kVectors], total_[kVectors];
  I32 best_[kVectors];
};

HeadRows head_of(const Rows& rows, int first, int count, int head, int size) {
  return {rows[first] + head * size, rows.stride, count, size};
}

void pack(const FullAttention& op, int sequence, int head) {
  const PackedHead packed(op, sequence, head);
  const int first = op.offsets[sequence];
  packed.fill(head_of(op.keys, first, packed.length, head, op.head_size),
              head_of(op.values, first, packed.length, head, op.head_size));
}

// The `block`-th kTaskQueries of a sequence's queries.
void attend_block(const FullAttention& op, int sequence, int head, int block) {
  const PackedHead packed(op, sequence, head);
  const int32_t* all = op.query_sequences;
  const auto [low, high] = std::equal_range(all, all + op.queries.count, sequence);
  const int start = low - all + block * kTaskQueries;
  const int end = std::min<int>(high - all, start + kTaskQueries);
  for (int first = start; first < end; first += 2 * kLanes) {
    const int count = std::min(2 * kLanes, end - first);
    // Rows are far apart, which no hardware prefetcher foresees.
    for (int row = first; row < first + count; ++row) {
      for (int i = head * op.head_size; i < (head + 1) * op.head_size; i += 16) {
        __builtin_prefetch(op.out[row] + i, 1);
        if (row + count < end) __builtin_prefetch(op.queries[row + count] + i);
      }
    }
    with_constant<2>(ceil_div(count, kLanes), [&](auto vectors) {
      QueryTile<vectors()> tile(packed, head_of(op.queries, first, count, head, op.head_size),
                                op.scale);
      for (int key = 0; key < packed.length; key += kChunkKeys)
        tile.attend_chunk(key, std::min(kChunkKeys, packed.length - key));
      tile.write({op.out[first] + head * op.head_size, count, op.head_size, op.out.stride});
    });
  }
}

}  // namespace

template <>
void attend_fully<kIsa>(const FullAttention& op, ThreadPool& pool) {
  const int heads = op.keys.width / op.head_size, items = op.sequences * heads;
  int blocks = 1;
  for (int sequence = 0; sequence < op.sequences; ++sequence)
    blocks = std::max<int>(blocks,
                           ceil_div(op.offsets[sequence + 1] - op.offsets[sequence], kTaskQueries));
  pool.run(items, [&](int item, int) {
    pack(op, item / heads, item % heads);
    if (blocks == 1) attend_block(op, item / heads, item % heads, 0);
  });
  pool.run(blocks == 1 ? 0 : items * blocks, [&](int task, int) {
    attend_block(op, task / blocks / heads, task / blocks % heads, task % blocks);
  });
}

}  // namespace unpad
