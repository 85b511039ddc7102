// The quantised product: weight levels times broadcast int8 activations, summed exactly within each
// group of inputs and scaled into a float sum in order of group.
//
// Projections reach it through a table, so a set that only adds a dot product of bytes compiles
// this source and shares theirs. Nothing here may depend on the set that includes it.
#pragma once

#include "kernels/matrix.h"
#include "kernels/prefetch.h"

namespace unpad {

constexpr int kMostIntegerTileRows = 8;

struct QuantisedBlock {
  int8_t levels[kBlock];
  float scale;
  // For each group: what undoes the weights' zero point, or the sum that their minimum multiplies.
  float offsets[2];
};

struct IntegerTile {
  const QuantisedBlock* x;  // [block][row]
  const uint8_t* weights;
  int blocks;
  float* sums;  // [row][32], aligned to 64 bytes
  bool accumulate;
};

using IntegerProduct = void (*)(const IntegerTile&, Prefetch);

struct IntegerKernels {
  int tile_rows;
  // Writes every `stride`-th block of `to`.
  void (*quantise_row)(Format weights, const float* x, int width, QuantisedBlock* to, int stride);
  // Whether a strip is better spread into bytes first, for this many rows.
  bool (*should_spread)(Format format, int rows);
  void (*spread_blocks)(Format format, const uint8_t* strip, int blocks, uint8_t* spread);
  IntegerProduct (*product)(Format format, bool spread, int rows);
};

template <Isa>
const IntegerKernels* integer_kernels();

}  // namespace unpad
