// Products of int16 pairs with int32 sums, for attention over an int16 KV cache. On x86 they have
// up to twice the rate of F32's. Integer sums are exact, so the tile's shape does not affect them.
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
struct Int16Product {
  const float* x;
  int x_block_stride, rows;
  const uint8_t* weights;
  int pairs;  // an even number
  int panels, panel_bytes;
  float* acc;  // holds int32
  int acc_panel_stride;
  bool accumulate;
  PrefetchStreams prefetch;
  int block_pairs = kBlock;  // how many of a block's 32 are used
};

using Int16Matmul = void (*)(const Int16Product&);

// Compiled for the same ISAs as the quantised matmul, to use VNNI.
template <Isa>
void int16_matmul(const Int16Product& product);

}  // namespace unpad
