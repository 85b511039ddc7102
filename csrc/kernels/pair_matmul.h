// Products of 16-bit pairs, for attention: int16 with int32 sums, or bf16 with F32 sums. They have
// up to twice the rate of F32's. Each sum takes its pairs in order, whatever the tile's shape.
#pragma once

#include <array>

#include "kernels/matrix.h"

namespace unpad {

struct PrefetchStreams {
  std::array<const uint8_t*, 4> next;
  int bytes;  // in all together
};

// acc[panel][row][32] = x[block][row][32 pairs] times weights[panel][pairs][32], a pair being 32
// bits.
struct PairProduct {
  const float* x;
  int x_block_stride, rows;
  const uint8_t* weights;
  int pairs;  // an even number
  int panels, panel_bytes;
  float* acc;  // holds int32 for int16 pairs
  int acc_panel_stride;
  bool accumulate;
  PrefetchStreams prefetch;
  int block_pairs = kBlock;  // how many of a block's 32 are used
};

using PairMatmul = void (*)(const PairProduct&);

// Compiled for the same ISAs as the quantised matmul, to use VNNI.
template <Isa>
void int16_matmul(const PairProduct& product);
// Compiled for the same ISAs as the bf16 matmul.
template <Isa>
void bf16_pair_matmul(const PairProduct& product);

}  // namespace unpad
