// The quantised GEMM microkernel: one panel of weight quants (matrix.h) times int8 activations.
//
// Activations are packed as [block][row], the order in which a tile reads them, and are broadcast a
// quad at a time. Each group of inputs is summed exactly in integers, then scaled and added to a
// float accumulator in group order, so the tile's shape does not affect the result.
//
// Projections call it through the IntegerKernels table, so a VNNI or NEON dot ISA compiles only
// this kernel and reuses its base's projection code. Nothing in this header may depend on the ISA.
#pragma once

#include "kernels/matrix.h"
#include "kernels/prefetch.h"

namespace unpad {

constexpr int kMaxIntegerTileRows = 8;

struct ActivationBlock {
  int8_t quants[kBlock];
  float scale;
  // Per group: the dequantised activations' sum, times -zero_point if the weights have no mins.
  float offsets[2];
};

struct IntegerTile {
  const ActivationBlock* x;  // [block][row]
  const uint8_t* weights;
  int blocks;
  float* acc;  // [row][32], aligned to 64 bytes
  bool accumulate;
};

using IntegerMicrokernel = void (*)(const IntegerTile&, Prefetch);

struct IntegerKernels {
  int tile_rows;
  // Quantises one row of activations into to[0], to[stride], to[2 * stride], ...
  void (*quantise_row)(Format weights, const float* x, int width, ActivationBlock* to, int stride);
  // Whether, for this many rows, it is faster to unpack the weights to bytes first.
  bool (*should_unpack)(Format format, int rows);
  void (*unpack_blocks)(Format format, const uint8_t* panel, int blocks, uint8_t* unpacked);
  IntegerMicrokernel (*microkernel)(Format format, bool unpacked, int rows);
};

template <Isa>
const IntegerKernels* integer_kernels();

}  // namespace unpad
