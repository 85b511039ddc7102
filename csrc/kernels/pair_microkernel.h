// The loops of pair_matmul.h. Pairs::add(sum, activations, weights) adds one pair to each lane, and
// Pairs::add_from does so with weights that are in memory.
#pragma once

#include "kernels/float_microkernel.h"
#include "kernels/pair_matmul.h"

namespace unpad::UNPAD_SIMD {

template <class Pairs, int kRows, int kVectors>
UNPAD_INLINE void add_pair(U32 (&sums)[kRows][kVectors], const float* x, const U32* weights) {
  // With no registers left for the weights, each multiply reads them from memory.
  constexpr bool kReload = (kRows + 1) * kVectors + 2 > kRegisters;
  U32 vectors[kVectors];
  UNPAD_UNROLL
  for (int v = 0; v < kVectors && !kReload; ++v) vectors[v] = pinned(load<U32>(weights + v));
  UNPAD_UNROLL
  for (int r = 0; r < kRows; ++r) {
    UNPAD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = kReload ? Pairs::add_from(sums[r][v], x + r * kBlock, weights + v)
                           : Pairs::add(sums[r][v], x + r * kBlock, vectors[v]);
    }
  }
}

// Rows [first_row, +kRows), in every panel. Returns how far the prefetches have got.
template <class Pairs, int kRows>
__attribute__((noinline)) int64_t multiply_tile(const PairProduct& op, int first_row, int64_t ahead,
                                                int64_t step) {
  constexpr int kVectors = tile_vectors(kRows, kRegisters * 3 / 4);
  constexpr int kPasses = kPanelVectors / kVectors, kPrefetches = kPasses == 1 ? 2 : 1;
  auto streams = op.prefetch.next;
  const int block_pairs = op.block_pairs;
  step /= kPasses * kPrefetches;
  for (int pass = 0; pass < op.panels * kPasses; ++pass) {
    const int panel = pass / kPasses, first = pass % kPasses * kVectors;
    float* const acc = op.acc + panel * op.acc_panel_stride + first_row * kPanel + first * kLanes;
    U32 sums[kRows][kVectors];
    UNPAD_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      const int r = i / kVectors, v = i % kVectors;
      sums[r][v] = op.accumulate ? load<U32>(acc + r * kPanel + v * kLanes) : U32{};
    }
    const float* block = op.x + first_row * kBlock;
    const uint8_t* weights = op.weights + panel * op.panel_bytes + first * sizeof(U32);
    for (int left = op.pairs; left > 0; left -= block_pairs, block += op.x_block_stride) {
      const float* const end = block + std::min(left, block_pairs);
      UNPAD_NO_UNROLL
      for (const float* x = block; x != end; x += 2, weights += 2 * kQuadBytes) {
        UNPAD_UNROLL
        for (int pair = 0; pair < 2; ++pair) {
          if (pair < kPrefetches) {
            __builtin_prefetch(streams[0] + ahead), __builtin_prefetch(streams[1] + ahead);
            streams = {streams[2], streams[3], streams[0], streams[1]};
            ahead += step;
          }
          add_pair<Pairs>(sums, x + pair, (const U32*)(weights + pair * kQuadBytes));
        }
      }
    }
    UNPAD_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i)
      store(acc + i / kVectors * kPanel + i % kVectors * kLanes, sums[i / kVectors][i % kVectors]);
  }
  return ahead;
}

template <class Pairs>
void multiply_pairs(const PairProduct& op) {
  const int tiles = ceil_div(op.rows, kFloatTileRows);
  // For every two pairs of weights, in each stream.
  const int steps = 2 * tiles * op.panels * op.pairs;
  const int step = (op.prefetch.bytes + steps - 1) / steps;
  int64_t ahead = 0;
  for (int row = 0, left = tiles; left > 0; --left) {
    // Many rows are bound by arithmetic, where a last tile of one or two is slow.
    const int size = tiles > 3 ? ceil_div(op.rows - row, left) : op.rows - row;
    with_constant<kFloatTileRows>(size, [&](auto rows) {
      ahead = multiply_tile<Pairs, rows()>(op, row, ahead, step);
      row += rows();
    });
  }
}

}  // namespace unpad::UNPAD_SIMD
