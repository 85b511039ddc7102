// The quantised product: unsigned weight levels times broadcast int8 activations, summed exactly
// within each group of inputs and scaled into a float sum in order of group.
#pragma once

#include "kernels/float_tile.h"

namespace unpad::UNPAD_SIMD {

// Small tiles for the portable set, whose emulated products take minutes to compile in large ones.
constexpr int kIntegerTileRows = kLanes < 8 ? 3 : 6;

struct QuantisedBlock {
  int8_t levels[kBlock];
  float scale;
  // For each group: what undoes the weights' zero point, or the sum that their minimum multiplies.
  float offsets[2];
};

// Writes every `stride`-th block of `to`.
void quantise_row(Format weights, const float* x, int width, QuantisedBlock* to, int stride);

// Whether a strip is better spread into bytes first, for this many rows.
bool should_spread(Format format, int rows);
void spread_strip(const Matrix& matrix, const uint8_t* strip, uint8_t* spread);

struct IntegerTile {
  const QuantisedBlock* x;  // [block][row]
  const uint8_t* weights;
  int blocks;
  float* sums;  // [row][32]
};

using IntegerProduct = void (*)(const IntegerTile&, Prefetch);
IntegerProduct integer_product(Format format, bool spread, int rows);

}  // namespace unpad::UNPAD_SIMD
