// A second pass over a row's largest blocks, for the kernel of integer_dot.h.
//
// An LM head's input has a few channels far larger than the rest, which coarsen the steps of their
// blocks. What those blocks lost to rounding is quantised again, and multiplied as further blocks.
#pragma once

#include <numeric>
#include <span>

#include "kernels/coded_weights.h"
#include "kernels/integer_dot.h"
#include "kernels/matmul.h"

namespace unpad::UNPAD_SIMD {

struct OutlierBlock {
  ActivationBlock remainder;
  int32_t index;  // in the row
};

constexpr int kMaxOutlierBlocks = kOutlierRowBytes / sizeof(OutlierBlock);
constexpr float kRemainderSteps = 128;  // in one of the block's own

inline int outlier_count(int blocks) {
  return std::min<int>(ceil_div(blocks, 6), kMaxOutlierBlocks);
}

// Finds the blocks with the largest steps in a row of a tile. Of equal ones, the first come first.
inline void find_outliers(const ActivationBlock* row, int blocks, int rows, OutlierBlock* found) {
  const int count = outlier_count(blocks);
  for (int index = 0; index < blocks; ++index) {
    int at = std::min(index, count);
    for (; at > 0 && row[found[at - 1].index * rows].bias < row[index * rows].bias; --at) {
      if (at < count) found[at].index = found[at - 1].index;
    }
    if (at < count) found[at].index = index;
  }
}

// Follows quantise_row.
inline void quantise_outliers(Format weights, const float* x, int width, uint8_t* tile, int row,
                              int rows, uint8_t* to) {
  const QuantLayout q = quant_layout(weights);
  const int blocks = width / kBlock, group_size = kBlock / q.groups;
  ActivationBlock* const packed = (ActivationBlock*)tile + row;
  const float row_scale = ((const float*)((ActivationBlock*)tile + blocks * rows))[row];
  const float inverse = row_scale > kSmallestMagnitude ? 1 / row_scale : 0;
  OutlierBlock* const outliers = (OutlierBlock*)to;
  find_outliers(packed, blocks, rows, outliers);
  for (auto& [remainder, index] : std::span(outliers, outlier_count(blocks))) {
    ActivationBlock* const block = packed + index * rows;
    const float step = block->bias / kBias, factor = inverse / step;
    for (int i = 0; i < kBlock; i += kLanes) {
      const F32 quants = to_float(load_int8(quant_address(block, i, row, rows)));
      const F32 lost = inverse ? load(x + index * kBlock + i) * factor - quants : F32{};
      store_int8(remainder.quants + i, round_to_int(lost * kRemainderSteps));
    }
    remainder.bias = block->bias / kRemainderSteps;
    for (int group = 0; group < q.groups; ++group) {
      const int8_t* const quants = remainder.quants + group * group_size;
      const float sum = std::accumulate(quants, quants + group_size, 0) * step / kRemainderSteps;
      remainder.offsets[group] = q.zero_point ? remainder.bias - q.zero_point * sum : sum;
    }
  }
}

// Adds to a tile's sums, before its rows' scales are applied.
template <Format kFormat>
void add_outliers(const Matrix& matrix, int panel, const uint8_t* outliers, int rows, float* sums) {
  using Block = std::conditional_t<only_unpacks(kFormat), ChunkBlock<kFormat>, LoaderOf<kFormat>>;
  constexpr int kVectors = vectors_per_pass(1);
  const int64_t first_block = matrix.first_block(panel);
  const int count = outlier_count(matrix.blocks());
  alignas(64) uint8_t unpacked[ChunkBlock<kFormat>::kRows * kQuadBytes];
  const auto block_at = [&](int index) __attribute__((always_inline)) {
    const LoaderOf<kFormat> packed(streams_of(matrix), first_block + index);
    if constexpr (only_unpacks(kFormat)) {
      const Block block({unpacked}, 0);
      for (int vector = 0; vector < kPanelVectors; ++vector) packed.unpack(vector, block);
      return block;
    } else {
      return packed;
    }
  };
  NoPrefetcher prefetcher({}, 0);
  // A row's blocks depend on each other, so the rows take turns.
  for (int i = 0; i < count; ++i) {
    for (int row = 0; row < rows; ++row) {
      const OutlierBlock& outlier = ((const OutlierBlock*)(outliers + row * kOutlierRowBytes))[i];
      const Block block = block_at(outlier.index);
      for (int first = 0; first < kPanelVectors; first += kVectors) {
        if constexpr (kVectors < kPanelVectors) asm volatile("" : "+r"(first));  // as one loop
        accumulate_block<Block, 1, kVectors>(block, first, &outlier.remainder,
                                             (F32*)(sums + row * kPanel), prefetcher);
      }
    }
  }
}

}  // namespace unpad::UNPAD_SIMD
